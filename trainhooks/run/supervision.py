"""Keep ``trainhooks launch`` informed, on every rank. Without that supervisor, all this does nothing."""

from __future__ import annotations

import contextlib
import faulthandler
import logging
import os
import secrets
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from trainhooks.folder.catalogue import Record
from trainhooks.hooks import clouds, time_limit
from trainhooks.launch import reports
from trainhooks.launch.processes import identity
from trainhooks.launch.reports import Ending, Report
from trainhooks.ranks import Ranks
from trainhooks.run.position import LoopPosition
from trainhooks.state.secrets import without_secrets
from trainhooks.storage.lock import TakenOverError

log = logging.getLogger(__name__)

# In the order in which the supervisor falls back on them.
_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
# Not SIGTERM, which a launcher also sends when a peer has died. If it was a preemption, SLURM says so.
_EVICTIONS = (time_limit.REASON, "SIGUSR1", "SIGUSR2")
_BEAT_SECONDS = 0.5
_MAX_CAUSE = 300


class Supervision:
    """Make it before the hooks begin, and open it after: the signals whose handlers have changed stop the run."""

    def __init__(self) -> None:
        self._path = os.environ.get(reports.VARIABLE, "")
        self._handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        self._report: Report | None = None
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._work = self._waits = 0
        self._has_warned = False

    def open(
        self,
        stack: contextlib.ExitStack,
        position: LoopPosition,
        groups: Sequence[Ranks],
        stopped_by: Callable[[], str | None],
    ) -> None:
        if not os.path.exists(self._path):
            return
        heeded = [int(number) for number, before in self._handlers.items() if signal.getsignal(number) is not before]
        if dumps_stacks := signal.getsignal(signal.SIGQUIT) == signal.SIG_DFL:
            faulthandler.register(signal.SIGQUIT, 2)
            stack.callback(faulthandler.unregister, signal.SIGQUIT)
        self._report = Report(secrets.token_hex(8), os.getpid(), str(identity(os.getpid())), heeded, [], [])
        self._tell(dumps_stacks=dumps_stacks)
        stack.push(lambda kind, error, trace: self.note_ending(error, stopped_by(), is_open=False))
        heart = threading.Thread(
            target=self._keep_beating, args=(position, groups), name="trainhooks-launch", daemon=True
        )
        heart.start()
        stack.callback(heart.join)
        stack.callback(self._closed.set)

    def note_work(self) -> None:
        """For progress that the counters of steps and batches do not show."""
        self._work += 1

    @contextlib.contextmanager
    def awaiting_files(self) -> Iterator[None]:
        """Only here is a file that moves progress: a mirror may go on copying and retrying behind a step that hangs."""
        self._waits += 1
        try:
            yield
        finally:
            self._waits -= 1

    def note_resumed(self, step: int, epoch: int) -> None:
        self._tell(resumed=[step, epoch])

    def note_saved(self, record: Record) -> None:
        # A job that saves only to raise an error would otherwise be restarted for every step that it has left.
        if "error" not in record.manifest.reasons:
            self._tell(saved=[record.manifest.progress.step, record.manifest.progress.epoch])

    def note_ending(self, error: BaseException | None, stopped_by: str | None, *, is_open: bool) -> None:
        if self._report is not None:
            ending, cause = _ending(error, stopped_by)
            self._tell(ending=ending, cause=cause, is_open=is_open)

    def _tell(self, **changes: Any) -> None:
        # A forked child that leaves the block has no say.
        if self._report is None or self._report.pid != os.getpid():
            return
        with self._lock:
            self._report = replace(self._report, **changes)
            try:
                reports.send(self._path, self._report)
            except OSError as error:
                if not self._has_warned:
                    log.warning("trainhooks launch cannot be told how the run is doing: %s", error)
                self._has_warned = True

    def _keep_beating(self, position: LoopPosition, groups: Sequence[Ranks]) -> None:
        """This thread outlives a step or a collective that hangs, so it beats only when training has moved."""
        before, looked = None, time.monotonic()
        while not self._closed.wait(_BEAT_SECONDS):
            since, looked = looked, time.monotonic()
            files_moved = self._waits and any(ranks.idle_seconds < looked - since for ranks in groups)
            if (now := (position.progress, self._work)) != before or files_moved:
                before = now
                with contextlib.suppress(OSError):
                    os.utime(self._path)


def _ending(error: BaseException | None, stopped_by: str | None) -> tuple[Ending, str | None]:
    if isinstance(error, SystemExit) and stopped_by is not None:
        is_forced = stopped_by in _EVICTIONS or stopped_by.endswith(clouds.REASON)
        return "evicted" if is_forced else "stopped", stopped_by
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "finished", None
    cause = without_secrets(f"{type(error).__name__}: {error}".removesuffix(": "))[:_MAX_CAUSE]
    return "superseded" if isinstance(error, TakenOverError) else "failed", cause
