"""How long a stop would take: the wait for the next end of a step or an epoch, and then the save."""

from __future__ import annotations

import time

from trainhooks.hooks.context import HookContext


class Pace:
    """The longest of each that this launch has seen, in seconds. A validation pass counts as a step."""

    def __init__(self) -> None:
        self.step = 0.0
        self.save: float | None = None
        # When the first step ended. That one is left out: it has the replay, the compiling and the workers' start.
        self.since: float | None = None
        self._last = 0.0

    def note(self, context: HookContext, *, is_step: bool) -> None:
        """Call at each end of a step or an epoch."""
        now = time.monotonic()
        if self.since is not None:
            if (save := context.last_save) is not None:
                self._last = max(self._last, save.started_at + save.stall_seconds)
            self.step = max(self.step, now - self._last)
        elif is_step:
            self.since = now
        self._last = now
        self.note_save(context)

    def note_save(self, context: HookContext) -> None:
        if (seconds := context.save_seconds) is not None:
            self.save = max(self.save or 0.0, seconds)
