"""How each launch ended, and the events that are marked on a run's curves."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from trainhooks.folder.catalogue import Record
from trainhooks.folder.retention import BEST, PREEMPTION
from trainhooks.journal.history import Place, launch_that_made, place_of
from trainhooks.journal.launches import LaunchLog, events_in, read_lines
from trainhooks.journal.lines import Beat, Launched, Saved
from trainhooks.tools.run_status import Status
from trainhooks.wording import plural

# The journal has a stop for a rollback as a preemption with this cause, since both exit in the same way.
_FOR_A_ROLLBACK = "a rollback: "
_MARKS_OF_A_KIND = 200


@dataclass(frozen=True)
class Launch:
    """``ending`` is a run's state, or "rollback". ``undone`` counts the steps that the next launch went back."""

    first: Launched
    last: Beat
    ending: str
    cause: str | None
    waited: float | None
    undone: int


@dataclass(frozen=True)
class Mark:
    """``kind`` is "save", "ranked", "best", "rollback", or a launch's ending. A rollback came back from ``until``."""

    kind: str
    x: int
    text: str
    until: int | None = None


def launches_of(logs: Sequence[LaunchLog], status: Status) -> list[Launch]:
    found = []
    for before, log, after in zip([None, *logs], logs, [*logs[1:], None], strict=False):
        ending, cause = log.last.ending or (status.state if after is None else "lost"), log.last.cause
        is_rollback = ending == "preempted" and (cause or "").startswith(_FOR_A_ROLLBACK)
        found.append(
            Launch(
                log.first,
                log.last,
                "rollback" if is_rollback else ending,
                cause and cause.removeprefix(_FOR_A_ROLLBACK),
                None if before is None else max(log.first.time - before.last.time, 0),
                0 if after is None else max(log.last.step - after.first.step, 0),
            )
        )
    return found


def marks_of(
    records: Sequence[Record], logs: Sequence[LaunchLog], launches: Sequence[Launch], status: Status, axis: str
) -> list[Mark]:
    marks = list(_stops(launches, axis))
    for save in _saves_on_the_history(records, logs):
        x, why = getattr(save, axis), f" ({', '.join(save.reasons)})" if save.reasons else ""
        marks.append(Mark("ranked" if BEST in save.reasons else "save", x, f"Saved {save.name}{why}"))
        if PREEMPTION in save.reasons and (not logs or save.time < logs[0].first.time):
            marks.append(Mark("preempted", x, f"Preempted, and saved as {save.name}"))
    for best in (record for record in records if record.name == status.best):
        text = f"Best: {best.name}, {status.best_metric} {status.best_score:.6g}"
        marks.append(Mark("best", getattr(best.manifest.progress, axis), text))
    marks.sort(key=lambda mark: (mark.kind, mark.x))
    return [mark for _, group in itertools.groupby(marks, lambda mark: mark.kind) for mark in _merged(list(group))]


def _stops(launches: Sequence[Launch], axis: str) -> Iterator[Mark]:
    for before, launch in zip([None, *launches], launches, strict=False):
        first, cause = launch.first, launch.cause or "an unknown cause"
        if first.rollback is not None:
            until = None if before is None else getattr(before.last, axis)
            origin = "" if until is None else f" from {axis} {until:,}"
            text = f"Launch {first.launch} rolled back to here{origin}: {first.rollback}"
            yield Mark("rollback", getattr(first, axis), text, until)
        told = {"preempted": f"was preempted by {cause}", "failed": f"failed: {cause}", "lost": "died without a word"}
        if launch.ending in told:
            undone = f"\nThe next went back {plural(launch.undone, 'step')}." if launch.undone else ""
            yield Mark(
                launch.ending, getattr(launch.last, axis), f"Launch {first.launch} {told[launch.ending]}{undone}"
            )


def _saves_on_the_history(records: Sequence[Record], logs: Sequence[LaunchLog]) -> list[Saved]:
    """Not those that the run has gone back behind, whose steps it has since done in another way or not at all."""
    limits = _present_history(logs)
    saves: dict[tuple[Place, str], Saved] = {}

    def counts(log: LaunchLog, place: Place) -> bool:
        limit = limits.get(log.first.launch, (-1, -1))
        return limit is None or place <= limit

    # A manifest tells of a save from before the journal, and of one that a kill kept out of it.
    for record in records:
        place, maker = place_of(record), launch_that_made(record, logs)
        if maker is None or counts(maker, place):
            saves[place, record.name] = Saved(record.checkpoint.created, *place, record.name, record.manifest.reasons)
    for log in (log for log in logs if log.first.launch in limits):
        for path in log.paths:
            for event in events_in((line for line in read_lines(path) if b'"save"' in line), path):
                if isinstance(event, Saved) and counts(log, (event.step, event.epoch)):
                    saves[(event.step, event.epoch), event.name] = event
    return list(saves.values())


def _present_history(logs: Sequence[LaunchLog]) -> dict[int, Place | None]:
    """For each launch that led to the latest, the place at which the next one took over."""
    limits: dict[int, Place | None] = {log.first.launch: None for log in logs[-1:]}
    for first in (log.first for log in reversed(logs)):
        if first.launch in limits and first.continues is not None:
            limits[first.continues] = first.step, first.epoch
    return limits


def _merged(marks: Sequence[Mark]) -> Iterator[Mark]:
    """Marks that would hide each other become one, which says so."""
    width = (marks[-1].x - marks[0].x) // _MARKS_OF_A_KIND + 1
    for _, group in itertools.groupby(marks, lambda mark: mark.x // width):
        *earlier, last = group
        yield (
            replace(last, text=f"{last.text}\nAnd {len(earlier):,} more from {earlier[0].x:,} on.") if earlier else last
        )
