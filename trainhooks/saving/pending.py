"""The part of a save's stall that is done beside the next step: copies of some tensors, and hashes of others.

Each reads a lazy copy, so what the job writes meanwhile cannot reach it. Only a write that bypasses torch can. The hash
notices that, and for a copy a probe of the bytes does.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator

import torch

from trainhooks.compat import lazy_copies
from trainhooks.compat.threads import on_one_core
from trainhooks.errors import TrainhooksError
from trainhooks.tensors import copying
from trainhooks.tensors.fingerprints import fingerprint

WORD = 8
_SAMPLED_WORDS = 16


class TouchedError(TrainhooksError):
    """State has changed under a save, which therefore must not be committed."""


class _Task:
    """Reads one tensor as it was when the task was made. ``read`` says whether it found what it should."""

    def __init__(self, live: torch.Tensor, lazy: torch.Tensor, read: Callable[[torch.Tensor], bool]) -> None:
        self._tensors: tuple[torch.Tensor, torch.Tensor] | None = live, lazy
        self._read, self._lock = read, threading.Lock()
        self.is_intact: bool | None = None

    def run(self) -> None:
        """On any thread. It has been done, once, when this returns."""
        with self._lock:
            if self.is_intact is None and self._tensors is not None:
                self.is_intact = self._checked(self._tensors[1])

    def release(self) -> bool:
        """On the training thread. Returns whether the job has meanwhile made torch copy the tensor."""
        with self._lock:
            tensors, self._tensors = self._tensors, None
        return tensors is not None and not lazy_copies.is_marked(tensors[0])

    def _checked(self, lazy: torch.Tensor) -> bool:
        with _beside_training(lazy.device), torch.inference_mode(False), torch.no_grad():
            return self._read(lazy)


class Pending:
    """One save's tasks. They are added on the training thread, before the writer starts."""

    def __init__(self) -> None:
        self._copies: list[_Task] = []
        self._hashes: list[_Task] = []
        # Whether the job asked to write to any of the tensors. That is safe, but takes memory for another copy.
        self.was_in_the_way = False

    def copy_later(self, tensor: torch.Tensor, buffer: torch.Tensor) -> bool:
        """Take on the copy, if that can be done."""
        probe = _probe(tensor, whole=tensor.is_cuda)

        def copy(lazy: torch.Tensor) -> bool:
            copying.copy(buffer, lazy)
            return all(_same(_probe(one, whole=lazy.is_cuda), probe) for one in (buffer, lazy))

        return self._add(self._copies, tensor, copy)

    def check_later(self, tensor: torch.Tensor, expected: str) -> bool:
        """Take on the check that the tensor has this fingerprint, if that can be done."""
        return self._add(self._hashes, tensor, lambda lazy: fingerprint(lazy) == expected)

    def finish(self) -> None:
        """On the writer, before it reads the snapshot."""
        with on_one_core():
            for task in (*self._copies, *self._hashes):
                task.run()
                if not task.is_intact:
                    raise TouchedError("Optimizer state or frozen weights were written to behind torch's back.")

    def make_way(self) -> None:
        """Before an optimizer's step. The training thread works from the far end, until it meets the writer."""
        for task in reversed(self._copies):
            task.run()
            self.was_in_the_way |= task.release()

    def release(self) -> None:
        """On the training thread. If a task is yet to be done, ``finish`` fails."""
        for task in (*self._copies, *self._hashes):
            self.was_in_the_way |= task.release()

    @staticmethod
    def _add(tasks: list[_Task], tensor: torch.Tensor, read: Callable[[torch.Tensor], bool]) -> bool:
        if (lazy := lazy_copies.lazy_copy(tensor)) is not None:
            tasks.append(_Task(tensor, lazy, read))
        return lazy is not None


def _probe(tensor: torch.Tensor, *, whole: bool) -> object:
    """Words from across the tensor, or the sum of them all.

    CUDA's foreach and fused kernels write without asking torch, so there every word counts. A GPU sums them quickly.
    """
    if whole:
        return tensor.as_strided((tensor.numel(),), (1,)).view(torch.int64).sum()
    words = lazy_copies.readable(tensor).cast("Q")
    return words[:: max((len(words) - 1) // _SAMPLED_WORDS, 1)].tobytes()


def _same(first: object, second: object) -> bool:
    if isinstance(first, torch.Tensor) and isinstance(second, torch.Tensor):
        return first.item() == second.item()
    return first == second


@contextlib.contextmanager
def _beside_training(device: torch.device) -> Iterator[None]:
    if device.type != "cuda":
        yield
        return
    # The stall ends with a wait for the device, so this stream has nothing to wait for.
    with torch.cuda.stream(_side_stream(device)):
        yield


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
