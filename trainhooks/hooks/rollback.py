"""``RollbackHook``: go back and leave out the batches that made a metric blow up."""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Mapping
from typing import Any

from trainhooks.errors import UsageError
from trainhooks.hooks import arguments
from trainhooks.hooks.context import HookContext
from trainhooks.hooks.hook import Hook
from trainhooks.state.training import numeric_metrics

_RECENT = 20
_LEAST_RECENT = 3
_STEPS_TO_APPEAR = 1000


class RollbackHook(Hook):
    """Goes back when ``metric_key``, given to ``step_end``, is not finite or jumps by the factor ``spike``.

    The job exits with status 75. The same command then resumes from the newest checkpoint from before that step, and
    leaves out the step's batches. A jump is measured against the median of the last 20 values, and with many ranks
    the value is their mean. Past ``max_rollbacks`` in the whole run, it is an error.
    """

    priority = 90
    """It runs after your own hooks, which have 50 unless you set another."""

    def __init__(self, metric_key: str, *, spike: float | None = None, max_rollbacks: int = 3) -> None:
        self.metric_key = arguments.metric_name(metric_key)
        self.spike = arguments.optional_positive(spike, "spike")
        if self.spike is not None and self.spike <= 1:
            raise UsageError(f"spike is a factor, and must be above 1, such as 10. It is {spike!r}.")
        self.max_rollbacks = arguments.whole(max_rollbacks, "max_rollbacks", least=0)
        self._recent: deque[float] = deque(maxlen=_RECENT)
        self._reported: set[str] = set()
        self._steps = 0

    def before_run(self, context: HookContext) -> None:
        """Forget an earlier run."""
        self._recent.clear()
        self._reported, self._steps = set(), 0

    def after_step(self, context: HookContext) -> None:
        """Ask for a rollback if the step's value is bad."""
        key, given = self.metric_key, context.metrics.get(self.metric_key)
        own = None if given is None else numeric_metrics({key: given})[key]
        # Every rank keeps the same values, since a resume gives the leader's to all.
        gathered = context.gather((own, () if key in self._reported else list(context.metrics)))
        self._reported.update(name for _, names in gathered for name in names)
        self._steps += 1
        if values := [value for value, _ in gathered if value is not None]:
            if problem := self._problem(value := sum(values) / len(values)):
                context.request_rollback(problem, max_rollbacks=self.max_rollbacks)
            self._recent.append(value)
        if self._steps == 1 and not context.progress.batch:
            context.request_error("RollbackHook can skip only the batches that come from run.batches, and none did.")
        elif self._steps == _STEPS_TO_APPEAR:
            self._check_reported(context)

    def after_epoch(self, context: HookContext) -> None:
        """Refuse a metric that no step reports."""
        self._check_reported(context)

    def state_dict(self) -> dict[str, Any]:
        """The recent values."""
        return {"metric_key": self.metric_key, "recent": list(self._recent)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take up the recent values, unless they are another metric's."""
        self._recent = deque(state["recent"] if state["metric_key"] == self.metric_key else (), maxlen=_RECENT)
        self._reported.update([self.metric_key] if self._recent else [])

    def _problem(self, value: float) -> str | None:
        if not math.isfinite(value):
            return f"{self.metric_key} is {value}"
        if self.spike is None or len(self._recent) < _LEAST_RECENT:
            return None
        level = statistics.median(self._recent)
        # For a level above 0, this is value >= spike * level.
        if level and value - level >= (self.spike - 1) * abs(level):
            return f"{self.metric_key} jumped from {level:.4g} to {value:.4g}"
        return None

    def _check_reported(self, context: HookContext) -> None:
        if self._steps and self.metric_key not in self._reported:
            context.request_error(
                f"RollbackHook watches {self.metric_key!r}, which no step has given to step_end. Given: "
                f"{', '.join(sorted(map(repr, self._reported))) or 'nothing'}. If the name is right and the metric "
                "comes later, report it as None until then."
            )
