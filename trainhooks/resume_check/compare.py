"""Find the first difference between two runs' traces, with causes before their effects."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from trainhooks.hooks.probe import Record
from trainhooks.resume_check.launch import Traces

POSITION = "position"

_INPUTS = (POSITION, "batch", "random", "learning_rate", "lr_scheduler")
_OBJECTS = ("components", "per_rank_components", "hooks")
_MODEL = ("weights", "buffers", "optimizer")
_STAGE_ORDER = ("epoch", "step", "batch", "end")


@dataclass(frozen=True)
class Difference:
    """``names`` are all that differ at this point, the likeliest cause first. ``found`` is None past the run's end."""

    rank: int
    expected: Record
    found: Record | None
    names: tuple[str, ...]
    # Those that differ within the first of `names`, in its own order.
    keys: tuple[str, ...] = ()

    @property
    def key(self) -> str | None:
        return next(iter(self.keys), None) or None

    @property
    def kind(self) -> str:
        return kind_of(self.names[0])

    @property
    def step(self) -> int:
        """Counted from 1. A batch belongs to the step that is yet to be completed."""
        return self.expected.step + (self.expected.stage == "batch")


def kind_of(name: str) -> str:
    return name.partition(".")[0]


def place(record: Record) -> str:
    return {
        "batch": f"the start of step {record.step + 1} (batch {record.batch + 1} of epoch {record.epoch + 1})",
        "step": f"the end of step {record.step}",
        "epoch": f"the end of epoch {record.epoch} (after step {record.step})",
        "end": f"the end of the run (after step {record.step})",
    }[record.stage]


def moment(record: Record) -> tuple[int, int, int]:
    """Sorts records by when they were written, on any rank."""
    return record.step, record.epoch, _STAGE_ORDER.index(record.stage)


def between(traces: Traces, after: Record | None, until: Record | None) -> Traces:
    def is_within(record: Record) -> bool:
        return (after is None or moment(record) > moment(after)) and (until is None or moment(record) <= moment(until))

    return {rank: [record for record in trace if is_within(record)] for rank, trace in traces.items()}


def first_difference(expected: Traces, found: Traces, ignored: Collection[str]) -> Difference | None:
    firsts = (_first_on_rank(rank, trace, found.get(rank, ()), ignored) for rank, trace in expected.items())
    return min(
        filter(None, firsts),
        key=lambda first: (moment(first.expected), first.expected.batch, _order(first.names[0], model_first=True)),
        default=None,
    )


def pairs(expected: Traces, found: Traces) -> list[tuple[Record, Record]]:
    """The records that two runs wrote at the same points, in the order of time."""
    both = (pair for rank, trace in expected.items() for pair in zip(trace, found.get(rank, ()), strict=False))
    return sorted((pair for pair in both if _point(pair[0]) == _point(pair[1])), key=lambda pair: moment(pair[0]))


def differing(one: dict[str, str], other: dict[str, str]) -> list[str]:
    return [name for name in one | other if one.get(name) != other.get(name)]


def _first_on_rank(
    rank: int, expected: Sequence[Record], found: Sequence[Record], ignored: Collection[str]
) -> Difference | None:
    previous: Record | None = None
    for ours, theirs in zip_longest(expected, found):
        if ours is None or theirs is None or _point(ours) != _point(theirs):
            return Difference(rank, ours or previous or theirs, theirs, (POSITION,))
        if names := [name for name in differing(ours.values, theirs.values) if name not in ignored]:
            # A component that was right as the step began, such as a meter or an EMA, only follows the weights.
            model_first = previous is not None and previous.stage == "batch" and ours.stage == "step"
            names.sort(key=lambda name: _order(name, model_first=model_first))
            keys = differing(ours.keys_of(names[0]), theirs.keys_of(names[0]))
            return Difference(rank, ours, theirs, tuple(names), tuple(keys))
        previous = ours
    return None


def _point(record: Record) -> tuple[str, int, int, int]:
    return record.stage, record.epoch, record.step, record.batch


def _order(name: str, *, model_first: bool) -> int:
    return (_INPUTS + (_MODEL + _OBJECTS if model_first else _OBJECTS + _MODEL)).index(kind_of(name))
