"""Write a file at the disk's speed: batches of whole pages bypass the page cache, several at a time."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import errno
import fcntl
import functools
import mmap
import os
import queue
import threading
import weakref
from dataclasses import dataclass, field

from trainhooks.storage import pages

# Direct I/O takes whole pages, from a page's start in memory to a page's start in the file.
PAGE = 4096
_BLOCK = 4 << 20
_LARGE = 256 << 10
_LENT_AT_ONCE = 16 << 20
_RESERVED_AT_ONCE = 256 << 20
_WRITERS = 3
_blocks: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
# Blocks that writers are done with: new memory costs more than the copy into it. This is enough for two files at once.
_spare: collections.deque[mmap.mmap] = collections.deque(maxlen=2 * (_WRITERS + 1))


def alignment_for(size: int) -> int:
    """Where a tensor of so many bytes starts, in memory and in a file. A large one then goes to disk with no copy."""
    return PAGE if size >= _LARGE else 64


def allocate(size: int) -> mmap.mmap:
    """Page-aligned private memory, on huge pages where the system has them."""
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    # DONTFORK spares these pages the copy-on-write faults that each new loader worker would cause.
    for advice in ("MADV_HUGEPAGE", "MADV_DONTFORK"):
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(getattr(mmap, advice))
    _never_free_in_children()
    _blocks.add(memory)
    return memory


@functools.cache
def _never_free_in_children() -> None:
    # A child inherits these objects without their pages. Freeing one there would unmap whatever has taken its address.
    def leak() -> None:
        for block in _blocks:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(block))
        _spare.clear()

    os.register_at_fork(after_in_child=leak)


def _address(writable: memoryview | mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(writable))


def _new_block() -> mmap.mmap:
    try:
        return _spare.pop()
    except IndexError:
        return allocate(_BLOCK)


@dataclass
class _Batch:
    """Bytes that go to the file in one call: ``pieces``, and then what the block has from ``start`` to ``end``."""

    block: mmap.mmap
    start: int = 0
    end: int = 0
    pieces: list[memoryview] = field(default_factory=list)
    lent_bytes: int = 0

    def put(self, data: memoryview) -> None:
        if len(data) < _LARGE or data.readonly:
            self.block[self.end : self.end + len(data)] = data
        else:
            # This lets other threads run meanwhile.
            ctypes.memmove(_address(self.block) + self.end, _address(data), len(data))
        self.end += len(data)

    def parts(self) -> list[memoryview]:
        return [*self.pieces, memoryview(self.block)[self.start : self.end]]


class DirectWriter:
    """Gathers bytes into aligned batches for a few writer threads. Call ``finish`` on success, ``stop`` always."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._batch = _Batch(_new_block())
        self._has_borrowed = False
        self._offset = self._expected = self._reserved = 0
        self._direct = False
        self._full: queue.SimpleQueue[tuple[_Batch, int] | None] = queue.SimpleQueue()
        self._free: queue.SimpleQueue[mmap.mmap] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._error: BaseException | None = None

    def expect(self, size: int) -> None:
        """So many more bytes are likely to come."""
        self._expected = self._offset + size

    def write(self, data: memoryview, /) -> None:
        while data:
            room = _BLOCK - self._batch.end
            self._batch.put(data[:room])
            data = data[room:]
            if self._batch.end == _BLOCK:
                self._hand_over()

    def borrow(self, data: memoryview, /) -> None:
        """As ``write``, with no copy of aligned pages. They must stay as they are until ``give_back`` has returned."""
        batch = self._batch
        if len(data) >= _LARGE and not (data.readonly or batch.end % PAGE or _address(data) % PAGE):
            self._has_borrowed = True
            whole = len(data) - len(data) % PAGE
            batch.pieces += [memoryview(batch.block)[batch.start : batch.end], data[:whole]]
            batch.start, batch.lent_bytes, data = batch.end, batch.lent_bytes + whole, data[whole:]
            if batch.lent_bytes >= _LENT_AT_ONCE:
                self._hand_over()
        self.write(data)

    def give_back(self) -> None:
        if not self._has_borrowed:
            return
        self._has_borrowed, batch = False, self._batch
        if batch.pieces:
            rest = batch.block[batch.start : batch.end]
            self._write_at(batch.pieces, self._offset)
            self._offset += batch.start + batch.lent_bytes
            self._batch = _Batch(batch.block)
            self.write(memoryview(rest))
        # Once every block is free, no write is under way.
        for block in [self._free.get() for _ in self._threads]:
            self._free.put(block)

    def finish(self) -> None:
        self.give_back()
        self.stop()
        if self._error is not None:
            raise self._error
        if self._direct:
            self._set_direct(False)  # The tail is not a whole number of sectors.
        self._write_at(self._batch.parts(), self._offset)
        if self._reserved > (size := self._offset + self._batch.end):
            self._cut_at(size)
        _spare.extend([self._batch.block, *(self._free.get() for _ in range(self._free.qsize()))])

    def stop(self) -> None:
        for _ in self._threads:
            self._full.put(None)
        for thread in self._threads:
            thread.join()
        self._threads = []

    def _hand_over(self) -> None:
        if self._error is not None:
            raise self._error
        if not self._threads:
            self._set_direct(True)
            for _ in range(_WRITERS):
                self._free.put(_new_block())
                thread = threading.Thread(target=self._drain, name="trainhooks-disk", daemon=True)
                thread.start()
                self._threads.append(thread)
        end = self._offset + self._batch.end + self._batch.lent_bytes
        if self._reserved < min(end, self._expected):
            self._reserve(min(self._offset + _RESERVED_AT_ONCE, self._expected))
        self._full.put((self._batch, self._offset))
        self._offset = end
        self._batch = _Batch(self._free.get())

    def _reserve(self, end: int) -> None:
        """On ext4, writes that lengthen a file have to take turns."""
        self._reserved = end
        if not pages.reserve(self._descriptor, self._offset, end - self._offset):
            # A disk with too little room keeps what it could give, and others need that. The writes will tell.
            self._expected = 0
            self._cut_at(self._offset)

    def _cut_at(self, size: int) -> None:
        if os.fstat(self._descriptor).st_size > size:
            os.ftruncate(self._descriptor, size)

    def _drain(self) -> None:
        while (job := self._full.get()) is not None:
            batch, offset = job
            try:
                if self._error is None:
                    self._write_at(batch.parts(), offset)
            except BaseException as error:
                self._error = error
            self._free.put(batch.block)

    def _write_at(self, pieces: list[memoryview], offset: int) -> None:
        while pieces := [piece for piece in pieces if piece]:
            was_direct = self._direct
            try:
                if len(pieces) == 1:
                    count = os.pwrite(self._descriptor, pieces[0], offset)
                else:
                    count = os.pwritev(self._descriptor, pieces, offset)
            except OSError as error:
                # Some mounts accept the flag and then refuse the write.
                if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP) or not was_direct:
                    raise
                self._set_direct(False)
            else:
                offset += count
                for index, piece in enumerate(pieces):
                    pieces[index], count = piece[count:], max(count - len(piece), 0)

    def _set_direct(self, on: bool) -> None:
        direct = getattr(os, "O_DIRECT", 0)
        flags = fcntl.fcntl(self._descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self._descriptor, fcntl.F_SETFL, flags | direct if on else flags & ~direct)
        except OSError:
            if not on:
                raise
        else:
            self._direct = on
