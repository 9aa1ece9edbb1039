"""What a run tells the supervisor, through a file that an environment variable names.

Every rank that can see the file appends a line when its state changes, and touches the file as it makes progress.
The ranks agree on saves and stops, so any one of them speaks for all, wherever the leader and the run folder are.
"""

from __future__ import annotations

import contextlib
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

VARIABLE = "TRAINHOOKS_LAUNCH"

# A run that has saved and exits is "stopped" if it chose to, and "evicted" if its machine or its time is being taken.
Ending = Literal["finished", "stopped", "evicted", "failed", "superseded"]


@dataclass(frozen=True)
class Report:
    """The state of one ``Run`` in one process. ``resumed`` and ``saved`` are a step and an epoch, or empty.

    ``process`` is as ``processes.identity`` gives it, and ``signals`` are those on which the run saves and stops.
    """

    run: str
    pid: int
    process: str
    signals: list[int]
    resumed: list[int]
    saved: list[int]
    is_open: bool = True
    dumps_stacks: bool = False
    ending: Ending | None = None
    cause: str | None = None


def path_for(folder: str, attempt: int) -> Path:
    """A file for each attempt, so that no straggler on another host is taken for the next."""
    return Path(folder, f"{attempt}.jsonl")


def supervisor() -> str | None:
    """A name for this process's supervisor, if it has one. It is the same on every host, and at every restart."""
    return Path(os.environ.get(VARIABLE, "")).parent.name or None


def is_restart() -> bool:
    return supervisor() is not None and Path(os.environ[VARIABLE]).stem != "0"


def send(path: str, report: Report) -> None:
    """Raises ``FileNotFoundError`` on a host that does not have the file."""
    descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
    try:
        # The line break in front ends whatever a full disk has cut short.
        os.write(descriptor, f"\n{json.dumps(vars(report))}\n".encode())
    finally:
        os.close(descriptor)


class Inbox:
    def __init__(self, path: Path) -> None:
        self._path, self._read = path, 0
        path.touch(0o600)
        self._stamp = path.stat().st_mtime_ns

    def collect(self) -> tuple[bool, list[Report]]:
        """Whether there has been a sign of life since the last call, and the new reports."""
        try:
            with self._path.open("rb") as file:
                stamp = os.fstat(file.fileno()).st_mtime_ns
                file.seek(self._read)
                lines = file.read().split(b"\n")[:-1]
        except OSError:
            # Somebody has cleared the temporary folder. The job finds the new file under the same name.
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(0o700)
            with contextlib.suppress(OSError):
                self._path.touch(0o600, exist_ok=False)
                self._read = 0
            return False, []
        self._read += sum(len(line) + 1 for line in lines)
        is_alive, self._stamp = stamp != self._stamp, stamp
        reports = []
        for line in filter(None, lines):
            with contextlib.suppress(ValueError, TypeError):
                reports.append(Report(**json.loads(line)))
        return is_alive, reports
