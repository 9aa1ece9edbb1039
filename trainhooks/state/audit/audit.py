"""The audit of one launch: when it looks, and when it puts back what a checkpoint held."""

from __future__ import annotations

import enum
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trainhooks.formats.trainer_state import RankState, StoredState
from trainhooks.state.audit import not_given, tails
from trainhooks.state.audit import record as records
from trainhooks.state.audit.applying import Applier
from trainhooks.state.audit.changes import Change, changes, outline
from trainhooks.state.audit.coverage import Coverage
from trainhooks.state.audit.findings import Findings
from trainhooks.state.audit.forms import Form, generator_form, size_of
from trainhooks.state.audit.limits import IGNORE
from trainhooks.state.audit.listing import roots_of
from trainhooks.state.audit.marks import SCALARS
from trainhooks.state.audit.record import Record
from trainhooks.state.audit.selection import CODE, Selection, Selector
from trainhooks.state.audit.survey import Kind, Node, Path, Survey, describe, find
from trainhooks.state.live import LiveState, label
from trainhooks.weights.mismatches import summarise

log = logging.getLogger(__name__)

_NOTABLE_BYTES = 16 << 20
_REMEDY = (
    "Keep what defines it in plain attributes or in a state_dict, and build it from those. If it has no effect on "
    f"training, list its name in its owner's `{IGNORE}`."
)


class Work(enum.Enum):
    """A batch is about to be handed out, or a step or an epoch has ended."""

    BATCH = enum.auto()
    STEP = enum.auto()
    EPOCH = enum.auto()


