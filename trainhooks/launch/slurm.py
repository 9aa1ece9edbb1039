"""Ask SLURM about the job that we run in, and put it back in the queue."""

from __future__ import annotations

import os
import re
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass

# The reason goes last, since it may have spaces.
_FIELDS = "State:30,BatchFlag:30,PreemptTime:30,TimeUsed:30,TimeLeft:30,Reason:30"
_DURATION = re.compile(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)")
# squeue shows these passing conditions in place of RUNNING.
_RUNNING = ("RUNNING", "SIGNALING", "RESIZING", "CONFIGURING", "SUSPENDED", "STOPPED")
_NEAR_THE_END = 600
# A busy or restarting controller, or a signal to the whole job that has hit our command too.
_PAUSES = (0.2, 1, 2, 4, 8, 15, 30, 60)
_PASSING = ("timed out", "Unable to contact", "Zero Bytes", "temporarily", "Connection")
_ANSWER_SECONDS = 120


class SlurmError(Exception):
    pass


@dataclass(frozen=True)
class Standing:
    """A job that is being ended is COMPLETING whatever the cause, and only the reason tells a timeout from scancel."""

    state: str
    is_batch: bool
    is_preempted: bool
    seconds_used: float
    seconds_left: float
    reason: str

    @property
    def is_running(self) -> bool:
        return self.state in _RUNNING

    @property
    def has_timed_out(self) -> bool:
        return self.state in ("COMPLETING", "TIMEOUT") and self.reason == "TimeLimit"

    @property
    def is_near_its_end(self) -> bool:
        return self.seconds_left < min(self.seconds_used, _NEAR_THE_END)


class Allocation:
    """The batch job or array task that we run in. Anywhere else, as under ``salloc``, there is nothing to requeue."""

    def __init__(self, say: Callable[[str], None]) -> None:
        array, task = os.environ.get("SLURM_ARRAY_JOB_ID"), os.environ.get("SLURM_ARRAY_TASK_ID")
        # One task has the id of the whole array as its own, and that would requeue them all.
        self._job = f"{array}_{task}" if array and task else os.environ.get("SLURM_JOB_ID")
        self._say = say
        self._is_requeued = False

    def standing(self) -> Standing | None:
        """None outside a batch job. Where SLURM does not say, it counts as running: its requeue is safe anyway."""
        if not self._job:
            return None
        try:
            answer = _run("squeue", "--noheader", "--states=all", f"--jobs={self._job}", f"--Format={_FIELDS}")
            state, batch, preempted, used, left, reason = answer.strip().split(maxsplit=5)
        except (SlurmError, ValueError) as error:
            self._say(f"SLURM does not say how job {self._job} stands: {error}")
            return Standing("RUNNING", True, False, 0, float("inf"), "")
        found = Standing(state, batch != "0", preempted[0].isdigit(), _seconds(used), _seconds(left), reason)
        return found if found.is_batch else None

    def requeue_if_timed_out(self) -> None:
        """For a job that still runs: SIGKILL follows the time limit's SIGTERM, whether or not the step has ended."""
        if not self._is_requeued and (standing := self.standing()) is not None and standing.has_timed_out:
            self._requeue()

    def requeue(self) -> None:
        if self._is_requeued or (standing := self.standing()) is None:
            return
        if standing.has_timed_out:
            self._requeue()
        elif standing.is_running:
            # With this word the controller itself passes over a job that has been cancelled since we asked.
            self._requeue("Incomplete")
        elif standing.is_preempted:
            self._say(f"Job {self._job} is preempted, and the cluster's PreemptMode says whether it runs again.")
        else:
            self._say(f"Job {self._job} is cancelled, or SLURM has requeued it already. It is left as it is.")

    def _requeue(self, *options: str) -> None:
        self._is_requeued = True
        self._say(f"Requeueing job {self._job}.")
        try:
            _run("scontrol", "requeue", *options, str(self._job))
        except SlurmError as error:
            self._say(f"Job {self._job} was not requeued. Was it submitted with --requeue? {error}")


def _run(*command: str) -> str:
    # The user's defaults could hide the job, or change how times are written.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    environment["SLURM_TIME_FORMAT"] = "standard"
    pauses = list(_PAUSES)
    while True:
        try:
            done = subprocess.run(
                command, env=environment, capture_output=True, text=True, errors="replace", timeout=_ANSWER_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise SlurmError(str(error)) from None
        if done.returncode == 0:
            return done.stdout
        if not pauses or not (done.returncode < 0 or any(words in done.stderr for words in _PASSING)):
            raise SlurmError(done.stderr.strip() or f"{command[0]} exited with {done.returncode}.")
        time.sleep(pauses.pop(0))


def _seconds(text: str) -> float:
    """SLURM writes INVALID for the time left of a job that is past its limit, and UNLIMITED where it has none."""
    if (match := _DURATION.fullmatch(text)) is None:
        return 0 if text == "INVALID" else float("inf")
    return sum(int(part or 0) * unit for part, unit in zip(match.groups(), (86400, 3600, 60, 1), strict=True))
