"""Write a file at the disk's speed: full blocks bypass the page cache, several at a time."""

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

# Direct I/O takes whole pages, from a page's start in memory to a page's start in the file.
PAGE = 4096
_BLOCK = 4 << 20
_LARGE = 256 << 10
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


class DirectWriter:
    """Gathers bytes into aligned blocks for a few writer threads. Call ``finish`` on success, ``stop`` always."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._block = _new_block()
        self._filled = 0
        # The caller's memory that stands in for parts of the block, by where each begins.
        self._lent: dict[int, memoryview] = {}
        self._has_borrowed = False
        self._offset = 0
        self._direct = False
        self._full: queue.SimpleQueue[tuple[mmap.mmap, list[memoryview], int] | None] = queue.SimpleQueue()
        self._free: queue.SimpleQueue[mmap.mmap] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._error: BaseException | None = None

    def write(self, data: memoryview, /) -> None:
        while data:
            count = min(len(data), _BLOCK - self._filled)
            self._put(self._filled, data[:count])
            self._advance(count)
            data = data[count:]

    def borrow(self, data: memoryview, /) -> None:
        """As ``write``, with no copy of aligned pages. They must stay as they are until ``give_back`` has returned."""
        if len(data) >= _LARGE and not (data.readonly or self._filled % PAGE or _address(data) % PAGE):
            self._has_borrowed = True
            while count := min(len(data) - len(data) % PAGE, _BLOCK - self._filled):
                self._lent[self._filled] = data[:count]
                self._advance(count)
                data = data[count:]
        self.write(data)

    def give_back(self) -> None:
        while self._lent:
            self._put(*self._lent.popitem())
        if self._has_borrowed:
            self._has_borrowed = False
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
        self._write_at([memoryview(self._block)[: self._filled]], self._offset)
        _spare.extend([self._block, *(self._free.get() for _ in range(self._free.qsize()))])

    def stop(self) -> None:
        for _ in self._threads:
            self._full.put(None)
        for thread in self._threads:
            thread.join()
        self._threads = []

    def _put(self, start: int, data: memoryview) -> None:
        if len(data) < _LARGE or data.readonly:
            self._block[start : start + len(data)] = data
        else:
            # This lets other threads run meanwhile.
            ctypes.memmove(_address(self._block) + start, _address(data), len(data))

    def _advance(self, count: int) -> None:
        self._filled += count
        if self._filled == _BLOCK:
            self._hand_over()

    def _hand_over(self) -> None:
        if self._error is not None:
            raise self._error
        if not self._offset:
            self._set_direct(True)
            for _ in range(_WRITERS):
                self._free.put(_new_block())
                thread = threading.Thread(target=self._drain, name="trainhooks-disk", daemon=True)
                thread.start()
                self._threads.append(thread)
        own, pieces, end = memoryview(self._block), [], 0
        for start, lent in self._lent.items():
            pieces += [own[end:start], lent]
            end = start + len(lent)
        self._full.put((self._block, [*pieces, own[end:]], self._offset))
        self._offset, self._lent = self._offset + _BLOCK, {}
        self._block, self._filled = self._free.get(), 0

    def _drain(self) -> None:
        while (job := self._full.get()) is not None:
            block, pieces, offset = job
            try:
                if self._error is None:
                    self._write_at(pieces, offset)
            except BaseException as error:
                self._error = error
            self._free.put(block)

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
