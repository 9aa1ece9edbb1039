"""Start a command, signal it in a way that its launchers survive, and leave none of its processes behind."""

from __future__ import annotations

import contextlib
import ctypes
import os
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import psutil

from trainhooks.errors import UsageError

POLL_SECONDS = 0.1

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
# An orphan gets at least this long: srun leaves one behind that tells SLURM of the step's end.
_ORPHAN_SECONDS = 2.0
# A process that waits for a dead disk or a stuck GPU outlives even SIGKILL.
_UNKILLABLE_SECONDS = 60.0


def identity(pid: int) -> str | None:
    """Tells a live process from one on another host, and from a later one with the same number."""
    try:
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
    except (OSError, ValueError):
        return None
    started = int(fields[18])
    return None if state == b"Z" else f"{socket.gethostname()} {started}"


def send_signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


class Family:
    """A command and all that it starts. Its orphans become our children, even those in sessions of their own."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        prctl = ctypes.CDLL(None).prctl
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
        # A shell that has replaced itself with us leaves us its background jobs, such as the tee of its output.
        self._strangers = set(psutil.Process().children(recursive=True))
        try:
            # In a session of its own, the command gets a Ctrl-C once, from us.
            self._command = subprocess.Popen(
                command,
                env=environment,
                start_new_session=True,
                preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM)),
            )
        except OSError as error:
            raise UsageError(
                f"Cannot start {shlex.quote(command[0])}: {error.strerror}. Give the program and its arguments as "
                "separate words, as in: -- python train.py"
            ) from None

    def status(self) -> int | None:
        """The command's exit status as a shell gives it, or None while it runs. Ended orphans are reaped."""
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid == self._command.pid and self._command.returncode is None:
                    self._command.wait()
                else:
                    os.waitpid(ended.si_pid, 0)
        status = self._command.returncode
        return status if status is None or status >= 0 else 128 - status

    def pass_on(self, number: int) -> None:
        """Signal the command's process group, as a terminal would: a shell does not pass signals on."""
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error, ProcessLookupError):
                if os.getpgid(process.pid) == self._command.pid:
                    # srun forwards the user's signals. On the others it kills its tasks, or only prints their state.
                    is_lost = process.name() == "srun" and number not in (signal.SIGUSR1, signal.SIGUSR2)
                    process.send_signal(signal.SIGUSR1 if is_lost else number)

    def end(self, grace_seconds: float, meanwhile: Callable[[], None]) -> list[int]:
        """End whatever is left, from the top down, so that launchers clean up. Returns those that would not die."""
        began = time.monotonic()
        deadlines: dict[psutil.Process, float] = {}
        while True:
            self.status()
            now, left = time.monotonic(), set(psutil.Process().children()) - self._strangers
            if not left or now > began + grace_seconds + _UNKILLABLE_SECONDS:
                return [process.pid for process in left]
            for process in left:
                with contextlib.suppress(psutil.Error):
                    if process not in deadlines:
                        deadlines[process] = max(began + grace_seconds, now + _ORPHAN_SECONDS)
                        process.terminate()
                        process.resume()
                    elif now > deadlines[process]:
                        process.kill()
            meanwhile()
            time.sleep(POLL_SECONDS)
