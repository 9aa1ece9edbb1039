"""Put the launches' rows together into the history of an unbroken run."""

from __future__ import annotations

import json
import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from trainhooks import storage
from trainhooks.errors import TrainhooksError
from trainhooks.folder.catalogue import Record, read_record, scan
from trainhooks.formats.manifest import MANIFEST_SUFFIX
from trainhooks.journal import lines
from trainhooks.journal.launches import LaunchLog, read_launches, read_lines
from trainhooks.journal.lines import Row

log = logging.getLogger(__name__)

# A step and an epoch. Each step_end raises the one and each epoch_end the other, so they put all rows in order.
Place = tuple[int, int]


def place_of(record: Record) -> Place:
    return record.manifest.progress.step, record.manifest.progress.epoch


def launch_that_made(record: Record, launches: Sequence[LaunchLog]) -> LaunchLog | None:
    origin = record.manifest.origin
    return next((item for item in launches if (item.first.run, item.first.launch) == (origin.run, origin.launch)), None)


def history_at(record: Record, launches: Sequence[LaunchLog], records: Sequence[Record]) -> list[Row]:
    """The rows that led to a checkpoint. Where the journal does not know it, the manifests beside it stand in."""
    if (launch := launch_that_made(record, launches)) is not None:
        return history_of(launch, launches, place_of(record))
    return rows_of_manifests([item for item in records if place_of(item) <= place_of(record)])


def history_of_parent(path: str) -> list[Row]:
    """The rows that led to the checkpoint at ``path``, in another folder. Empty if it is not ours."""
    folder = storage.parent(path)
    try:
        if storage.kind(path + MANIFEST_SUFFIX) != "file" or (record := read_record(path)) is None:
            return []
        same_run = [item for item in scan(folder).records if item.manifest.origin.run == record.manifest.origin.run]
        return history_at(record, read_launches(folder), same_run or [record])
    except TrainhooksError as error:
        log.warning("The history starts here, since that of %s could not be read. %s", path, error)
        return []


def history_of(launch: LaunchLog, launches: Sequence[LaunchLog], until: Place | None = None) -> list[Row]:
    by_number, pieces = {item.first.launch: item for item in launches}, []
    while True:
        pieces.append(_rows_of(launch, until))
        first = launch.first
        if first.continues is None:
            break
        if first.continues not in by_number or first.continues >= first.launch:
            log.warning("The history up to step %d is missing: its files are gone from the journal.", first.step)
            break
        launch, until = by_number[first.continues], (first.step, first.epoch)
    return [row for piece in reversed(pieces) for row in piece]


def rows_of_manifests(records: Sequence[Record]) -> list[Row]:
    metrics = {place_of(record): record.manifest.metrics for record in records if record.manifest.metrics}
    return [lines.row_of(*place, values) for place, values in metrics.items()]


def _rows_of(launch: LaunchLog, until: Place | None) -> list[Row]:
    with ThreadPoolExecutor(1 if storage.is_local(launch.paths[0]) else 16) as pool:
        rows = [row for part in pool.map(_rows_in, launch.paths) for row in part]
    if not lines.are_in_a_row(launch.paths):
        log.warning("The history of launch %d has a gap: a file is gone from the journal.", launch.first.launch)
    if until is None:
        return rows
    reached = max([(launch.last.step, launch.last.epoch), *((row["step"], row["epoch"]) for row in rows[-1:])])
    if reached < until:
        log.warning("The history may have a gap from step %d to %d: the journal ends early.", reached[0], until[0])
    while rows and (rows[-1]["step"], rows[-1]["epoch"]) > until:
        rows.pop()
    return rows


def _rows_in(path: str) -> list[Row]:
    found = [line for line in read_lines(path) if not line.startswith(lines.EVENT_START)]
    # One call for all the lines is several times quicker than one for each.
    if (rows := _parsed(found)) is not None:
        return rows
    rows = [row for line in found for row in _parsed([line]) or ()]
    log.warning("%s has damaged lines, so %d are left out.", path, len(found) - len(rows))
    return rows


def _parsed(found: Sequence[bytes]) -> list[Row] | None:
    try:
        rows: list[Row] = json.loads(b"[%s]" % b",".join(found))
        counters = {type(row[name]) for name in lines.COUNTERS for row in rows}
        values = {type(value) for row in rows for value in row.values()}
    except (ValueError, RecursionError, KeyError, TypeError):
        return None
    return rows if len(rows) == len(found) and counters <= {int} and values <= {int, float} else None
