"""Linux's calls on pages of memory and of files, without the GIL. Python's own take no address, or emulate them."""

import ctypes
import functools
import mmap
import sys
from typing import Any

# The last needs Linux 5.14.
HUGE, POPULATE_WRITE = 14, 23


def advise(address: int, size: int, advice: int) -> bool:
    """Whether the system has taken the advice, for all the pages that this range touches."""
    before = address % mmap.PAGESIZE
    start, length = ctypes.c_void_p(address - before), ctypes.c_size_t(size + before)
    return sys.platform == "linux" and not _libc().madvise(start, length, advice)


def reserve(descriptor: int, start: int, size: int) -> bool:
    """Whether the file has been given this room. Where a mount lacks the call, ``posix_fallocate`` would write."""
    # musl has only the second name.
    call = getattr(_libc(), "fallocate64", None) or getattr(_libc(), "fallocate", None)
    return call is not None and not call(descriptor, 0, ctypes.c_int64(start), ctypes.c_int64(size))


@functools.cache
def _libc() -> Any:
    return ctypes.CDLL(None)
