"""How far a scheduler has got, and how to step it there again: for torch's, Accelerate's, Ignite's and mmengine's.

None of them has a public way to do either, or to list the schedulers within a chained one.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# The keys of a state that follow from the optimizer's settings: each group's base value, and its latest.
BASES = ("base_lrs", "base_values")
LATEST = ("_last_lr", "_last_value")
_COUNTERS = ("_global_step", "last_epoch", "event_index")
_WRAPPERS = {"AcceleratedScheduler": "scheduler", "DeepSpeedSchedulerWrapper": "scheduler", "Attributes": "holder"}


def inner(scheduler: Any) -> Any:
    """The scheduler itself, within Accelerate's wrapper or the one that our adapters give to mmengine's."""
    attribute = _WRAPPERS.get(type(scheduler).__name__)
    return scheduler if attribute is None else getattr(scheduler, attribute, scheduler)


def with_parts(scheduler: Any) -> Iterator[Any]:
    yield scheduler
    wrapped = [scheduler.lr_scheduler] if hasattr(scheduler, "lr_scheduler") else []
    for part in getattr(scheduler, "_schedulers", None) or getattr(scheduler, "schedulers", wrapped):
        yield from with_parts(part)


def position(state: Any) -> int | None:
    """How many times the scheduler with this state has stepped, give or take what it counts when it is built."""
    if not isinstance(state, Mapping):
        return None
    for key in _COUNTERS:
        if isinstance(state.get(key), int | float):
            return int(state[key]) + _in_past_cycles(state)
    # torch's ChainedScheduler steps all of its parts each time, and Ignite's ConcatScheduler one of them.
    parts = state.get("_schedulers") or state.get("schedulers") or ()
    # Ignite's ParamGroupScheduler has each state in a pair with a name.
    found = [position(part[-1] if isinstance(part, tuple) else part) for part in parts]
    counts = [count for count in found if count is not None]
    return None if not found or counts != found else sum(counts) if "durations" in state else counts[0]


def _in_past_cycles(state: Mapping[str, Any]) -> int:
    """Ignite's cyclical schedulers count from 0 in each cycle, whose size is that of the last times a factor."""
    if not {"cycle", "cycle_size", "cycle_mult"} <= state.keys():
        return 0
    total, sizes = 0, [state["cycle_size"], state.get("warmup_duration", 0)]
    for _ in range(state["cycle"]):
        sizes = [math.ceil(size / state["cycle_mult"]) for size in sizes]
        total += sum(sizes)
    return total


def with_position(state: Any, count: int) -> Any:
    key = next((key for key in _COUNTERS if key in state), None) if isinstance(state, Mapping) else None
    return state if key is None else {**state, key: count}


def stepper(scheduler: Any) -> Callable[[], object] | None:
    """A function that steps it once. None if a step needs something from the job, such as a metric."""
    if any("Plateau" in kind.__name__ for part in with_parts(scheduler) for kind in type(part).__mro__):
        return None
    if hasattr(scheduler, "get_param") and callable(scheduler):
        return lambda: scheduler(None)
    step: Callable[[], object] | None = getattr(scheduler, "step", None)
    try:
        return step if step is not None and inspect.signature(step).bind() is not None else None
    except TypeError:
        return None
