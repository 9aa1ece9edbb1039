"""``PreemptionHook``: turn a signal, a notice or a deadline into a checkpoint and an exit status."""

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
from trainhooks.hooks.arrivals import Arrivals
from trainhooks.hooks.clouds import CLOUDS, Notices, host_and_port
from trainhooks.hooks.context import HookContext
from trainhooks.hooks.grace import Grace
from trainhooks.hooks.hook import Hook
from trainhooks.hooks.pace import Pace
from trainhooks.hooks.requests import ABORT
from trainhooks.hooks.time_limit import REASON, TimeLimit, slurm_job

log = logging.getLogger(__name__)

# A launcher may pass on a Ctrl-C that the terminal has just delivered. That is still the first one.
_ECHO_SECONDS = 0.02


class PreemptionHook(Hook):
    """On one of ``signals``, or ``deadline_minutes`` after the block was entered: save, then raise ``SystemExit``.

    The save happens at the next end of a step or an epoch. A second Ctrl-C aborts at once. A handler that was there
    before, such as submitit's, is called after the save.

    Under SLURM it also stops in time to have saved ``slurm_margin_seconds`` before the job's end; None turns that off.
    With ``notices``, one of ``"aws"``, ``"gcp"`` and ``"azure"``, it stops on that cloud's termination notice, which
    each host polls for at ``notices_address``, by default the metadata service. It warns if a step and a save take
    longer than ``grace_seconds``, which defaults to that cloud's notice.
    """

    priority = 90
    """It runs after your own hooks, which have 50 unless you set another."""

    def __init__(
        self,
        signals: Iterable[int | str] = ("SIGTERM", "SIGUSR1", "SIGUSR2", "SIGINT"),
        exit_code: int = 75,
        deadline_minutes: float | None = None,
        *,
        grace_seconds: float | None = None,
        slurm_margin_seconds: float | None = 10,
        notices: str | None = None,
        notices_address: str | None = None,
    ) -> None:
        self.signals = tuple(dict.fromkeys(_signal(item) for item in arguments.several(signals)))
        self.exit_code = arguments.whole(exit_code, "exit_code", least=0)
        self.deadline_minutes = arguments.optional_positive(deadline_minutes, "deadline_minutes")
        if self.exit_code > 255:
            raise UsageError(f"exit_code must be at most 255, not {exit_code}.")
        self.grace_seconds = arguments.optional_positive(grace_seconds, "grace_seconds")
        self.slurm_margin_seconds = arguments.optional_positive(slurm_margin_seconds, "slurm_margin_seconds")
        self.notices, self.notices_address = notices, notices_address
        if notices is not None and not (isinstance(notices, str) and notices in CLOUDS):
            raise UsageError(f"notices must be {', '.join(map(repr, CLOUDS))} or None (null in YAML), not {notices!r}.")
        if notices is None and notices_address is not None:
            raise UsageError("notices_address needs notices, which says whose service is there.")
        host_and_port(notices_address)
        self._changes = contextlib.ExitStack()
        self._arrivals: Arrivals | None = None
        self._notices: Notices | None = None
        self._pace: Pace | None = None
        self._grace: Grace | None = None
        self._time_limit: TimeLimit | None = None
        self._previous: dict[int, Any] = {}
        self._received: dict[int, float] = {}
        self._deadline: float | None = None
        self._signalled_at_the_end = False
        self._process = 0

    def before_run(self, context: HookContext) -> None:
        """Install the signal handlers, and start to watch the clock and the notices."""
        self._previous, self._received, self._signalled_at_the_end, self._process = {}, {}, False, os.getpid()
        self._deadline = None if self.deadline_minutes is None else time.monotonic() + self.deadline_minutes * 60
        self._changes.callback(self._forget_watchers)
        self._watch_the_clock(context)
        self._watch_notices(context)
        # The deadline does not end a replay: a job whose replay outlasts it would never train again.
        if self.signals or self.notices:
            context.call_while_replaying(lambda: self._heed_warnings(context))
        if not self.signals:
            return
        if threading.current_thread() is not threading.main_thread():
            log.warning("Only the main thread can catch signals, so this run will not save when it is preempted.")
            return
        self._log_arrivals(context)
        self._changes.enter_context(shielded_workers(self.signals, signalled=lambda: bool(self._received)))
        for number in self.signals:
            previous = self._previous[number] = signal.signal(number, self._on_signal)
            # None stands for a handler that was set from C, which Python cannot put back.
            self._changes.callback(signal.signal, number, signal.SIG_DFL if previous is None else previous)

    def after_step(self, context: HookContext) -> None:
        """Ask to save and exit if a signal or a notice has come, or the time is up."""
        self._look(context, is_step=True)

    def after_epoch(self, context: HookContext) -> None:
        """Do the same as after a step."""
        self._look(context, is_step=False)

    def after_run(self, context: HookContext) -> None:
        """Heed a signal or a notice that came after the last step. The time no longer counts."""
        self._heed_warnings(context)

        def look_once_more() -> None:
            if self._pace is not None and self._grace is not None:
                self._pace.note_save(context)
                self._grace.check()
            self._signalled_at_the_end = context.on_any_rank(self._warning() is not None)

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

    def _watch_the_clock(self, context: HookContext) -> None:
        """The leader does it for all: its steps take in the wait for the slowest, and one rank's request is enough."""
        if not context.is_leader:
            return
        pace = Pace()
        if grace := self.grace_seconds or (self.notices and CLOUDS[self.notices].grace_seconds):
            self._pace, self._grace = pace, Grace(grace, pace)
        if self.slurm_margin_seconds is not None and (job := slurm_job()) is not None:
            self._pace, self._time_limit = pace, TimeLimit(job, self.slurm_margin_seconds, pace)
            self._changes.callback(self._time_limit.close)

    def _watch_notices(self, context: HookContext) -> None:
        if self.notices is not None and _speaks_for_host(context):
            self._notices = Notices(CLOUDS[self.notices](*host_and_port(self.notices_address)))
            self._changes.callback(self._notices.close)

    def _log_arrivals(self, context: HookContext) -> None:
        untold = set[int](self.signals)
        where = f" on rank {context.rank}" if context.world_size > 1 else ""

        def tell(number: int) -> None:
            if number in untold:
                untold.remove(number)
                log.warning(
                    "Got %s%s at step %d. The run saves and stops at the next end of a step or an epoch.",
                    *(signal.Signals(number).name, where, context.step),
                )

        self._arrivals = Arrivals(tell)
        self._changes.callback(self._arrivals.close)

    def _forget_watchers(self) -> None:
        self._arrivals = self._notices = self._pace = self._grace = self._time_limit = None

    def _look(self, context: HookContext, *, is_step: bool) -> None:
        if self._warning() is not None:
            self._heed_warnings(context)
            return
        if self._pace is not None:
            self._pace.note(context, is_step=is_step)
        if self._grace is not None:
            self._grace.ask_for_a_measure(context)
            self._grace.check()
        if (limit := self._limit_reached()) and context.progress.epoch != context.total_epochs:
            context.request_stop(limit, exit_code=self.exit_code)

    def _heed_warnings(self, context: HookContext) -> None:
        if (warning := self._warning()) is not None:
            context.request_stop(warning, exit_code=self.exit_code)

    def _warning(self) -> str | None:
        """The first signal, or else the cloud's notice."""
        if self._received:
            # Copied in one step: another signal may add to it at any time.
            first, *_ = self._received
            return signal.Signals(first).name
        return None if self._notices is None else self._notices.reason

    def _limit_reached(self) -> str | None:
        if self._time_limit is not None and self._time_limit.seconds_to_spare() <= 0:
            return REASON
        return "the deadline" if self._deadline is not None and time.monotonic() >= self._deadline else None

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if os.getpid() != self._process:
            self._pass_on(number, frame)
            return
        if self._arrivals is not None:
            self._arrivals.add(number)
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


def _speaks_for_host(context: HookContext) -> bool:
    """One rank is enough, and Azure allows a machine five requests a second. In doubt, this one asks."""
    local_rank = os.environ.get("LOCAL_RANK")
    if local_rank is None and os.environ.get("SLURM_NTASKS") == str(context.world_size):
        local_rank = os.environ.get("SLURM_LOCALID")
    return context.is_leader or local_rank in (None, "", "0")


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
