"""What the traces show of how a difference came about: when its key went wrong, and which attributes came first."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trainhooks.hooks.probe import ATTRIBUTES, Record
from trainhooks.resume_check.compare import Difference, differing, moment
from trainhooks.resume_check.launch import Launch, Traces


class Fate(enum.Enum):
    """What became of the first key that differs, between the stop and the next step."""

    NOT_LOADED = enum.auto()
    RESET = enum.auto()
    CHANGED_AGAIN = enum.auto()
    CHANGE_SKIPPED = enum.auto()


@dataclass(frozen=True)
class Evidence:
    """``attributes`` were wrong before the difference and are still. ``told`` has the audit's messages by subject."""

    fate: Fate | None
    attributes: Sequence[str]
    told: Mapping[str, str]


def gather(
    difference: Difference, stop: Record, unbroken: Traces, resumed: Launch, again: Launch, told: Mapping[str, str]
) -> Evidence:
    """``again`` is a second unbroken run, which shows what varies without any stop, as a clock does."""
    rank, found = difference.rank, difference.found
    trace, loaded = unbroken[rank], resumed.loads.get(rank)
    stopped = _at(stop, trace)
    if found is None or loaded is None or stopped is None:
        return Evidence(None, (), told)
    since = resumed.traces[rank][: resumed.traces[rank].index(found)]
    earlier = [item for item in since if "weights" in item.values]

    def wrong(ours: Record, theirs: Record) -> list[str]:
        unsteady = set(_differing_attributes(ours, _at(ours, again.traces.get(rank, ())) or ours))
        return [name for name in _differing_attributes(ours, theirs) if name not in unsteady]

    before = wrong(_at(earlier[-1], trace) or stopped, earlier[-1]) if earlier else wrong(stopped, loaded)
    # A cache is missing after a resume too, but is back by the end of a step.
    still = set(wrong(difference.expected, found))
    fate = None if earlier else _fate(difference, (trace[0], stopped, loaded, difference.expected, found))
    return Evidence(fate, [name for name in before if name in still], told)


def _fate(difference: Difference, records: Sequence[Record]) -> Fate | None:
    if difference.kind in ("batch", "random") or not difference.keys:
        return None
    name, key = difference.names[0], difference.keys[0]
    initial, stopped, loaded, expected, found = (record.keys_of(name).get(key) for record in records)
    if found != stopped and found == initial:
        return Fate.RESET if loaded == stopped else Fate.NOT_LOADED
    if loaded != stopped and (found == loaded or difference.expected.stage != "batch"):
        return Fate.NOT_LOADED
    if difference.expected.stage != "batch":
        return None
    return Fate.CHANGE_SKIPPED if found == stopped else Fate.CHANGED_AGAIN if expected == stopped else None


def _at(point: Record, trace: Sequence[Record]) -> Record | None:
    return next((item for item in trace if (moment(item), item.batch) == (moment(point), point.batch)), None)


def _differing_attributes(one: Record, other: Record) -> list[str]:
    return differing(one.keys_of(ATTRIBUTES), other.keys_of(ATTRIBUTES))
