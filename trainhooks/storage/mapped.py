"""Hash a file where it lies in the page cache, at half the cost of reading it."""

from __future__ import annotations

import ctypes
import mmap
import os
from typing import BinaryIO

import xxhash

from trainhooks.storage import activity
from trainhooks.storage.digest import Digest
from trainhooks.storage.pages import POPULATE_READ, advise

_WINDOW = 16 << 20


def digest_in_place(file: BinaryIO) -> Digest | None:
    """None where the file has to be read: it cannot be mapped, or has an error that only a read can name."""
    checksum = xxhash.xxh3_128()
    try:
        size = os.fstat(descriptor := file.fileno()).st_size
        for start in range(0, size, _WINDOW):
            with mmap.mmap(descriptor, min(_WINDOW, size - start), access=mmap.ACCESS_COPY, offset=start) as window:
                # A bad sector fails this call, where touching its page would end the process with a SIGBUS.
                if not advise(ctypes.addressof(ctypes.c_char.from_buffer(window)), len(window), POPULATE_READ):
                    return None
                checksum.update(window)
            activity.note()
    except (OSError, ValueError):
        return None
    return Digest(size, checksum.hexdigest())
