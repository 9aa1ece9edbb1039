"""What a launch starts from: the run's own newest good checkpoint, else ``resume_from``, else the initializer."""

from __future__ import annotations

import contextlib
import logging
import uuid
from collections.abc import Sequence
from dataclasses import dataclass

from trainhooks import storage
from trainhooks.errors import UsageError
from trainhooks.folder.catalogue import scan
from trainhooks.folder.ownership import adopted, folder_mark, latest_origin
from trainhooks.folder.rollback import Decision
from trainhooks.formats.manifest import Origin, Progress
from trainhooks.hooks.requests import StartPolicy
from trainhooks.journal.launches import LaunchLog, is_news
from trainhooks.journal.lines import paths_by_launch
from trainhooks.processors.processor import note_base
from trainhooks.ranks import Ranks
from trainhooks.saving.run_folder import RunFolder
from trainhooks.saving.store import Store
from trainhooks.state.parts.optimizers import plain_optimizer
from trainhooks.state.restore import LoadReport
from trainhooks.state.secrets import without_secrets
from trainhooks.state.settings.steering import Settings
from trainhooks.state.structure.built import Built
from trainhooks.state.training import TrainingState, live_state
from trainhooks.weights.frozen import assert_skipped_parameters_are_frozen

log = logging.getLogger(__name__)

_MAX_CHANGES = 10


@dataclass(frozen=True)
class Start:
    """``report`` is None for a fresh start. ``own`` says that the run's own folder was resumed."""

    report: LoadReport | None
    own: bool
    # The checkpoint of another run whose whole state was loaded.
    parent: str | None = None


def refuse_fresh_start(directory: str, mirror: str | None) -> None:
    """For ``resume="must"``: raise unless the run has saved in either. It only reads, and leaves damage to the load."""

    def lack(folder: str) -> str | None:
        if storage.kind(folder) != "folder":
            return "there is no such folder"
        catalogue = scan(folder)
        is_used = catalogue.damaged or not all(record.is_inherited for record in catalogue.records)
        return None if is_used else "it holds no checkpoint of its own"

    if (found := lack(directory)) is None:
        return
    if mirror is not None:
        if (there := lack(mirror)) is None:
            return
        found += f"; or from its mirror {mirror}, and {there}"
    raise UsageError(
        f"The run must resume from {directory}, and {found}. Nothing was changed. Check the path, and that its volume "
        "is mounted. For a run's first launch, turn resume from 'must' to true."
    )


def start(to: RunFolder, state: TrainingState, ranks: Ranks, policy: StartPolicy, stack: contextlib.ExitStack) -> Start:
    processor, store, live = to.processor, to.store, live_state(state)
    own, source, skipped = store.is_used, policy.resume_from, processor.skip_saving_parameters
    if own and not policy.resume:
        place, new = store.directory, "a new folder"
        if to.mirror is not None:
            place, new = f"{place} or its mirror {to.mirror.directory}", f"{new} and a new mirror"
        raise UsageError(f"{place} already holds checkpoints, and resume is off. Use {new}, or turn resume on.")
    ranks.together(lambda: assert_skipped_parameters_are_frozen(state.model, skipped))
    needs_base = bool(skipped) or processor.skip_frozen or any(record.manifest.skipped for record in store.records[-1:])
    again = needs_base if policy.initialize_after_preemption is None else policy.initialize_after_preemption
    initializer = policy.initializer

    def initialize() -> None:
        if initializer is not None:
            ranks.together(lambda: processor.initialize_model(state.model, initializer, may_set_skipped=again))

    # The build takes in all that the next launch will do too before it loads.
    if again:
        initialize()
    live.built = ranks.together(lambda: Built(live, stack, speaks=ranks.is_leader))
    stack.callback(setattr, live, "built", None)
    live.settings = ranks.together(lambda: Settings(live, policy.override))
    stack.callback(setattr, live, "settings", None)
    if not (again or own or source):
        initialize()

    def load_source() -> LoadReport:
        assert source is not None
        return processor.load_checkpoints(source, state, load_all_state=policy.load_all_state, strict=policy.strict)

    # Weights alone are a starting point, like an initializer: they are the base that skipped tensors come from.
    sets_base = source is not None and not policy.load_all_state and again
    report = load_source() if sets_base else None
    ranks.together(lambda: note_base(processor, live))
    if live.base is not None and to.rules.best:
        optimizers = [plain_optimizer(optimizer) for optimizer in live.optimizers.values()]
        live.base.keep_originals([item for item in optimizers if hasattr(item, "register_step_pre_hook")], stack)
    if own:
        report = store.load_newest(lambda item: processor.load_checkpoints(item, state, strict=policy.strict))
        for ranking in to.rules.best:
            store.check_best(ranking)
        store.records = to.tidy(store.records, ranks)
    elif source is not None and not sets_base:
        report = load_source()
    if ranks.is_leader:
        _log_start(store, report, state.progress if own or policy.load_all_state else None)
    return Start(report, own, report.path if report and policy.load_all_state and not own else None)


def origin_of_launch(store: Store, started: Start, launches: Sequence[LaunchLog], goes_back: Decision | None) -> Origin:
    """What each checkpoint of this launch says about where it came from."""
    before, loaded = latest_origin(store.records), started.report and started.report.path
    return Origin(
        run=before.run or _unnamed_run(store, launches, goes_back) or uuid.uuid4().hex,
        launch=max([before.launch, *paths_by_launch(store.directory)]) + 1,
        folder=folder_mark(store.directory),
        resumed_from=storage.basename(loaded) if loaded and started.own else None,
        parent=without_secrets(loaded) if loaded and not started.own else before.parent,
        adopted=adopted(store.records),
    )


def _unnamed_run(store: Store, launches: Sequence[LaunchLog], goes_back: Decision | None) -> str | None:
    """The id of a run that no checkpoint names. If it had some and the user has deleted them all, this is a new run."""
    if goes_back is not None and is_news(goes_back, launches) and (store.records or goes_back.to is None):
        return goes_back.run
    # Where several runs' checkpoints lie in a folder that was moved, nobody can tell whose it is.
    if not launches or any(record.manifest.origin.run for record in store.records):
        return None
    first, last = launches[-1].first, launches[-1].last
    return first.run if store.records or (first.resumed_from is None and not last.saves) else None


def _log_start(store: Store, report: LoadReport | None, progress: Progress | None) -> None:
    """``progress`` is None where only weights were loaded."""
    if report is None:
        log.info("Starting afresh in %s.", store.directory)
        return
    caveats = list(report.caveats)
    if store.records and not store.records[-1].manifest.finite:
        finite = [record.name for record in store.records if record.manifest.finite]
        caveats += [f"to go back, use `trainhooks rollback` with --to {finite[-1]}"] if finite else []
    lines = [
        f"Resumed from {report.path}: step {progress.step}, epoch {progress.epoch}, batch {progress.batch}."
        if progress is not None
        else f"Starting from the weights of {report.path}.",
        f"Restored: {', '.join(report.restored)}.",
    ]
    if changes := list(report.config_changes):
        if len(changes) > _MAX_CHANGES:
            changes[_MAX_CHANGES:] = [f"and {len(changes) - _MAX_CHANGES} more"]
        lines.append(f"Config changed since: {'; '.join(changes)}. Stored settings stay, unless override names them.")
    if caveats:
        lines.append(f"Note: {'; '.join(caveats)}.")
    log.log(logging.WARNING if caveats else logging.INFO, "%s", "\n  ".join(lines))
