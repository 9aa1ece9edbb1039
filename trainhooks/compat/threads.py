"""Keep torch's operators on one thread from using more. ``torch.set_num_threads`` would reach other threads too."""

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator

import torch


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """A second team of OpenMP threads would spin on the cores that training needs."""
    before = torch.get_num_threads()  # This also has torch set the thread up, which would undo what follows.
    _setter()(1)
    try:
        yield
    finally:
        _setter()(before)


@functools.cache
def _setter() -> Callable[[int], object]:
    # The lookup goes through torch's own libraries, and so finds the OpenMP that they use, if they use one.
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", lambda count: None)
