"""One start of the command: follow its reports, pass signals on, and say how it ended."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from trainhooks.launch import reports
from trainhooks.launch.processes import Family, identity, send_signal
from trainhooks.launch.reports import Ending, Inbox, Report

# Without this, SIGUSR1 and SIGUSR2 kill torchrun. An old one dies of them anyway, and leaves orphans.
_TORCHRUN = {"PET_SIGNALS_TO_HANDLE": "SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1,SIGUSR2"}
_SAVED: tuple[Ending, ...] = ("evicted", "stopped")
# For what the command leaves behind, which may be ranks that can still save; and for a job that hangs.
_LEFTOVER_SECONDS, _HUNG_SECONDS = 30.0, 5.0
# For the launchers to exit by themselves, once the ranks have saved and gone.
_LAUNCHER_SECONDS = 5.0
_DUMP_SECONDS = 0.5


@dataclass(frozen=True)
class Outcome:
    """``status`` is the command's, or 75 where a launcher has hidden that. ``told`` is every report, in order."""

    status: int
    ending: Ending
    account: str
    was_training_when_signalled: bool
    told: Sequence[Report]


class Attempt:
    def __init__(self, command: Sequence[str], inbox: Path, hang_seconds: float, say: Callable[[str], None]) -> None:
        self._inbox, self._hang_seconds, self._say = Inbox(inbox), hang_seconds, say
        self._family = Family(command, {**_TORCHRUN, **os.environ, reports.VARIABLE: str(inbox)})
        self._told: list[Report] = []
        self._latest: dict[str, Report] = {}
        self._silence, self._looked = 0.0, time.monotonic()
        # How many of our signals each run has had, and under None the command.
        self._passed: dict[str | None, int] = {}
        self._was_training: bool | None = None
        self._ranks_seen = 0.0

    def is_over(self, signals: Sequence[int]) -> bool:
        """Look at the job once. ``signals`` are all that the supervisor has had."""
        has_exited = self._family.status() is not None
        self._listen()
        if signals:
            self._pass_on(signals)
        # A launcher that the signal has killed leaves ranks that are still saving.
        return self._is_hung or (has_exited and not (signals and self._open_runs()))

    def end(self, meanwhile: Callable[[], None]) -> Outcome:
        """Leave no process of this attempt, so that the next has the machine and the folder to itself."""
        is_hung = self._is_hung and self._family.status() != 0
        if self._is_hung:
            self._end_hung_ranks()
        if undead := self._family.end(_HUNG_SECONDS if self._is_hung else _LEFTOVER_SECONDS, meanwhile):
            self._say(f"Even SIGKILL has not ended process {', '.join(map(str, undead))}.")
        # Under srun, the ranks are SLURM's children and not ours.
        for run in self._open_runs():
            send_signal(run.pid, signal.SIGKILL)
        self._listen()
        status = self._family.status()
        if status is None or (is_hung and not status):
            status = 128 + signal.SIGKILL
        was_training = bool(self._was_training) and self._last_ending != "finished"
        return Outcome(*self._judge(status, is_hung), was_training, self._told)

    @property
    def _is_hung(self) -> bool:
        return 0 < self._hang_seconds < self._silence

    def _listen(self) -> None:
        is_alive, new = self._inbox.collect()
        self._told += new
        for report in new:
            if report.run not in self._latest and not self._passed:
                # The command has gone on to another run, so the earlier ones no longer say how it ends.
                self._latest = {key: run for key, run in self._latest.items() if run.is_open}
            self._latest[report.run] = report
        # What a script does after its training is not ours to time.
        is_done = self._last_ending == "finished" and not self._open_runs()
        before, self._looked = self._looked, time.monotonic()
        # A long gap means that we were suspended, most likely along with the job.
        self._silence = 0.0 if is_alive or is_done else self._silence + min(self._looked - before, 1.0)

    @property
    def _last_ending(self) -> Ending | None:
        return self._told[-1].ending if self._told else None

    def _live_runs(self) -> list[Report]:
        return [run for run in self._latest.values() if identity(run.pid) == run.process]

    def _open_runs(self) -> list[Report]:
        return [run for run in self._latest.values() if run.is_open and identity(run.pid) == run.process]

    def _pass_on(self, signals: Sequence[int]) -> None:
        """Straight to the ranks where there are any, so that no launcher in between can lose it or lose patience."""
        if self._was_training is None:
            self._was_training = any(run.is_open for run in self._latest.values())
        listening = [run for run in self._open_runs() if run.signals]
        for run in listening:
            if (number := self._next_for(run.run, signals)) is not None:
                send_signal(run.pid, number if number in run.signals else run.signals[0])
        if stopped := [run for run in self._latest.values() if run.ending in _SAVED]:
            # What outlasts them is about to start more work, as torchrun with restarts or a shell's loop is.
            if any(run in stopped for run in self._live_runs()):
                self._ranks_seen = self._looked
            is_due = self._looked - self._ranks_seen > _LAUNCHER_SECONDS
        else:
            is_due = not listening
        if is_due and (number := self._next_for(None, signals)) is not None:
            self._family.pass_on(number)

    def _next_for(self, receiver: str | None, signals: Sequence[int]) -> int | None:
        count = self._passed.get(receiver, 0)
        if count == len(signals):
            return None
        self._passed[receiver] = count + 1
        return signals[count]

    def _end_hung_ranks(self) -> None:
        """They would only note a SIGTERM, and wait for the end of a step that never comes."""
        silence = f"{self._hang_seconds / 60:g} min"
        if self._told:
            self._say(f"The job has made no progress for {silence}, and is ended. See --hang-minutes.")
        else:
            self._say(f"No Run has opened on this host in {silence}, so the job is ended. See --hang-minutes.")
        for run in self._open_runs():
            if run.dumps_stacks:
                send_signal(run.pid, signal.SIGQUIT)
                time.sleep(_DUMP_SECONDS)
        for run in self._live_runs():
            send_signal(run.pid, signal.SIGKILL)

    def _judge(self, status: int, is_hung: bool) -> tuple[int, Ending, str]:
        by_ending = {run.ending: run for run in reversed(self._latest.values())}
        if run := by_ending.get("superseded"):
            return status or 1, "superseded", "Another job has taken over the run's folder"
        # A script's own handler may answer a signal with 0, before it has trained at all.
        is_cut_short = self._was_training is not None and self._last_ending != "finished"
        if status == 0 and self._last_ending not in _SAVED and not is_cut_short:
            if self._told and self._last_ending != "finished":
                self._say("The job exited with 0, but its run did not finish. If a pipe hid a crash, set -o pipefail.")
            return 0, "finished", "The job has finished"
        if is_hung:
            return status, "failed", "The job hung"
        for ending in _SAVED:
            if run := by_ending.get(ending):
                return os.EX_TEMPFAIL, ending, f"The job was stopped by {run.cause}"
        cause = f" ({run.cause})" if (run := by_ending.get("failed")) else _killed_by(status)
        ending = "stopped" if status == os.EX_TEMPFAIL else "failed"
        return status or 1, ending, f"The job exited with {status}{cause}"


def _killed_by(status: int) -> str:
    names = {128 + number: number.name for number in signal.Signals}
    hint = ", as when memory runs out" * (status == 128 + signal.SIGKILL)
    return f" ({names[status]}{hint})" if status in names else ""
