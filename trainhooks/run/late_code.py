"""Watch the code between a save and the end of the loop's body, which a resume from that save would skip."""

from __future__ import annotations

import logging
import time

from trainhooks.run import callers
from trainhooks.state.glance import Glance
from trainhooks.state.live import LiveState

log = logging.getLogger(__name__)

# A look costs time for each tensor, so a job that saves very often has only some of its saves watched.
_SHARE_OF_TIME, _FREE_SECONDS = 0.002, 0.1


class LateCode:
    """Warns once in a launch, of the weights and the optimizers' state. Local to this rank."""

    def __init__(self, live: LiveState, *, speaks: bool) -> None:
        self._live, self._speaks = live, speaks
        self._began, self._spent = time.monotonic(), 0.0
        self.watched: tuple[str, int, Glance] | None = None

    def note_save(self, call: str, step: int) -> None:
        now = time.monotonic()
        is_affordable = self._spent <= _FREE_SECONDS + _SHARE_OF_TIME * (now - self._began)
        if self._speaks and is_affordable and self._live.run.audit and callers.is_script():
            self.watched = (call, step, Glance(self._live, only_large=True))
            self._spent += time.monotonic() - now

    def check(self, call: str) -> None:
        """The body of the loop that ``call`` belongs to has ended."""
        watched, self.watched = self.watched, None
        if watched is None or watched[0] != call:
            return
        now, (_, step, glance) = time.monotonic(), watched
        changed = glance.changed()
        self._spent += time.monotonic() - now
        # What comes ahead of a call of next() may be the top of the coming step.
        if changed and not callers.fetches_by_call():
            self._speaks = False
            log.warning(
                "Code after run.%s() has changed %s. A resume from the save at step %d would skip that code, and "
                "differ from an unbroken run: call run.%s() last.",
                *(call, "the weights" if changed[0].startswith("model.") else "an optimizer's state", step, call),
            )
