"""When this process last got anywhere with a file. That tells a slow save from one that is stuck."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

_latest = time.monotonic()
_thread = threading.local()


def note() -> None:
    """An operation has succeeded, or another piece of a file has been read or written."""
    global _latest
    if not getattr(_thread, "is_unnoticed", False):
        _latest = time.monotonic()


def idle_seconds() -> float:
    return time.monotonic() - _latest


@contextlib.contextmanager
def unnoticed() -> Iterator[None]:
    """For a heartbeat, which goes on however stuck the rest is."""
    before, _thread.is_unnoticed = getattr(_thread, "is_unnoticed", False), True
    try:
        yield
    finally:
        _thread.is_unnoticed = before
