"""Host memory that holds a copy of the state while it is written, reused from save to save."""

from __future__ import annotations

import contextlib
import ctypes
import logging
import mmap
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from trainhooks.compat.training import with_local_part
from trainhooks.formats import plain
from trainhooks.saving.memory import available_bytes
from trainhooks.storage.direct import allocate
from trainhooks.tensors.identity import is_dense, is_dtensor, local_part
from trainhooks.tensors.subclasses import host_copy, is_wrapper, map_inner

log = logging.getLogger(__name__)

_ALIGNMENT = 64
# The copy may take this share of the memory that is free: the job's own use moves too.
_SHARE_OF_FREE = 0.8
# Room for small state to grow without a new allocation. Pages that are never touched cost nothing.
_SLACK = 4 << 20

_Layout = list[tuple[torch.Size, torch.dtype, tuple[int, ...]]]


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

    def copy(self, tree: Any) -> Any:
        """The tree with its values as of now, good until the next call. Tied tensors stay tied."""
        slots: dict[Hashable, int] = {}
        slot_of: dict[int, int] = {}
        sources: list[torch.Tensor] = []
        layout: _Layout = []

        def enlist(tensor: torch.Tensor) -> torch.Tensor:
            if type(tensor) is not torch.Tensor and is_dtensor(tensor):
                enlist(local_part(tensor))
            elif is_dense(tensor) and tensor.numel():
                form = tensor.shape, tensor.dtype, tensor.stride()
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

        plain.map_tensors(tree, enlist)
        gpus = {source.device for source in sources if source.is_cuda}
        with torch.inference_mode(False), torch.no_grad():
            self._arrange(sources, layout, gpu=next(iter(gpus), None))
            for buffer, source in zip(self._buffers, sources, strict=True):
                buffer.copy_(source, non_blocking=source.is_cuda)
            for device in gpus:
                torch.cuda.synchronize(device)
            return plain.map_tensors(tree, copied)

    def release(self) -> None:
        if self._pinned_at is not None:
            torch.cuda.cudart().cudaHostUnregister(self._pinned_at)
        # The block is unmapped when the last tensor that views it is gone.
        self._memory, self._pinned_at, self._layout, self._buffers = None, None, [], []

    def _arrange(self, sources: Sequence[torch.Tensor], layout: _Layout, *, gpu: torch.device | None) -> None:
        if layout == self._layout:
            return
        sizes = [-(-source.nbytes // _ALIGNMENT) * _ALIGNMENT for source in sources]
        if self._memory is None or len(self._memory) < sum(sizes):
            self._memory = self._allocate(sum(sizes) + _SLACK)
            if gpu is not None:
                self._pin(self._memory, gpu)
        self._layout, self._buffers, offset = layout, [], 0
        for source, size in zip(sources, sizes, strict=True):
            # Each buffer is a storage of its own, so that a file takes only the tensors that it holds.
            flat = torch.frombuffer(self._memory, dtype=source.dtype, count=source.numel(), offset=offset)
            # The same order in memory makes the copy one transfer, with no staging on the device.
            strides = source.stride() if source.is_contiguous() else torch.empty_like(source, device="meta").stride()
            self._buffers.append(flat.as_strided(source.shape, strides))
            offset += size

    def _allocate(self, size: int) -> mmap.mmap:
        self.release()
        free = available_bytes()
        if size * self._sharers > free * _SHARE_OF_FREE:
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
