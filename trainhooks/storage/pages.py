"""Linux's advice on pages of memory, for any address and without the GIL. ``mmap.madvise`` offers neither."""

import ctypes
import functools
import mmap
import sys
from typing import Any

# The last two need Linux 5.14.
HUGE, POPULATE_READ, POPULATE_WRITE = 14, 22, 23


def advise(address: int, size: int, advice: int) -> bool:
    """Whether the system has taken the advice, for all the pages that this range touches."""
    before = address % mmap.PAGESIZE
    return sys.platform == "linux" and not _madvise()(address - before, size + before, advice)


@functools.cache
def _madvise() -> Any:
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return madvise
