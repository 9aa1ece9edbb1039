"""Copy a large tensor into new memory quickly."""

import ctypes
import mmap

import torch

from trainhooks.tensors.identity import is_dense
from trainhooks.tensors.subclasses import is_wrapper, map_inner

_HUGE_PAGE = 2 << 20


def quick_clone(tensor: torch.Tensor) -> torch.Tensor:
    """``tensor.clone()``, on huge pages where Linux has them: filling new memory is mostly page faults."""
    if is_wrapper(tensor):
        return map_inner(tensor, quick_clone)
    if not (is_dense(tensor) and tensor.is_cpu and tensor.nbytes >= _HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE")):
        return tensor.clone()
    copy = torch.empty_like(tensor)
    start = copy.data_ptr() - copy.data_ptr() % mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(copy.nbytes), mmap.MADV_HUGEPAGE)
    return copy.copy_(tensor)
