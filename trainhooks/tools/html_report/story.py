"""All that the page says of one run, as plain records."""

from __future__ import annotations

import itertools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from trainhooks.folder.catalogue import Record
from trainhooks.journal.history import history_of, rows_of_manifests
from trainhooks.journal.launches import LaunchLog
from trainhooks.journal.lines import Launched
from trainhooks.tools.html_report.curves import Curve, curves_of
from trainhooks.tools.html_report.marks import Launch, Mark, launches_of, marks_of
from trainhooks.tools.listing import Row, metric_keys, rows_of
from trainhooks.tools.run_folder import read_run
from trainhooks.tools.run_status import Status, config_of, seconds_spent, status_of
from trainhooks.wording import flattened

# Shared by all the curves of a page, for about 1 MB.
_STRETCHES = 25_000


class Found(NamedTuple):
    folder: str
    records: list[Record]
    launches: list[LaunchLog]


@dataclass(frozen=True)
class Change:
    """A config key whose value ``launch`` changed. None stands for a key that is not there."""

    launch: Launched
    key: str
    before: str | None
    after: str | None


@dataclass(frozen=True)
class Story:
    name: str
    status: Status
    axis: str
    curves: dict[str, Curve]
    marks: list[Mark]
    launches: list[Launch]
    seconds: dict[str, float]
    checkpoints: list[Row]
    checkpoint_metrics: list[str]
    config: dict[str, str]
    changes: list[Change]


def stories_of(runs: Sequence[Found], advance: Callable[[float], None]) -> list[Story]:
    statuses = [status_of(*run) for run in runs]
    # A loop that never calls step_end would have all its points at step 0.
    axis = "epoch" if any(status.epoch and not status.step for status in statuses) else "step"
    stories = []
    for (folder, records, logs), name, status in zip(runs, _names(runs), statuses, strict=True):
        launches = launches_of(logs, status)
        stories.append(
            Story(
                name,
                status,
                axis,
                curves_of(
                    history_of(logs[-1], logs) if logs else rows_of_manifests(records), axis, _STRETCHES // len(runs)
                ),
                marks_of(records, logs, launches, status, axis),
                launches,
                seconds_spent(logs),
                rows_of(folder, read_run(folder)),
                metric_keys(records),
                _settings(config_of(folder, logs)),
                _changes(logs),
            )
        )
        advance(1)
    return stories


def _names(runs: Sequence[Found]) -> list[str]:
    """The ends of the paths, from where they begin to differ."""
    paths = [run.folder.split("/") for run in runs]
    levels = zip(*(path[:-1] for path in paths), strict=False)
    shared = len(list(itertools.takewhile(lambda names: len(set(names)) == 1, levels)))
    return ["/".join(path[shared:]) for path in paths]


def _settings(config: Mapping[str, Any] | None) -> dict[str, str]:
    """As JSON, in which 1, 1.0, true and "1" all differ."""
    return {key: json.dumps(value, ensure_ascii=False) for key, value in flattened(config or {}).items()}


def _changes(logs: Sequence[LaunchLog]) -> list[Change]:
    configs = ((log.first, _settings(log.first.config)) for log in logs)
    return [
        Change(launch, key, before.get(key), after.get(key))
        for (_, before), (launch, after) in itertools.pairwise(configs)
        for key in before | after
        if before.get(key) != after.get(key)
    ]
