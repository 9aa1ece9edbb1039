"""Sizes and checksums of files, taken as they are written or read."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import xxhash

from trainhooks.errors import TrainhooksError
from trainhooks.storage import activity
from trainhooks.storage.backend import Sink
from trainhooks.storage.direct import DirectWriter

# Small enough to stay in the processor's cache between the passes over it.
CHUNK = 2 << 20


@dataclass(frozen=True)
class Digest:
    size: int
    xxh3_128: str


class WriteCancelledError(TrainhooksError):
    """A write was given up because its result is no longer wanted."""


class HashingWriter(io.RawIOBase):
    """A forward-only binary file that hashes what it passes on."""

    def __init__(self, sink: Sink, cancelled: threading.Event | None) -> None:
        self._sink = sink
        self._cancelled = cancelled
        self._hash = xxhash.xxh3_128()
        self._size = 0
        # Serializers such as torch.save replace the error of a failed write with one of their own.
        self.failure: Exception | None = None

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._size

    def write(self, data: Any, /) -> int:
        return self._pass_on(self._sink.write, data)

    @contextlib.contextmanager
    def borrowing(self, expected: int = 0) -> Iterator[Callable[[memoryview], object]]:
        """Gives a ``write`` for memory that stays as it is until the block ends, which a local disk need not copy.

        ``expected`` is about how many bytes will be written within it.
        """
        if not isinstance(sink := self._sink, DirectWriter):
            yield self.write
            return
        sink.expect(expected)
        yield partial(self._pass_on, sink.borrow)
        sink.give_back()

    def _pass_on(self, write: Callable[[memoryview], object], data: Any) -> int:
        view = memoryview(data)
        if not view.nbytes:
            return 0
        view = view.cast("B")
        try:
            for start in range(0, len(view), CHUNK):
                if self._cancelled is not None and self._cancelled.is_set():
                    raise WriteCancelledError("The save was cancelled.")
                chunk = view[start : start + CHUNK]
                self._hash.update(chunk)
                write(chunk)
                activity.note()
        except Exception as error:
            self.failure = self.failure or error
            raise
        self._size += len(view)
        return len(view)

    def digest(self) -> Digest:
        return Digest(self._size, self._hash.hexdigest())


def digest_of(file: BinaryIO) -> Digest:
    """Hash a whole file and rewind it. It is read, not mapped, so that a bad sector is an error and not a SIGBUS."""
    file.seek(0)
    checksum, size, buffer = xxhash.xxh3_128(), 0, memoryview(bytearray(CHUNK))
    while count := file.readinto(buffer):  # type: ignore[attr-defined]
        checksum.update(buffer[:count])
        size += count
        activity.note()
    file.seek(0)
    return Digest(size, checksum.hexdigest())
