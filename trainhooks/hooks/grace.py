"""Warn, while there is still time to change the job, that a preemption's save would come too late."""

from __future__ import annotations

import logging
import sys
import time

from trainhooks.hooks.context import HookContext
from trainhooks.hooks.pace import Pace

log = logging.getLogger(__name__)

# A job whose first save is hours away could be preempted every time before it had learnt that its saves do not fit.
_MEASURE_AFTER_SECONDS = 60.0


class Grace:
    """For one launch, on the leader."""

    def __init__(self, seconds: float, pace: Pace) -> None:
        self._seconds, self._pace, self._has_warned = seconds, pace, False

    def ask_for_a_measure(self, context: HookContext) -> None:
        """Request a save if the launch has trained for a while without one. Its failure does not end the run."""
        since = self._pace.since
        if since is not None and time.monotonic() - since >= _MEASURE_AFTER_SECONDS and context.last_save is None:
            context.request_save("grace_seconds", max_failed_saves=sys.maxsize)

    def check(self) -> None:
        step, save = self._pace.step, self._pace.save
        if self._has_warned or step + (save or 0.0) <= self._seconds:
            return
        self._has_warned = True
        log.warning(
            "A preemption's save may not fit into the %g s of notice: a step or a validation has taken %.2f s, and a "
            "save %s. The job would then go back to its last periodic save. Shorten them, or save more often.",
            self._seconds,
            step,
            "comes on top" if save is None else f"{save:.2f} s",
        )
