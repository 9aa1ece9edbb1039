"""Host memory that holds a copy of the state while it is written, reused from save to save."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import mmap
import operator
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from trainhooks.compat.training import with_local_part
from trainhooks.formats import plain
from trainhooks.saving.memory import available_bytes
from trainhooks.storage.direct import alignment_for, allocate
from trainhooks.tensors import copying
from trainhooks.tensors.identity import identity, is_dense, is_dtensor, local_part, memory_of
from trainhooks.tensors.subclasses import host_copy, is_wrapper, map_inner
from trainhooks.threads import Crew

log = logging.getLogger(__name__)

# The copy may take this share of the memory that is free: the job's own use moves too.
_SHARE_OF_FREE = 0.8
# Room for small state to grow without a new allocation. Pages that are never touched cost nothing.
_SLACK = 4 << 20
# Ahead of need, less is taken: the job's own use may be far from its peak.
_SHARE_AHEAD = 0.4
_TOUCHED_AT_ONCE = 8 << 20
# Fewer bytes are not worth a thread, and more threads only compete for the memory's bandwidth.
_BYTES_PER_THREAD, _MAX_THREADS = 16 << 20, 16
# Of one core's share of the weights. With more, the other cores might have to wait for it.
_BEGUN_AHEAD = 0.75

_Form = tuple[torch.Size, torch.dtype, tuple[int, ...]]
_Layout = list[_Form]


class NoRoomError(Exception):
    """The host, or this job's cgroup, cannot hold the copy."""


