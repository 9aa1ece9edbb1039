"""torch's copy-on-write storages, which have no public interface.

A lazy copy shares its memory with the tensor. Whatever then asks torch for a pointer to write through, be it an
operator, ``.data``, ``numpy()`` or ``data_ptr()``, first moves the tensor to memory of its own. If the lazy copy is
gone by then, the tensor stays where it is and only loses its mark.
"""

import functools
from typing import Any

import torch

from trainhooks.compat.torch_tensors import memory_at, storage_id
from trainhooks.errors import UsageError

_private: Any = torch._C
# Not in the CPU build of torch 2.6.
SEES_ALIASES = hasattr(_private, "_storage_Use_Count")


def lazy_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    """None where the memory is not torch's own, such as a mapped file's.

    Let go of it on the thread that may write to the tensor: torch does not guard the one against the other.
    """
    try:
        return torch._lazy_clone(tensor.detach())
    except RuntimeError:
        return None


def is_marked(tensor: torch.Tensor) -> bool:
    """Whether a lazy copy was made of it, and nothing has asked to write to it since."""
    return bool(_private._is_cow_tensor(tensor))


def unmark(tensor: torch.Tensor) -> None:
    # Resizing a marked storage takes the mark, and leaves torch to fail an assertion at any request for its pointer.
    if is_marked(tensor):
        tensor.data_ptr()


def has_no_aliases(tensor: torch.Tensor) -> bool:
    """Whether no view, NumPy array or DLPack capsule shares its memory. Those may hold a pointer already."""
    return SEES_ALIASES and _users(tensor) == _users_of_a_new_tensor()


def readable(tensor: torch.Tensor) -> memoryview:
    """The memory of a CPU tensor that has no gaps, for as long as it lives. This leaves it marked and resizable."""
    start, size = int(tensor.storage_offset()) * tensor.itemsize, tensor.nbytes
    if start + size > tensor.untyped_storage().nbytes():
        raise UsageError(f"A tensor of shape {tuple(tensor.shape)} cannot be read: its memory has been freed.")
    return memory_at(_private._data_address(tensor) + start, size).toreadonly()


def _users(tensor: Any) -> tuple[int, int]:
    storage = tensor.untyped_storage()
    return _private._storage_Use_Count(storage_id(storage)), tensor._use_count()


@functools.cache
def _users_of_a_new_tensor() -> tuple[int, int]:
    return _users(torch.empty(1, device="cpu"))
