"""How often saves fit into a share of the training time."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass

from trainhooks.hooks.context import SaveTimes


@dataclass
class _Steps:
    count: int = 0
    seconds: float = 0.0


class OverheadBudget:
    """A save costs its stall, and the time by which steps beside its writer outlast those with no save in flight."""

    def __init__(self, share: float, clock: Callable[[], float] = time.monotonic) -> None:
        self._share, self._clock = share, clock
        self._save_began = self._step_began = 0.0
        self._was_busy = False
        # The steps since the latest save began: those beside its writer, and those after it.
        self._busy, self._quiet = _Steps(), _Steps()

    def is_due(self, last: SaveTimes | None) -> bool:
        """Call once a step. The first call is due, to find out what a save costs."""
        now = self._clock()
        if last is None:
            return True
        if last.started_at != self._save_began:
            self._save_began, self._step_began = last.started_at, last.started_at + last.stall_seconds
            self._was_busy, self._busy, self._quiet = True, _Steps(), _Steps()
        steps = self._busy if self._was_busy else self._quiet
        steps.count, steps.seconds = steps.count + 1, steps.seconds + now - self._step_began
        self._step_began, self._was_busy = now, last.is_busy
        if not self._quiet.count:
            return False
        usual_step = self._quiet.seconds / self._quiet.count
        cost = last.stall_seconds + max(self._busy.seconds - self._busy.count * usual_step, 0.0)
        return cost <= self._share * (now - self._save_began - cost)
