"""Copy large tensors into new memory quickly. Filling new memory is mostly page faults."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import torch

from trainhooks.storage.pages import HUGE, POPULATE_WRITE, advise
from trainhooks.tensors.identity import is_dense
from trainhooks.tensors.subclasses import is_wrapper, map_inner

_LARGE = 256 << 10
_PIECE = 8 << 20
# More than these only compete for the memory's bandwidth.
_MAX_THREADS = 16


def quick_clone(tensor: torch.Tensor) -> torch.Tensor:
    """``tensor.clone()``, on huge pages where Linux has them."""
    if is_wrapper(tensor):
        return map_inner(tensor, quick_clone)
    return _blank_like(tensor).copy_(tensor) if _is_large(tensor) else tensor.clone()


@contextlib.contextmanager
def cloning_on_every_core() -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Yield a ``quick_clone`` whose results have their values only once the block is left."""
    pieces: list[Future[None]] = []
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with ThreadPoolExecutor(min(cores, _MAX_THREADS), thread_name_prefix="trainhooks-load") as pool:

        def clone(tensor: torch.Tensor) -> torch.Tensor:
            if not (_is_large(tensor) and _is_its_bytes(tensor)):
                return quick_clone(tensor)
            copy = _blank_like(tensor)
            pieces.extend(pool.submit(_fill, copy, tensor, start) for start in range(0, copy.nbytes, _PIECE))
            return copy

        yield clone
    for piece in pieces:
        piece.result()


def _is_large(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.nbytes >= _LARGE and tensor.is_cpu


def _is_its_bytes(tensor: torch.Tensor) -> bool:
    """Whether a copy of its memory is all that ``clone`` would make."""
    return tensor.is_contiguous() and not (tensor.requires_grad or tensor.is_conj() or tensor.is_neg())


def _blank_like(tensor: torch.Tensor) -> torch.Tensor:
    blank = torch.empty_like(tensor)
    advise(blank.data_ptr(), blank.nbytes, HUGE)
    return blank


def _fill(copy: torch.Tensor, source: torch.Tensor, start: int) -> None:
    size = min(_PIECE, copy.nbytes - start)
    # One call in the place of a fault for each page that is not huge.
    advise(copy.data_ptr() + start, size, POPULATE_WRITE)
    # Not copy_, which would start a team of torch's threads for each of ours.
    ctypes.memmove(copy.data_ptr() + start, source.data_ptr() + start, size)
