"""When SLURM will end this job, and whether it is time to stop for that."""

from __future__ import annotations

import logging
import math
import os
import shutil
import subprocess
import tempfile
import threading
import time

from trainhooks.hooks.pace import Pace
from trainhooks.wording import printable

log = logging.getLogger(__name__)

REASON = "SLURM's time limit"

# The controller serves the whole cluster, so it is asked seldom, and more often only as the stop comes near.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 15.0, 600.0
_ANSWER_SECONDS = 30.0
# Until a save has been measured, it is taken to last this share of the time that the launch had, and at most so long.
_GUESSED_SHARE, _LONGEST_GUESS = 0.05, 150.0


def slurm_job() -> str | None:
    """This job's number, unless submitit runs it: that requeues on its own signal, and not on our exit status."""
    job = os.environ.get("SLURM_JOB_ID", "")
    return job if job.isdecimal() and "SUBMITIT_EXECUTOR" not in os.environ else None


class TimeLimit:
    """Follows the job's end time on a thread, since the limit may be changed while the job runs."""

    def __init__(self, job: str, margin: float, pace: Pace) -> None:
        self._job, self._margin, self._pace = job, margin, pace
        self._began = time.time()
        self._end: float | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._follow, name="trainhooks-slurm", daemon=True).start()

    def seconds_to_spare(self) -> float:
        """What would be left after one more step, the save in flight, the last save and the margin."""
        if (end := self._end) is None:
            return math.inf
        if (save := self._pace.save) is None:
            save = min(max(end - self._began, 0.0) * _GUESSED_SHARE, _LONGEST_GUESS)
        return end - time.time() - self._pace.step - 2 * save - self._margin

    def close(self) -> None:
        self._closed.set()

    def _follow(self) -> None:
        has_warned = False
        while True:
            try:
                self._end = _ask_squeue(self._job)
            except (OSError, ValueError, subprocess.SubprocessError) as error:
                if self._end is None:
                    self._end = _from_environment(self._began)
                if self._end is None and not has_warned and not self._closed.is_set():
                    has_warned = True
                    log.warning(
                        "SLURM's end time is not known, so this run stops for it only on a signal: %s. "
                        "PreemptionHook(slurm_margin_seconds=None) turns this off.",
                        printable(error),
                    )
            pause = _LONGEST_PAUSE / 10 if self._end is None else self.seconds_to_spare() / 2
            if self._closed.wait(min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)):
                return


def _from_environment(now: float) -> float | None:
    """SLURM sets it from 23.02 on, and never updates it. If it has passed, it is an earlier launch's or limit's."""
    text = os.environ.get("SLURM_JOB_END_TIME", "")
    return float(text) if text.isdecimal() and float(text) > now else None


def _ask_squeue(job: str) -> float:
    """In seconds since 1970, so that no time zone comes into it."""
    if (program := shutil.which("squeue")) is None:
        raise OSError("squeue is not on the PATH")
    # The user's own defaults could filter this job out.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    # With a file and close_fds=False there is no pipe, which a loader worker forked meanwhile would hold open.
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        subprocess.run(
            [program, "--noheader", f"--jobs={job}", "--format=%A %e"],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env={**environment, "SLURM_TIME_FORMAT": "%s"},
            close_fds=False,
            timeout=_ANSWER_SECONDS,
            check=False,
        )
        output.seek(0)
        answer = output.read()
    # One task of an array has the array's number, and asking for that lists them all.
    for line in answer.splitlines():
        number, _, end = line.strip().partition(" ")
        if number == job and (end.isdecimal() or end == "NONE"):
            return math.inf if end == "NONE" else float(end)
    raise ValueError(f"squeue answered {answer.strip()[:200]!r}")
