"""Decide that a run goes back to an earlier checkpoint. No torch."""

from __future__ import annotations

import contextlib
import os
import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from trainhooks import storage
from trainhooks.errors import UsageError
from trainhooks.folder import rollback as decisions
from trainhooks.folder.catalogue import Record
from trainhooks.folder.locate import locate
from trainhooks.folder.ownership import latest_origin
from trainhooks.folder.rollback import Decision, Skip
from trainhooks.folder.verify import verify
from trainhooks.hooks.arguments import whole
from trainhooks.journal.history import place_of
from trainhooks.journal.launches import SILENCE, is_live
from trainhooks.journal.lines import paths_by_launch
from trainhooks.storage.lock import FolderInUseError
from trainhooks.tools.run_folder import read_used_run
from trainhooks.wording import argument, plural


@dataclass(frozen=True)
class Rollback:
    """What `rollback` has decided. The run's next start carries it out.

    Attributes:
        to: The name of the checkpoint that the run goes back to.
        step: That checkpoint's step.
        skip_batches: How many batches are left out after it.
        set_aside: The names of the later checkpoints, which will move to `set_aside/`.
    """

    to: str
    step: int
    skip_batches: int
    set_aside: tuple[str, ...]


def rollback(directory: str | os.PathLike[str], to: str | os.PathLike[str], *, skip_batches: int = 0) -> Rollback:
    """Have the run go back to a checkpoint at its next start. Until then, another call takes this one's place.

    Args:
        directory: A run folder that no job is using.
        to: The name or the path of one of its checkpoints.
        skip_batches: How many training batches to leave out after it.

    Raises:
        TrainhooksError: A live job holds the folder.
        UsageError: The run has no such checkpoint.
        DamageError: That checkpoint is damaged.
    """
    folder, count = storage.resolve(directory), whole(skip_batches, argument("skip_batches"), least=0)
    _, launches = read_used_run(folder)
    if is_live(folder, launches[-1] if launches else None):
        heard = f" It was last heard of {time.time() - launches[-1].last.time:.0f} s ago." if launches else ""
        raise FolderInUseError(
            f"{folder} is in use by a live job. Stop it first.{heard} One that was killed on another machine counts "
            f"as live for {SILENCE:.0f} s."
        )
    with contextlib.ExitStack() as stack:
        stack.enter_context(storage.locked(folder, take_over=False))
        records, launches = read_used_run(folder)
        verify(target := _named([record for record in records if not record.is_inherited], folder, to))
        origin, place = latest_origin(records), place_of(target)
        # A run in format 1 has no id yet, and its next launch takes this one.
        run = origin.run or (launches[-1].first.run if launches else uuid.uuid4().hex)
        launch = max([origin.launch, *paths_by_launch(folder)])
        earlier = decisions.skips_in_force(decisions.read(folder), run)
        # Those that lie ahead were counted along a way that the run may not take again, unless nothing changes.
        skips = [skip for skip in earlier if (skip.step, skip.epoch) < place or (target is records[-1] and not count)]
        # This one takes the place of an earlier request for the same checkpoint, even if a launch has taken that up.
        skips = [skip for skip in skips if skip.loader is not None or (skip.step, skip.epoch) != place]
        cause = "asked for by hand" + (f", skipping {count:,} batch{'es' * (count > 1)}" if count else "")
        new = [Skip(*place, count)] if count else []
        decision = Decision(run, launch, target.name, decisions.order_of(target), cause, (*skips, *new), earlier)
        decisions.write(folder, decision)
    return Rollback(target.name, place[0], count, tuple(record.name for record in decision.later_ones(records)))


def _named(records: Sequence[Record], folder: str, to: str | os.PathLike[str]) -> Record:
    if not isinstance(to, str | os.PathLike):
        raise UsageError(f"{argument('to')} takes the name of a checkpoint, such as 'epoch_3', not {to!r}.")
    name = os.fspath(to)
    path = storage.join(folder, name) if storage.is_plain_name(name) else storage.resolve(to)
    meant = [] if storage.kind(path) == "folder" else [record.path for record in locate(path)]
    if found := next((record for record in records if record.path in meant), None):
        return found
    latest = ", ".join(record.name for record in records[-10:])
    choice = f"It has {plural(len(records), 'checkpoint')}, ending with {latest}." if records else "It has none."
    raise UsageError(f"{name} is no checkpoint of the run in {folder}. {choice}")
