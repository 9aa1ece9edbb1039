"""Decide what follows each end of the command: another start, the queue, or our own exit."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from trainhooks.errors import StorageError
from trainhooks.launch.attempt import Attempt, Outcome
from trainhooks.launch.processes import POLL_SECONDS
from trainhooks.launch.reports import path_for
from trainhooks.launch.slurm import Allocation

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)

# These come from a person, who may be at a terminal within a job that is about something else.
_FROM_A_TERMINAL = {signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_LONGEST_PAUSE = 60
_PAUSES_FOR_STORAGE = (0, 1, 60, 300, 900)


class Supervisor:
    """It takes over this process's signals and children. ``hang_minutes`` of 0 lets the job be silent for ever."""

    def __init__(self, command: Sequence[str], max_restarts: int, hang_minutes: float, say: Callable[[str], None]):
        self._command, self._max_restarts, self._hang_seconds = command, max_restarts, hang_minutes * 60
        self._say, self._allocation = say, Allocation(say)
        self._signals: list[int] = []
        self._heeded = 0
        self._furthest: list[int] = []

    def run(self) -> int:
        """Returns the status to exit with."""
        with _catching(self._signals), tempfile.TemporaryDirectory(prefix="trainhooks-launch-") as folder:
            restarts = 0
            for number in itertools.count():
                if self._signals:
                    break
                outcome = self._attempt(path_for(folder, number))
                if outcome.ending == "finished":
                    return 0
                if outcome.ending == "superseded":
                    self._say(f"{outcome.account}, so this one is not started again.")
                    return outcome.status
                if self._signals or self._has_lost_its_place(outcome):
                    return self._leave(outcome)
                restarts = 0 if self._has_advanced(outcome) else restarts
                if restarts >= self._max_restarts:
                    count = f"{restarts} restart{'s' * (restarts != 1)}"
                    self._say(f"{outcome.account}. Giving up after {count} with no new checkpoint.")
                    return outcome.status
                pause = _pause(outcome, restarts)
                restarts += 1
                self._say(
                    f"{outcome.account}. Restart {restarts} of {self._max_restarts}{f' in {pause} s' * bool(pause)}."
                )
                until = time.monotonic() + pause
                while time.monotonic() < until and not self._signals:
                    time.sleep(POLL_SECONDS)
            self._heed_signals()
            return self._leave(None)

    def _attempt(self, inbox: Path) -> Outcome:
        attempt = Attempt(self._command, inbox, self._hang_seconds, self._say)
        try:
            # The job gets a signal before SLURM is asked about it, since SLURM may be slow.
            while not attempt.is_over(signals := self._signals.copy()):
                self._heed_signals(len(signals))
                time.sleep(POLL_SECONDS)
            self._heed_signals()
        finally:
            outcome = attempt.end(self._heed_signals)
        return outcome

    def _heed_signals(self, count: int | None = None) -> None:
        new = self._signals[self._heeded : count]
        if new and not self._heeded:
            self._say(f"Got {signal.Signals(new[0]).name}, which is passed on. The job is not started again here.")
        self._heeded += len(new)
        if signal.SIGTERM in new:
            self._allocation.requeue_if_timed_out()

    def _has_lost_its_place(self, outcome: Outcome) -> bool:
        """SLURM may signal the job's steps and not us, and the job may stop by itself ahead of the time limit."""
        # Off SLURM too: after a cloud's notice, a restart would only load the run and be stopped again.
        if outcome.ending == "evicted":
            return True
        if (standing := self._allocation.standing()) is None:
            return False
        is_out_of_time = outcome.ending == "stopped" and standing.is_near_its_end
        return is_out_of_time or standing.is_preempted or not standing.is_running

    def _has_advanced(self, outcome: Outcome) -> bool:
        """A checkpoint is not new if the job has started afresh, and has only got as far as it did before."""
        furthest = self._furthest
        self._furthest = max([furthest, *(report.saved for report in outcome.told)])
        return any(report.saved > (report.resumed or furthest) for report in outcome.told)

    def _leave(self, outcome: Outcome | None) -> int:
        status = os.EX_TEMPFAIL
        if outcome is not None and outcome.ending == "failed" and outcome.was_training_when_signalled:
            self._say(f"{outcome.account}, and has not saved. It will resume from its last checkpoint.")
            status = outcome.status
        elif outcome is not None:
            self._say(f"{outcome.account}.")
        if _FROM_A_TERMINAL.isdisjoint(self._signals):
            self._allocation.requeue()
        return status


def _pause(outcome: Outcome, restarts: int) -> int:
    """A fault that lasts must not use up the restarts at once. A store that is down is likelier than a bug to mend."""
    if outcome.ending != "failed":
        return 0
    if any(str(report.cause).startswith(f"{StorageError.__name__}:") for report in outcome.told):
        return _PAUSES_FOR_STORAGE[min(restarts, len(_PAUSES_FOR_STORAGE) - 1)]
    return min((1 << restarts) - 1, _LONGEST_PAUSE)


@contextlib.contextmanager
def _catching(received: list[int]) -> Iterator[None]:
    """Afterwards they are ignored: SLURM answers a requeue with SIGTERM, which must not change our status."""
    # nohup is respected.
    caught = [
        number for number in STOP_SIGNALS if (number, signal.getsignal(number)) != (signal.SIGHUP, signal.SIG_IGN)
    ]
    for number in caught:
        signal.signal(number, lambda number, frame: received.append(number))
    # Where this is ignored, the kernel throws the command's status away.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, caught)
    try:
        yield
    finally:
        for number in caught:
            signal.signal(number, signal.SIG_IGN)
