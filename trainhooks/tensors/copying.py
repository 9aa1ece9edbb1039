"""Copy tensors in host memory, on threads of our own.

Unlike torch's, these leave the caller free meanwhile, and do not spin once they are done.
"""

from __future__ import annotations

import contextlib
import queue
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from functools import partial

import numpy as np
import torch

from trainhooks.compat.lazy_copies import memory_at, readable
from trainhooks.tensors.identity import is_dense
from trainhooks.threads import in_thread

# glibc gives a range of this size to the processor's own copy, which does not read the lines that it overwrites.
_ROW = 256 << 10
_PIECE = 16 << 20
# More than these only compete for the memory's bandwidth.
_MAX_THREADS = 16

Submit = Callable[[Callable[[], object]], None]


@contextlib.contextmanager
def on_threads(count: int) -> Iterator[Submit]:
    """Yield a way to hand out work, which is all done when the block is left. The caller is one of ``count``."""
    waiting: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
    helpers: list[Future[None]] = []

    def work() -> None:
        while task := waiting.get():
            task()
        waiting.put(None)

    def submit(task: Callable[[], object]) -> None:
        waiting.put(task)
        if len(helpers) + 1 < min(count, _MAX_THREADS):
            helpers.append(in_thread(work, "copy"))

    try:
        yield submit
        waiting.put(None)
        work()
    finally:
        waiting.put(None)
        wait(helpers)
    for helper in helpers:
        helper.result()


def is_its_bytes(tensor: torch.Tensor) -> bool:
    """Whether this is a large tensor on the CPU, whose memory holds its values in order and nothing else."""
    if not is_dense(tensor) or tensor.nbytes < _ROW:
        return False
    return tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


def copy(buffer: torch.Tensor, source: torch.Tensor, submit: Submit | None = None) -> None:
    """Fill a buffer of the source's form. With ``submit``, a large one or one from a GPU may not be full yet."""
    if not (is_its_bytes(source) and buffer.is_contiguous()):
        buffer.copy_(source, non_blocking=submit is not None and source.is_cuda)
    elif submit is None:
        copy_bytes(buffer, source, 0, source.nbytes)
    else:
        for start in range(0, source.nbytes, _PIECE):
            submit(partial(copy_bytes, buffer, source, start, start + _PIECE))


def copy_bytes(buffer: torch.Tensor, source: torch.Tensor, start: int, end: int) -> None:
    """For two tensors that are their bytes. The GIL is given up for the whole of it, and not for each row."""
    views = memory_at(buffer.data_ptr(), buffer.nbytes), readable(source)
    to, of = (np.frombuffer(view[start:end], np.uint8) for view in views)
    whole = len(of) - len(of) % _ROW
    rows = of[:whole].reshape(-1, _ROW)
    rows.take(np.arange(len(rows)), axis=0, out=to[:whole].reshape(rows.shape), mode="clip")
    to[whole:] = of[whole:]
