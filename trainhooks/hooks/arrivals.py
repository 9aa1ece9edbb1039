"""Notice a signal as it arrives, even while the main thread is in native code, where Python's handlers must wait.

The interpreter's own C handler writes each signal's number to the wakeup fd, and a thread reads it from there.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable

# No signal has this bit. It marks a number that a Python handler wrote, and by itself it ends the thread.
_OURS = 0x80

_open: list[Arrivals] = []


class Arrivals:
    """Calls ``tell`` with the number of each signal that Python handles, on a thread. Open it on the main thread.

    A process has one wakeup fd. Whoever had it, such as asyncio, still gets every signal, and gets the fd back.
    """

    def __init__(self, tell: Callable[[int], None]) -> None:
        self._tell = tell
        self._read, self._write = os.pipe()
        os.set_blocking(self._write, False)
        self._earlier = signal.set_wakeup_fd(self._write, warn_on_full_buffer=False)
        # Its owner may close it, and its number may then be some file's.
        self._onward: int | None = None
        with contextlib.suppress(OSError):
            self._onward = os.dup(self._earlier)
        _open.append(self)
        self._thread = threading.Thread(target=self._listen, name="trainhooks-signals", daemon=True)
        self._thread.start()

    def add(self, number: int) -> None:
        """For a Python handler, which must not log. It covers the time for which another has taken the wakeup fd."""
        if self in _open:
            with contextlib.suppress(BlockingIOError):
                os.write(self._write, bytes([_OURS | number]))

    def close(self) -> None:
        if self not in _open:
            return
        self._give_back()
        # A child that was forked from C still has the pipe open, so closing our end would not end the thread.
        os.set_blocking(self._write, True)
        os.write(self._write, bytes([_OURS]))
        self._thread.join()
        self._close_files()

    def leave(self) -> None:
        """In a forked child, which has no such thread, and whose signals are not the parent's."""
        self._give_back()
        self._close_files()

    def _give_back(self) -> None:
        _open.remove(self)
        current = signal.set_wakeup_fd(-1)
        with contextlib.suppress(OSError, ValueError):
            if current != self._write:
                signal.set_wakeup_fd(current)
            elif self._onward is not None and os.path.sameopenfile(self._earlier, self._onward):
                signal.set_wakeup_fd(self._earlier)

    def _close_files(self) -> None:
        for descriptor in (self._read, self._write, self._onward):
            if descriptor is not None:
                os.close(descriptor)

    def _listen(self) -> None:
        while (byte := os.read(self._read, 1)) and byte[0] != _OURS:
            if self._onward is not None and not byte[0] & _OURS:
                with contextlib.suppress(OSError):
                    os.write(self._onward, byte)
            self._tell(byte[0] & ~_OURS)


def _leave_all() -> None:
    while _open:
        _open[-1].leave()


os.register_at_fork(after_in_child=_leave_all)
