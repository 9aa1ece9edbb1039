"""Copy large tensors into new memory quickly. Filling new memory is mostly page faults."""

import contextlib
import ctypes
import os
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import torch

from trainhooks.storage.pages import HUGE, POPULATE_WRITE, advise
from trainhooks.tensors.copying import is_large_block
from trainhooks.tensors.identity import is_dense
from trainhooks.tensors.subclasses import is_wrapper, map_inner
from trainhooks.threads import Crew

_LARGE = 256 << 10
_HUGE_PAGE = 2 << 20
_PIECE = 8 * _HUGE_PAGE
# More than these only compete for the memory's bandwidth.
_MAX_THREADS = 8


def quick_clone(tensor: torch.Tensor) -> torch.Tensor:
    """``tensor.clone()``, on huge pages where Linux has them."""
    if not is_dense(tensor):
        return map_inner(tensor, quick_clone) if is_wrapper(tensor) else tensor.clone()
    if tensor.nbytes < _LARGE or not tensor.is_cpu:
        return tensor.clone()
    copy = torch.empty_like(tensor)
    advise(copy.data_ptr(), copy.nbytes, HUGE)
    return copy.copy_(tensor)


@contextlib.contextmanager
def cloning_on_every_core() -> Iterator[Callable[[torch.Tensor], torch.Tensor]]:
    """Yield a ``quick_clone`` whose results have their values only once the block is left."""
    filler = _Filler()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    pairs: list[tuple[torch.Tensor, torch.Tensor]] = []

    def clone(tensor: torch.Tensor) -> torch.Tensor:
        if not is_large_block(tensor) or tensor.requires_grad:
            return quick_clone(tensor)
        pairs.append((torch.empty_like(tensor), tensor))
        return pairs[-1][0]

    yield clone
    # Only now: an allocation would have to wait for each thread that is bringing in pages.
    crew = Crew(min(cores, _MAX_THREADS))
    try:
        for copy, tensor in pairs:
            for ends in _cut(copy.data_ptr(), 0, copy.nbytes, _PIECE):
                crew.submit(partial(filler.fill, copy, tensor, *ends))
    finally:
        crew.finish()


class _Filler:
    """Uses whichever size of page has been quicker so far.

    Huge pages mostly halve the cost. They double it in a virtual machine that gives its free ones back to the host.
    """

    def __init__(self) -> None:
        # The seconds to bring in a huge page, and as many bytes of small ones.
        self._seconds = {True: 0.0, False: 0.0}

    def fill(self, copy: torch.Tensor, source: torch.Tensor, start: int, end: int) -> None:
        to, of = copy.data_ptr(), source.data_ptr()
        for first, last in _cut(to, start, end, _HUGE_PAGE):
            self._bring_in(to + first, last - first)
            # Not copy_, which would start a team of torch's threads for each of ours.
            ctypes.memmove(to + first, of + first, last - first)

    def _bring_in(self, address: int, size: int) -> None:
        """With one call, in the place of a fault for each page."""
        seconds, began = self._seconds, time.thread_time()
        if is_huge := size == _HUGE_PAGE and seconds[True] <= seconds[False]:
            advise(address, size, HUGE)
        advise(address, size, POPULATE_WRITE)
        if size == _HUGE_PAGE:
            taken = time.thread_time() - began
            seconds[is_huge] = (3 * (seconds[is_huge] or taken) + taken) / 4
            # One slow page must not rule its size out for good.
            seconds[not is_huge] *= 0.99


def _cut(address: int, start: int, end: int, step: int) -> Iterator[tuple[int, int]]:
    """That range of offsets from ``address``, in parts that end where huge pages do."""
    return pairwise([start, *range(start + step - (address + start) % _HUGE_PAGE, end, step), end])