class Audit:
    def __init__(self, live: LiveState, findings: Findings) -> None:
        self._live, self.findings, self._selector = live, findings, Selector()
        # The objects as the block was entered, which is how the next launch will find them.
        self._start: Node | None = None
        self._first_rates: dict[str, list[float]] = {}
        self.stepped = not_given.SteppedOptimizers()
        self._known: set[Path] = set()
        # Where the code ahead of the first step has put objects, and where the load has.
        self._set_up: list[Path] = []
        self._loaded: set[Path] = set()
        self._generators: dict[Path, Any] = {}
        self._epoch_generators: Sequence[tuple[Path, Form]] = ()
        self._has_had_batch = self._has_stepped = self._within_epoch = False
        # What the checkpoint held, until the first step shows whether the job has all of it again.
        self._resumed: Record | None = None
        self._may_put_back = False
        self._unplaced: set[Path] = set()
        self._notable: set[Path] = set()
        # The flags and numbers that the code between the start of the block and the epochs has set.
        self._settings: dict[Path, Any] = {}
        self._has_settings = False
        self._last_stored: dict[Path, Node] = {}
        # The objects as a resumed step began, and the flags and numbers that it has set ahead of its batch.
        self._step_start: Node | None = None
        self._set_by_step: list[tuple[Path, Form, bool]] = []

    def look(self, weights: Mapping[str, Any], shared: StoredState, own: RankState) -> dict[str, Any]:
        """What is to be stored beside these state dicts. The first look only notes how everything begins."""
        coverage = Coverage(_states(weights, shared, own))
        survey = self._survey(coverage, with_optimizers=not shared.optimizer_left_out)
        if self._start is None:
            self._start, self._first_rates = outline(survey.root), not_given.scheduled_rates(self._live)
        found = list(changes(self._start, survey.root, self._known))
        if self._has_stepped and self._resumed is not None:
            self._check_resumed(self._resumed, survey, found)
            self._resumed = None
        reset, constants = tails.about_to_be_reset(found, survey)
        kept = [change for change in found if change not in reset]
        selection = self._selector.select(kept, survey, coverage, has_stepped=self._has_stepped)
        selection.rebuilt |= dict.fromkeys(self._set_up, CODE)
        # A key that was added and removed again needs no entry.
        self._known = {path for path in self._known if path[0] not in survey.root.children}
        self._known.update(change.path for change in found)
        self._tell(selection, survey)
        self._last_stored = {
            path: outline(node) for path, _, _ in selection.stored if (node := find(survey.root, path))
        }
        waiting = self._resumed.stored if self._resumed is not None else ()
        stored = [*selection.stored, *(entry for entry in waiting if entry[0] in self._unplaced)]
        for path, value in constants.items():
            if type(value) in SCALARS and (first := find(self._start, path)) and first.mark != (type(value), value):
                stored.append((path, ("value", value), False))
        rebuilt, lost = list(selection.rebuilt.items()), list(selection.lost.items())
        return vars(Record(stored, self._epoch_generators, rebuilt, lost, list(self._settings.items())))

    def read(self, stored: StoredState, own: RankState, path: str) -> Callable[[], list[str]]:
        """Refuse a record that cannot be read, and return the function that restores it and never fails."""
        others = [records.parse(rank.audit, path) for rank in stored.ranks if rank is not None and rank.audit]
        if not others:
            return list
        record = records.parse(own.audit, path) if own.audit else records.shared_by(others)
        return lambda: self._restore(record, within_epoch=bool(own.position and own.position.get("in_epoch")))

    def forget(self, roots: Collection[str]) -> None:
        """These objects have been set anew on purpose, so what the checkpoint held of them is not put back."""
        if (record := self._resumed) is not None:
            stored = [entry for entry in record.stored if entry[0][0] not in roots]
            rebuilt = [entry for entry in record.rebuilt if entry[0][0] not in roots]
            self._resumed = replace(record, stored=stored, rebuilt=rebuilt)
            self._unplaced = {path for path in self._unplaced if path[0] not in roots}

    def note_settings(self) -> None:
        """Where this launch's code sets another value, and the job has kept the earlier one's, this launch's holds."""
        since, was_noted, self._has_settings = self._step_start or self._start, self._has_settings, True
        if since is None or was_noted or self._has_stepped:
            return
        now = {
            item.path: item.now.value for item in self._scalars_set_since(since) if item.now and item.name != "training"
        }
        if (record := self._resumed) is not None:
            untouched = _untouched_settings(record)
            if taken := [path for path in now if path in untouched and now[path] != untouched[path]]:
                log.warning(
                    "Code ahead of the loop sets %s otherwise than before, and the run goes on with the new.",
                    summarise(list(map(describe, taken))),
                )
                self._resumed = replace(record, stored=[entry for entry in record.stored if entry[0] not in taken])
        self._settings |= now

    def note_setup(self) -> None:
        """Look at what the code ahead of the loop has done, which every launch does again."""
        if self._has_stepped or self._start is None:
            return
        found = [change for change in changes(self._start, self._survey().root) if change.path not in self._loaded]
        for change in found:
            parent = find(self._start, change.path[:-1])
            if parent is not None and change.now is not None and _holds_objects(change.now):
                parent.children[change.path[-1]] = outline(change.now)
                self._set_up.append(change.path)
            elif change.before is not None:
                self._known.add(change.path)
        self._selector.note_earlier([change.path for change in found])

    def check_epoch_end(self) -> None:
        """Before the next epoch: has code after ``epoch_end`` reset something that the save there has stored?"""
        stored, self._last_stored = self._last_stored, {}
        now = self._survey().root if stored else None
        for path, saved in stored.items():
            start, node = self._start and find(self._start, path), now and find(now, path)
            if start and node and node.mark is not None and node.mark == start.mark != saved.mark:
                self.findings.add(
                    "reset after epoch_end",
                    f"{describe(path)} is reset after run.epoch_end(). A resume from an epoch's end would skip that "
                    "code: call run.epoch_end() last.",
                )

    def note_epoch(self) -> None:
        self._epoch_generators = [(path, generator_form(value)) for path, value in self._generators.items()]

    def note_work(self, work: Work) -> None:
        """The loop has gone on to new work, so nothing stored is put back any more."""
        if work is Work.BATCH and not self._has_had_batch:
            self.note_setup()
            self._has_had_batch = True
        self._may_put_back, self._last_stored = False, {}
        self._has_stepped |= work is Work.STEP
        if work is Work.STEP:
            self.stepped.close()

    def put_back(self) -> None:
        """Undo what code that ran before the save has done again."""
        if self._may_put_back and self._resumed is not None:
            self._unplaced &= self._apply(self._resumed.stored)
            self._apply(self._set_by_step)

    def mark_scalars(self) -> None:
        """A step may begin here. The stored flags and numbers are put back, so that what it sets will show."""
        if self._may_put_back and self._resumed is not None:
            stored = self._resumed.stored
            self._apply([entry for entry in stored if entry[1][0] == "value" and type(entry[1][1]) in SCALARS])
            self._apply(self._set_by_step)
            self._step_start = outline(self._survey().root)

    def keep_scalars(self) -> list[str]:
        """The flags and numbers set since that mark, or since the load, are not put back. Returns their names."""
        if not self._may_put_back or self._resumed is None or self._step_start is None:
            return []
        found, stored = self._scalars_set_since(self._step_start), {path for path, _, _ in self._resumed.stored}
        self._set_by_step += [(change.path, ("value", change.now.value), False) for change in found if change.now]
        self._step_start = outline(self._survey().root)
        return [describe(change.path) for change in found if change.path in stored]

    def watch_scalars(self) -> Callable[[], list[str]]:
        """Return a function that names the flags and numbers set from now on."""
        before = outline(self._survey().root)
        return lambda: [describe(change.path) for change in self._scalars_set_since(before)]

    def _scalars_set_since(self, before: Node) -> list[Change]:
        found = changes(before, self._survey().root)
        return [item for item in found if item.before and item.now and type(item.now.value) in SCALARS]

    def rewind_generators(self) -> None:
        if self._may_put_back:
            self._apply([(path, form, False) for path, form in self._epoch_generators])

    def hold(self) -> Callable[[], None]:
        """Like ``put_back``, also for a flag or a number that the saved job had set back to what it began with."""
        if not self._may_put_back or self._resumed is None:
            return lambda: None
        before, rebuilt = self._survey().root, {path for path, _ in self._resumed.rebuilt}

        def put_back() -> None:
            found = list(changes(before, self._survey().root))
            # Beside anything else that is new, a number may be what describes it.
            busy = {change.attribute[:-1] for change in found if not _is_scalar_change(change)}
            self._apply(
                [
                    (change.path, ("value", change.before.value), False)
                    for change in found
                    if change.before and change.attribute[:-1] not in busy and change.path not in rebuilt
                ]
            )
            self.put_back()

        return put_back

    def _restore(self, record: Record, *, within_epoch: bool) -> list[str]:
        self._resumed, self._may_put_back, self._within_epoch = record, True, within_epoch
        self._has_stepped, self._epoch_generators = False, record.epoch_generators
        self._settings = dict(record.settings)
        # These wait for the loop, so that code such as `layer.scale += 1` starts from the same number as it first did.
        numbers = {path for path, value in _untouched_settings(record).items() if type(value) in (int, float)}
        self._unplaced = self._apply([entry for entry in record.stored if entry[0] not in numbers])
        self._step_start, self._set_by_step = outline(root := self._survey().root), []
        if self._start is not None:
            self._loaded = {change.path for change in changes(self._start, root)}
        paths = [path for path, _, _ in record.stored]
        self._known.update(paths)
        self._selector.note_earlier(paths)
        for path, kind in record.lost:
            message = f"The checkpoint lacks {describe(path)}, a {kind} that the job had changed. {_REMEDY}"
            self.findings.add(describe(path), message)
        placed = len(paths) - len(self._unplaced)
        return [f"{placed} attribute{'s' * (placed != 1)} found by the audit"] if placed else []

    def _apply(self, entries: Sequence[tuple[Path, Form, bool]]) -> set[Path]:
        """Returns the paths that the objects have no place for."""
        if not entries:
            return set()
        device = next((value.device for value in self._live.model.parameters()), None)
        applier, unplaced = Applier(self._survey(), device), set()
        for path, form, is_new in sorted(entries, key=lambda entry: entry[1][0] == "reference"):
            try:
                applier.apply(path, form, is_new=is_new)
            except Exception:  # The objects are another launch's, and may differ in any way.
                unplaced.add(path)
        return unplaced

    def _check_resumed(self, record: Record, survey: Survey, found: list[Change]) -> None:
        for path in self._unplaced:
            # After an epoch's end, the next epoch may make an object anew.
            is_remade = not self._within_epoch and find(survey.root, path) is not None
            if path[0] in survey.root.children and not is_remade:
                message = f"The checkpoint holds {describe(path)}, which these objects have no place for."
                self.findings.add(describe(path), f"{message} Build them as the saved job did, to resume exactly.")
        changed = {change.path for change in found}
        for path, cache in record.rebuilt:
            node = find(survey.root, path)
            if node is not None and node.kind is Kind.TENSOR and type(cache) is tuple and len(cache) == 2:
                if list(node.value.shape) == cache[0] and str(node.mark) != cache[1]:
                    message = f"{describe(path)} was left out of the checkpoint as a cache, but has come out different."
                    self.findings.add(describe(path), f"{message} Register it as a buffer, to resume exactly.")
            elif (
                cache == CODE
                and path[0] in survey.root.children
                and not (path in changed or self._selector.has_seen(path))
            ):
                message = f"The saved job had replaced {describe(path)}, and this launch has not done so again."
                self.findings.add(describe(path), f"{message} {_REMEDY}")

    def _tell(self, selection: Selection, survey: Survey) -> None:
        for path, kind in selection.lost.items():
            self.findings.add(
                describe(path),
                f"{describe(path)} has changed since the run began and is in no state dict, and a {kind} cannot be "
                f"stored, so a resume may differ. {_REMEDY}",
            )
        for name in not_given.left_out(self._live, self._first_rates, survey.reached.values()):
            message = f"{name} has a scheduler that was not given to Run, so a resume would begin its schedule again."
            self.findings.add(f"scheduler of {name}", f"{message} Pass it as lr_scheduler.")
        for kind in self.stepped.left_out(self._live, survey.reached.values()):
            message = f"An optimizer of class {kind} trains the model and was not given to Run, so a resume would lose"
            self.findings.add(f"stray {kind}", f"{message} its state. Build it before the block, and pass it.")
        if survey.unfinished is not None:
            message = f"The audit stopped at {describe(survey.unfinished[:6])}, which is too large or deep to walk."
            self.findings.add("unfinished", f"{message} List the attribute that leads there in `{IGNORE}`.")
        for path, form, _ in selection.stored:
            if path not in self._notable and (size := size_of(form)) > _NOTABLE_BYTES:
                self._notable.add(path)
                log.info("Checkpoints hold %s (%d MB), which is in no state dict.", describe(path), size // 10**6)

    def _survey(self, coverage: Coverage | None = None, *, with_optimizers: bool = True) -> Survey:
        survey = Survey(roots_of(self._live), coverage)
        self._generators = survey.generators
        for name in () if with_optimizers else self._live.optimizers:
            del survey.root.children[label("optimizer", name)]
        return survey


def _states(weights: Mapping[str, Any], shared: StoredState, own: RankState) -> dict[str, Any]:
    groups = {
        "optimizer": shared.optimizer,
        "lr_scheduler": shared.lr_scheduler,
        "components": shared.components,
        "per_rank_components": own.components,
        "hooks": shared.hooks,
    }
    states = {label(argument, name): state for argument, group in groups.items() for name, state in group.items()}
    return {"model": dict(weights), **states}


def _holds_objects(node: Node) -> bool:
    return node.kind in (Kind.OBJECT, Kind.OPAQUE, Kind.SCALER) or any(map(_holds_objects, node.children.values()))


def _untouched_settings(record: Record) -> dict[Path, Any]:
    """Those that still had the value which the code ahead of the loop gave them."""
    settings = dict(record.settings)
    values = {path: form[1] for path, form, _ in record.stored if form[0] == "value" and path in settings}
    return {path: value for path, value in values.items() if type(value) in SCALARS and value == settings[path]}


def _is_scalar_change(change: Change) -> bool:
    return all(node is not None and type(node.value) in SCALARS for node in (change.before, change.now))
