"""Whether two tensors hold the same bits, at memory speed."""

import ctypes
import functools
from typing import Any

import torch

from trainhooks.tensors.fingerprints import local_fingerprint
from trainhooks.tensors.identity import identity, is_dense, like, local_part


def same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """NaN equals itself, and 0.0 is not -0.0. Of sharded tensors, only this rank's shards are compared."""
    if first.shape != second.shape or first.dtype != second.dtype:
        return False
    if first is second or identity(first) == identity(second) or not first.numel():
        return True
    first, second = local_part(like(first, second)), local_part(like(second, first))
    if first.shape == second.shape and _is_one_block(first) and _is_one_block(second):
        return not _memcmp()(first.data_ptr(), second.data_ptr(), first.nbytes)
    return local_fingerprint(first) == local_fingerprint(second)


def order_in_memory(tensor: torch.Tensor) -> list[int]:
    """The strides of a copy: they keep the order of the dimensions, and have no gaps or overlaps."""
    return list(tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride())


def _is_one_block(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg())


@functools.cache
def _memcmp() -> Any:
    memcmp = ctypes.CDLL(None).memcmp
    memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
    return memcmp