class HostBuffers:
    """One block of memory, pinned when it serves a GPU. ``sharers`` processes on this host each need as much."""

    def __init__(self, sharers: int = 1) -> None:
        self._sharers = sharers
        self._memory: mmap.mmap | None = None
        self._pinned_at: int | None = None
        self._layout: _Layout = []
        self._buffers: list[torch.Tensor] = []
        self._toucher: threading.Thread | None = None
        self._needed = threading.Event()
        self._crew = Crew(1)
        # What the first buffers are being filled from, ahead of ``copy``.
        self._begun: list[torch.Tensor] = []

    def prepare(self, tensors: Iterable[torch.Tensor]) -> None:
        """Have a thread bring in the pages for a copy of these: that is most of what a first copy costs."""
        sizes = {identity(item): item.nbytes for item in tensors if is_dense(item) or is_dtensor(item)}
        size = _offsets(sizes.values())[-1]
        if self._memory is not None or size < _TOUCHED_AT_ONCE:
            return
        with contextlib.suppress(NoRoomError):
            self._memory = self._allocate(size + _SLACK, _SHARE_AHEAD)
            self._needed.clear()
            arguments = self._memory, size, self._needed
            self._toucher = threading.Thread(target=_touch, args=arguments, name="trainhooks-pages", daemon=True)
            self._toucher.start()

    def begin(self, weights: Iterable[Any]) -> None:
        """Have another core start on the first weights, if they look as they did at the last copy.

        From now until ``copy`` or ``stop_copying``, nothing may write to them.
        """
        # A GPU may still be writing to the host's memory.
        if self._crew.size == 1 or torch.cuda.is_initialized():
            return
        distinct: dict[int, torch.Tensor] = {}
        for item in weights:
            if is_dense(item) and item.is_cpu and item.numel():
                distinct.setdefault(memory_of(item), item)
        left = _BEGUN_AHEAD * sum(item.nbytes for item in distinct.values()) / self._crew.size
        for source, form in zip(distinct.values(), self._layout, strict=False):
            if (left := left - source.nbytes) < 0 or _form(source) != form:
                break
            self._begun.append(source)
        if self._begun:
            self._crew.submit(partial(copying.copy_beside_python, list(zip(self._buffers, self._begun, strict=False))))

    def copy(
        self, tree: Any, later: Callable[[torch.Tensor, torch.Tensor], bool] = lambda source, buffer: False
    ) -> Any:
        """The tree with its values as of now, good until the next call. Tied tensors stay tied.

        ``later`` may take on the filling of a buffer, and then returns True.
        """
        slots: dict[Hashable, int] = {}
        slot_of: dict[int, int] = {}
        sources: list[torch.Tensor] = []
        layout: _Layout = []

        def enlist(tensor: torch.Tensor) -> torch.Tensor:
            if type(tensor) is not torch.Tensor and is_dtensor(tensor):
                enlist(local_part(tensor))
            elif is_dense(tensor) and tensor.numel():
                form = _form(tensor)
                slot = slot_of[id(tensor)] = slots.setdefault((tensor.data_ptr(), tensor.device, form), len(sources))
                if slot == len(sources):
                    sources.append(tensor)
                    layout.append(form)
            elif is_wrapper(tensor):
                map_inner(tensor, enlist)
            return tensor

        def copied(tensor: torch.Tensor) -> torch.Tensor:
            if (slot := slot_of.get(id(tensor))) is not None:
                return self._buffers[slot]
            if is_dtensor(tensor):
                return with_local_part(tensor, copied(local_part(tensor)))
            return map_inner(tensor, copied) if is_wrapper(tensor) else host_copy(tensor)

        # A snapshot's weights come first, which is where ``begin`` expects them.
        for tensor in plain.all_tensors(tree):
            enlist(tensor)
        gpus = {source.device for source in sources if source.is_cuda}
        if layout != self._layout or not all(map(operator.is_, self._begun, sources)):
            self.stop_copying()
        with torch.inference_mode(False), torch.no_grad():
            self._arrange(sources, layout, gpu=next(iter(gpus), None))
            pairs = list(zip(self._buffers, sources, strict=True))[len(self._begun) :]
            copying.share_out([(buffer, source) for buffer, source in pairs if not later(source, buffer)], self._crew)
            self.stop_copying()
            for device in gpus:
                torch.cuda.synchronize(device)
            # Only now: a wrapper's constructor may read the tensors that it is given.
            return plain.map_tensors(tree, copied)

    def stop_copying(self) -> None:
        """Wait until no thread reads the job's tensors. Call it if ``begin`` or ``copy`` is followed by an error."""
        self._begun = []
        self._crew.finish()

    def release(self) -> None:
        self.stop_copying()
        self._stop_touching()
        if self._pinned_at is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned_at)
        # The block is unmapped when the last tensor that views it is gone.
        self._memory, self._pinned_at, self._layout, self._buffers = None, None, [], []

    def _arrange(self, sources: Sequence[torch.Tensor], layout: _Layout, *, gpu: torch.device | None) -> None:
        if layout == self._layout:
            return
        self._stop_touching()
        *offsets, size = _offsets(source.nbytes for source in sources)
        is_new = not self._layout
        if self._memory is None or len(self._memory) < size:
            self._memory, is_new = self._allocate(size + _SLACK, _SHARE_OF_FREE), True
        if is_new and gpu is not None and self._pinned_at is None:
            self._pin(self._memory, gpu)
        self._layout, self._buffers = layout, []
        self._crew = Crew(min(torch.get_num_threads(), size // _BYTES_PER_THREAD + 1, _MAX_THREADS))
        for source, offset in zip(sources, offsets, strict=True):
            # Each buffer is a storage of its own, so that a file takes only the tensors that it holds.
            flat = torch.frombuffer(self._memory, dtype=source.dtype, count=source.numel(), offset=offset)
            # The same order in memory makes the copy one transfer, with no staging on the device.
            strides = source.stride() if source.is_contiguous() else torch.empty_like(source, device="meta").stride()
            self._buffers.append(flat.as_strided(source.shape, strides))

    def _stop_touching(self) -> None:
        if self._toucher is not None:
            self._needed.set()
            self._toucher.join()
            self._toucher = None

    def _allocate(self, size: int, share: float) -> mmap.mmap:
        self.release()
        free = available_bytes()
        if size * self._sharers > free * share:
            raise NoRoomError(
                f"a copy of the state needs {size * self._sharers >> 20} MiB, and {free >> 20} MiB are free"
            )
        try:
            return allocate(size)
        except OSError as error:
            raise NoRoomError(f"{size >> 20} MiB for a copy of the state were refused ({error.strerror})") from error

    def _pin(self, memory: mmap.mmap, gpu: torch.device) -> None:
        # Not pin_memory(), whose allocator rounds each size up to a power of two.
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        with torch.cuda.device(gpu):
            if int(torch.cuda.cudart().cudaHostRegister(address, len(memory), 0)) == 0:
                self._pinned_at = address
                return
            # CUDA holds the error for the next kernel launch to raise. Let that be ours, and not the model's.
            with contextlib.suppress(RuntimeError):
                torch.ones(1, device=gpu)
        log.warning("Could not pin %d MiB of host memory, so copies from the GPU are slower.", len(memory) >> 20)


def _form(tensor: torch.Tensor) -> _Form:
    return tensor.shape, tensor.dtype, tensor.stride()


def _offsets(sizes: Iterable[int]) -> list[int]:
    """Where each tensor begins, aligned as it will be in its file; and last, where they end."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(end + -end % alignment_for(size))
        end = offsets[-1] + size
    return [*offsets, end]


def _touch(memory: mmap.mmap, size: int, needed: threading.Event) -> None:
    pages = np.frombuffer(memory, np.uint8, size)
    for start in range(0, size, _TOUCHED_AT_ONCE):
        if needed.is_set():
            return
        # NumPy lets other threads run during the page faults.
        pages[start : start + _TOUCHED_AT_ONCE : mmap.PAGESIZE] = 0
