"""Watch the code that a resumed launch runs before it has its first batch.

Some of it sets the job up, ran before the save too, and must not count twice. In a loop that fetches with ``next``, the
rest is the top of the coming step, and must count. The top of the step after it shows which was which.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from trainhooks.data import carried, random_state
from trainhooks.data.cursor import DataCursor
from trainhooks.run import callers
from trainhooks.state.glance import Glance, is_setting
from trainhooks.state.live import LiveState

log = logging.getLogger(__name__)

_MAX_NAMED = 4
_SET_UP = (
    "Code between the start of the block and the loop has changed the restored {}, so the run now differs from an "
    "unbroken one. Unless you mean that, move the code ahead of the block, or run it only if run.resumed_from is None."
)
_UNSURE = (
    "Code ahead of the first batch has changed the restored {}, and the next step has not done so. Unless that code is "
    "part of each step, the run now differs from an unbroken one. Move it ahead of the block, or after the step's "
    "call of next()."
)
_UNDONE = (
    "The loop changes {} between run.step_end() and its next batch, and a resume would undo or skip that. Fetch the "
    "batch first in each step."
)


class EarlyCode:
    def __init__(self, live: LiveState, cursor: DataCursor) -> None:
        self._live, self._cursor = live, cursor
        self._loaded: Glance | None = None
        # Of the newest pass: whether a script made it, and whether the audit has marked that moment.
        self._is_scripts = self._is_marked = False
        self._by_call = self._has_stepped = False
        self._kept: list[str] = []
        # Set from the end of the launch's first step until the loop asks for a batch. Gives what has changed since.
        self.between_steps: Callable[[], tuple[list[str], list[str], bool]] | None = None

    def note_loaded(self) -> None:
        if self._live.run.audit and callers.is_script():
            self._loaded = Glance(self._live)

    def begin_epochs(self) -> None:
        changed = self._changed_since_load()
        self._tell(_SET_UP, [name for name in changed if not is_setting(name)])
        if settings := list(filter(is_setting, changed)):
            log.warning("%s", _SET_UP.format(_listed(settings)))

    def make_pass(self, *, lasting: bool) -> None:
        """``run.batches`` is called. Unless a generator does that on demand, all code so far was no part of a step."""
        audit, self._is_marked = self._live.run.audit, False
        self._is_scripts = not self._has_stepped and audit is not None and callers.is_script()
        if audit and self._is_scripts and self._cursor.resumes_next_pass and not callers.is_generator():
            was_watched = self._loaded is not None
            self._tell(_SET_UP, self._state_changed_since_load())
            self._loaded = Glance(self._live) if was_watched and not lasting else None
            self._is_marked = not lasting
            if self._is_marked:
                audit.mark_scalars()
        # A lasting pass gets to its position at once, so nothing that follows is undone.
        self._is_scripts &= not lasting

    def begin_pass(self, *, in_epoch: bool) -> None:
        """The loop asks for the first batch of a pass."""
        if not self._is_scripts or not (audit := self._live.run.audit):
            return
        by_call = callers.fetches_by_call()
        self._by_call |= by_call
        changed = self._state_changed_since_load()
        if not self._cursor.resumes_next_pass:
            return
        if not by_call:
            self._tell(_SET_UP, changed)
        elif self._is_marked or not in_epoch:
            self._kept += [*changed, *audit.keep_scalars()]

    def end_step(self) -> None:
        """Call it after the step's save, whose hooks may change things too."""
        is_first, self._has_stepped = not self._has_stepped, True
        self._loaded = self.between_steps = None
        self._is_scripts = False
        if is_first and self._by_call and (audit := self._live.run.audit):
            state, scalars, random = Glance(self._live), audit.watch_scalars(), _random()
            self.between_steps = lambda: (state.changed(), scalars(), random != _random())

    def fetch_again(self, *, in_epoch: bool) -> None:
        assert self.between_steps is not None
        (state, scalars, has_drawn), self.between_steps = self.between_steps(), None
        self._tell(_UNSURE, [name for name in self._kept if name not in {*state, *scalars}])
        # Within an epoch, a resume takes such changes for the top of the epoch.
        self._tell(_UNDONE, [*["the global random state"] * has_drawn, *(state if in_epoch else ())])

    def close(self) -> None:
        self._loaded = self.between_steps = None

    def _changed_since_load(self) -> list[str]:
        loaded, self._loaded = self._loaded, None
        return [] if loaded is None else loaded.changed()

    def _state_changed_since_load(self) -> list[str]:
        """A loop without epochs often sets its learning rate ahead of each batch."""
        return [name for name in self._changed_since_load() if not is_setting(name)]

    def _tell(self, message: str, names: Sequence[str]) -> None:
        if names:
            self._cursor.report(message.format(_listed(names)))


def _listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _MAX_NAMED} more" if len(names) > _MAX_NAMED else ""
    return ", ".join(names[:_MAX_NAMED]) + more


def _random() -> Any:
    return carried.fingerprint(random_state.capture())
