"""Choose where to stop a run, from the trace of the unbroken one."""

from __future__ import annotations

from collections.abc import Sequence

from trainhooks.errors import UsageError
from trainhooks.hooks.probe import Record


def safe_points(trace: Sequence[Record]) -> list[Record]:
    return [record for record in trace if record.stage in ("step", "epoch")]


def chosen_stops(trace: Sequence[Record], steps: Sequence[int], epochs: Sequence[int]) -> list[Record]:
    """The user's own points, in the order in which the run reaches them."""
    points = safe_points(trace)
    # A run that was cut short has nothing to compare after its last point.
    usable = points if trace[-1].stage == "end" else points[:-1]
    for stage, wanted in (("step", steps), ("epoch", epochs)):
        known = [_number(point) for point in usable if point.stage == stage]
        if missing := sorted(set(wanted) - set(known)):
            choice = f"Choose from {known[0]} to {known[-1]}." if known else "It has none to stop at."
            raise UsageError(f"The run cannot be stopped and resumed at the end of {stage} {missing[0]}. {choice}")
    return [point for point in usable if _number(point) in (steps if point.stage == "step" else epochs)]


def default_stops(trace: Sequence[Record]) -> list[Record]:
    """One stop of each kind, each with training after it, spread out because some state appears only late."""
    points = safe_points(trace)
    last = max(index for index, point in enumerate(points) if point.stage == "step")
    epoch_ends = [index for index in range(last) if points[index].stage == "epoch"]
    last_steps = [index for index in range(last) if (points[index].stage, points[index + 1].stage) == ("step", "epoch")]
    within = [index for index in range(last) if points[index].stage == points[index + 1].stage == "step"]
    chosen = set(within[:1])
    for candidates, share in ((epoch_ends, 0.25), (last_steps, 0.5), (within, 0.75)):
        if candidates:
            chosen.add(candidates[int(len(candidates) * share)])
    return [points[index] for index in sorted(chosen)]


def _number(point: Record) -> int:
    return point.step if point.stage == "step" else point.epoch
