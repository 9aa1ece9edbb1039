"""The decision to go back, and the batches that the run leaves out from then on."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace

from trainhooks import storage
from trainhooks.errors import DamageError, MissingFileError
from trainhooks.folder import commit, outputs, sealed
from trainhooks.folder.catalogue import Record, age_order

# With ".json", a checkpoint called "rollback" would have the same name.
NAME = "rollback.decision"


@dataclass(frozen=True)
class Skip:
    """Once ``step`` steps and ``epoch`` epochs are completed, the next ``count`` batches are left out.

    ``loader`` names their pass in the loop. None, from a rollback by hand, stands for those that train.
    ``by_hook`` counts towards a hook's limit, and is set on one skip of each such rollback.
    """

    step: int
    epoch: int
    count: int
    loader: str | None = None
    by_hook: bool = False


@dataclass(frozen=True)
class Decision:
    """The run goes back to the checkpoint ``to``, which comes at ``order``. With None, it goes back to its start.

    It was taken after ``launch``, and is for the very next one. ``skips`` holds from then on, and ``skips_until_then``
    holds if it is never carried out. ``is_done`` says that the later checkpoints have been set aside.
    """

    run: str
    launch: int
    to: str | None
    order: tuple[int, ...]
    cause: str
    skips: tuple[Skip, ...]
    skips_until_then: tuple[Skip, ...]
    is_done: bool = False

    def later_ones(self, records: Sequence[Record]) -> list[Record]:
        return (
            [] if self.is_done else [item for item in records if order_of(item) > self.order and not item.is_inherited]
        )


def order_of(record: Record | None) -> tuple[int, ...]:
    return () if record is None else age_order(record)[:4]


def skips_in_force(decision: Decision | None, run: str | None) -> tuple[Skip, ...]:
    """Those of a run whose checkpoints were all deleted do not hold for the next in its folder."""
    if decision is None or decision.run != run:
        return ()
    return decision.skips if decision.is_done else decision.skips_until_then


def read(directory: str) -> Decision | None:
    path = storage.join(directory, NAME)
    try:
        fields = sealed.read(path)
    except MissingFileError:
        return None
    if fields is not None:
        with contextlib.suppress(KeyError, TypeError):
            skips = {name: tuple(Skip(**skip) for skip in fields[name]) for name in ("skips", "skips_until_then")}
            return Decision(**{**fields, "order": tuple(fields["order"]), **skips})
    raise DamageError(
        f"{path} is damaged or was edited. It says which batches the run leaves out. Restore it from a copy, or "
        "delete it to carry on from the newest checkpoint with every batch."
    )


def pending(directory: str) -> Decision | None:
    decision = read(directory)
    return None if decision is None or decision.is_done else decision


def write(directory: str, decision: Decision) -> None:
    sealed.write(storage.join(directory, NAME), asdict(decision))
    storage.sync(directory)


def carry_out(directory: str, decision: Decision, records: Sequence[Record]) -> Decision:
    """No save follows until the decision is marked as done, so a start after a crash can simply do this again."""
    set_aside(directory, decision.later_ones(records))
    write(directory, done := replace(decision, is_done=True))
    return done


def set_aside(directory: str, later: Sequence[Record]) -> None:
    """Move these checkpoints out of the run, and their weights out of its outputs."""
    for name in {name for record in later for name in outputs.output_names(record.manifest.retention)}:
        if outputs.output_source(folder := storage.join(directory, name)) in {record.name for record in later}:
            outputs.withdraw(folder)
    for record in reversed(later):
        commit.set_aside(record.path, record, commit.SET_ASIDE_FOLDER)
