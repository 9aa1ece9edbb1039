"""``PreemptionHook``: turn a signal or a deadline into a checkpoint and an exit status."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Iterable
from types import FrameType
from typing import Any

from trainhooks.compat.loader_workers import shielded_workers
from trainhooks.errors import UsageError
from trainhooks.hooks import arguments
from trainhooks.hooks.context import HookContext
from trainhooks.hooks.hook import Hook
from trainhooks.hooks.requests import ABORT

log = logging.getLogger(__name__)

# A launcher may pass on a Ctrl-C that the terminal has just delivered. That is still the first one.
_ECHO_SECONDS = 0.02


class PreemptionHook(Hook):
    """On one of ``signals``, or ``deadline_minutes`` after the block was entered: save, then raise ``SystemExit``.

    The save happens at the next end of a step or an epoch. A second Ctrl-C aborts at once. A handler that was there
    before, such as submitit's, is called after the save.
    """

    priority = 90
    """It runs after your own hooks, which have 50 unless you set another."""

    def __init__(
        self,
        signals: Iterable[int | str] = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT"),
        exit_code: int = 75,
        deadline_minutes: float | None = None,
    ) -> None:
        self.signals = tuple(dict.fromkeys(_signal(item) for item in arguments.several(signals)))
        self.exit_code = arguments.whole(exit_code, "exit_code", least=0)
        self.deadline_minutes = arguments.optional_positive(deadline_minutes, "deadline_minutes")
        if self.exit_code > 255:
            raise UsageError(f"exit_code must be at most 255, not {exit_code}.")
        self._changes = contextlib.ExitStack()
        self._previous: dict[int, Any] = {}
        self._received: dict[int, float] = {}
        self._deadline: float | None = None
        self._signalled_at_the_end = False
        self._process = 0

    def before_run(self, context: HookContext) -> None:
        """Install the signal handlers, and start counting towards the deadline."""
        self._previous, self._received, self._signalled_at_the_end, self._process = {}, {}, False, os.getpid()
        self._deadline = None if self.deadline_minutes is None else time.monotonic() + self.deadline_minutes * 60
        if not self.signals:
            return
        if threading.current_thread() is not threading.main_thread():
            log.warning("Only the main thread can catch signals, so this run will not save when it is preempted.")
            return
        # The deadline does not end a replay: a job whose replay outlasts it would never train again.
        context.call_while_replaying(lambda: self._heed_signals(context))
        self._changes.enter_context(shielded_workers(self.signals, signalled=lambda: bool(self._received)))
        for number in self.signals:
            previous = self._previous[number] = signal.signal(number, self._on_signal)
            # None stands for a handler that was set from C, which Python cannot put back.
            self._changes.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)

    def after_step(self, context: HookContext) -> None:
        """Ask to save and exit if a signal has come or the deadline has passed."""
        if self._received:
            self._heed_signals(context)
        elif self._is_late() and context.progress.epoch != context.total_epochs:
            context.request_stop("the deadline", exit_code=self.exit_code)

    def after_epoch(self, context: HookContext) -> None:
        """Do the same as after a step."""
        self.after_step(context)

    def after_run(self, context: HookContext) -> None:
        """Heed a signal that came after the last step. The deadline no longer counts."""
        self._deadline = None
        self.after_step(context)

        def look_once_more() -> None:
            self._signalled_at_the_end = context.on_any_rank(bool(self._received))

        context.call_at_end(look_once_more)

    def close(self) -> None:
        """Put the earlier handlers back, and call those of the signals that came."""
        self._changes.close()
        received, self._received = self._received, {}
        for number in received:
            previous = self._previous[number]
            if callable(previous) and previous is not signal.default_int_handler:
                # With no frame, by which a handler can tell that the signal has been served.
                previous(number, None)
        # A signal during the last save: the code after the block would only be killed, so it waits for the rerun.
        if self._signalled_at_the_end:
            raise SystemExit(self.exit_code)

    def _heed_signals(self, context: HookContext) -> None:
        if self._received:
            # Copied in one step: another signal may add to it at any time.
            first, *_ = self._received
            context.request_stop(signal.Signals(first).name, exit_code=self.exit_code)

    def _is_late(self) -> bool:
        return self._deadline is not None and time.monotonic() >= self._deadline

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            self._pass_on(number, frame)
            return
        now = time.monotonic()
        if now - self._received.setdefault(number, now) > _ECHO_SECONDS and number == signal.SIGINT:
            raise KeyboardInterrupt(ABORT)

    def _pass_on(self, number: int, frame: FrameType | None) -> None:
        """A forked child, such as a Pool's worker, inherits this handler. It must act as it would without us."""
        previous = self._previous[number]
        if callable(previous):
            previous(number, frame)
        elif previous != signal.SIG_IGN:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _signal(value: object) -> signal.Signals:
    try:
        if isinstance(value, str):
            found = signal.Signals["SIG" + value.strip().upper().removeprefix("SIG")]
        else:
            found = signal.Signals(value)  # type: ignore[arg-type]
    except (KeyError, ValueError):
        raise UsageError(f"{value!r} in signals is not a signal. Name one as in 'SIGTERM'.") from None
    if found in (signal.SIGKILL, signal.SIGSTOP):
        raise UsageError(f"{found.name} cannot be caught. Periodic saves are what covers it.")
    return found
