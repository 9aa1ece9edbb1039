"""How a run is doing, from its journal and its manifests. No torch."""

from __future__ import annotations

import itertools
import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from trainhooks import storage
from trainhooks.errors import FormatError, MissingFileError, StorageError, UsageError
from trainhooks.folder import rollback
from trainhooks.folder.catalogue import Record
from trainhooks.folder.ownership import latest_origin, latest_rules
from trainhooks.folder.retention import PREEMPTION, best_records
from trainhooks.formats.manifest import MAX_BYTES, parse_json
from trainhooks.journal.launches import LaunchLog, is_live
from trainhooks.tools.run_folder import read_run_and_journal, subfolders
from trainhooks.wording import flattened

log = logging.getLogger(__name__)

State = Literal["running", "preempted", "finished", "failed", "lost"]

_MAX_DEPTH = 4
_MAX_FOLDERS = 10_000


@dataclass(frozen=True)
class Status:
    """What `status` found. What a folder without a journal cannot tell is None.

    Attributes:
        directory: The run folder.
        state: `"running"`, `"preempted"`, `"finished"`, `"failed"`, or `"lost"` for a job that died without a word.
        cause: What stopped the last launch, if it was preempted or has failed.
        id: The same as `Run.id`.
        step: The steps that the last launch is known to have reached.
        epoch: The same for completed epochs.
        launches: How many there have been.
        updated: When the run was last heard of, in seconds since 1970.
        newest: The name of the newest checkpoint.
        is_finite: False if that checkpoint's weights hold NaN or Inf.
        best: The name of the best checkpoint, by the run's first `BestCheckpointHook`.
        best_metric: The metric that ranks it.
        best_score: Its value.
        last_error: The error of the latest launch that failed, even if others have followed.
        steps_done_twice: The steps that were lost to a kill, an error or a rollback, and then done again.
        time_shares: The shares of `training`, `saving`, `resuming` and `waiting` between launches. They add up to 1.
        pending_rollback: Where the next start will go back to, and why.
        settings: In a folder of runs, this run's values of the config keys that differ between them.
    """

    directory: str
    state: State
    cause: str | None
    id: str | None
    step: int
    epoch: int
    launches: int | None
    updated: float
    newest: str | None = None
    is_finite: bool = True
    best: str | None = None
    best_metric: str | None = None
    best_score: float | None = None
    last_error: str | None = None
    steps_done_twice: int | None = None
    time_shares: Mapping[str, float] | None = field(default=None, hash=False)
    pending_rollback: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict, hash=False)


def status(directory: str | os.PathLike[str]) -> Status | list[Status]:
    """Say how a run is doing. For a folder of runs, such as a sweep, return a list with one record for each.

    Raises:
        UsageError: There is no run in the folder, or in the four levels below it.
    """
    folder = storage.resolve(directory)
    records, launches = read_run_and_journal(folder)
    if records or launches:
        return status_of(folder, records, launches)
    runs = [(status_of(*run), flattened(config_of(run[0], run[2]))) for run in runs_in(folder)]
    if not runs:
        raise UsageError(
            f"There is no run in {folder}, or below it. Check the path, or wait until the job has started."
        )
    keys = dict.fromkeys(key for _, config in runs for key in config)
    differing = [key for key in keys if len({json.dumps(config.get(key)) for _, config in runs}) > 1]
    return [replace(run, settings={key: config.get(key) for key in differing}) for run, config in runs]


def runs_in(folder: str) -> Iterator[tuple[str, list[Record], list[LaunchLog]]]:
    """The runs below a folder that is none itself, in the order of their paths."""
    stack, counter = [(path, 1) for path in _last_first(folder)], itertools.count(1)
    while stack:
        if next(counter) > _MAX_FOLDERS:
            raise UsageError(f"{folder} has more than {_MAX_FOLDERS:,} folders below it. Give one nearer to the runs.")
        path, depth = stack.pop()
        try:
            records, launches = read_run_and_journal(path)
            if not (records or launches) and depth < _MAX_DEPTH:
                stack += [(below, depth + 1) for below in _last_first(path)]
        except (FormatError, StorageError) as error:
            log.warning("%s is left out. %s", path, error)
            continue
        if records or launches:
            yield path, records, launches


def status_of(folder: str, records: Sequence[Record], launches: Sequence[LaunchLog]) -> Status:
    found = _from_journal(folder, launches) if launches else _from_manifests(folder, records)
    for newest in [record for record in records if not record.is_inherited][-1:]:
        found = replace(found, newest=newest.name, is_finite=newest.manifest.finite)
    for ranking in latest_rules(records).best[:1]:
        for best in best_records(records, ranking)[:1]:
            score = best.manifest.metrics[ranking.metric_key]
            found = replace(found, best=best.name, best_metric=ranking.metric_key, best_score=score)
    try:
        decision = rollback.pending(folder)
    except FormatError as error:
        log.warning("%s", error)
        return found
    if decision is None:
        return found
    return replace(found, pending_rollback=f"to {decision.to or 'the start'}, {decision.cause}")


def config_of(folder: str, launches: Sequence[LaunchLog]) -> Mapping[str, Any]:
    if launches:
        return launches[-1].first.config or {}
    try:
        config = parse_json(storage.read_bytes(storage.join(folder, "output", "configuration.json"), MAX_BYTES))
    except MissingFileError:
        return {}
    return config if isinstance(config, dict) else {}


def seconds_spent(launches: Sequence[LaunchLog]) -> dict[str, float]:
    resuming = sum(item.last.resuming_seconds for item in launches)
    saving = sum(item.last.saving_seconds for item in launches)
    running = sum(item.last.time - item.first.time for item in launches)
    # A run that had finished was not waiting for anything.
    pauses = [(one, other) for one, other in itertools.pairwise(launches) if one.last.ending != "finished"]
    waiting = sum(max(other.first.time - one.last.time, 0) for one, other in pauses)
    return {"training": max(running - resuming - saving, 0), "saving": saving, "resuming": resuming, "waiting": waiting}


def _from_journal(folder: str, launches: Sequence[LaunchLog]) -> Status:
    last, seconds = launches[-1].last, seconds_spent(launches)
    state: State = "running" if is_live(folder, launches[-1]) else last.ending or "lost"
    done = sum(item.last.step - item.first.step for item in launches)
    distinct = max(item.last.step for item in launches) - min(item.first.step for item in launches)
    return Status(
        folder,
        state,
        None if state == "running" else last.cause,
        launches[-1].first.run,
        last.step,
        last.epoch,
        len(launches),
        last.time,
        last_error=next((item.last.cause for item in reversed(launches) if item.last.ending == "failed"), None),
        steps_done_twice=max(done - distinct, 0),
        time_shares={name: value / (sum(seconds.values()) or 1) for name, value in seconds.items()},
    )


def _from_manifests(folder: str, records: Sequence[Record]) -> Status:
    newest, origin = records[-1].checkpoint, latest_origin(records)
    ending: State = "finished" if "last" in newest.reasons else "preempted" if PREEMPTION in newest.reasons else "lost"
    state: State = "running" if is_live(folder, None) else ending
    progress = newest.progress
    return Status(folder, state, None, origin.run, progress.step, progress.epoch, origin.launch or None, newest.created)


def _last_first(folder: str) -> list[str]:
    """A sweep's members are numbered, and 10 comes after 9."""
    names = {path: storage.basename(path) for path in subfolders(folder)}
    return sorted(names, key=lambda path: names[path].zfill(20) if names[path].isdigit() else names[path], reverse=True)
