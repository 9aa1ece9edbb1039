"""The memory behind a tensor, where torch has no public way to it that serves."""

import ctypes
from collections import OrderedDict
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import torch

# Tells storages apart while they live. `data_ptr()` cannot, because it is 0 for every empty one.
storage_id: Callable[[torch.UntypedStorage], int] = attrgetter("_cdata")
# A DTensor's shard itself. `to_local()` gives a new view, through autograd, at each call.
local_shard: Callable[[Any], torch.Tensor] = attrgetter("_local_tensor")


_WRITABLE = 0x200
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)
# They tell a tensor on the CPU from a sparse, nested, named or negated one. `is_neg()` would give up the GIL.
_dispatch_keys: Callable[[torch.Tensor], Any] = torch._C._dispatch_keys
with torch.inference_mode(False):
    _ORDINARY_KEYS = _dispatch_keys(torch.empty(0, device="cpu")).raw_repr()


class _TypedMemory(NamedTuple):
    """What a ``TypedStorage`` says, without the cost of making one."""

    memory: torch.UntypedStorage
    dtype: torch.dtype
    kind: type


class _NoHooks:
    """Is pickled as a new, empty ``OrderedDict``, which itself would have pickle search its class for slots."""

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, ()


PICKLED_STORAGES = frozenset({torch.storage.TypedStorage, torch.UntypedStorage, _TypedMemory})
_KINDS: dict[torch.dtype, type] = {
    torch.float32: torch.FloatStorage,
    torch.float16: torch.HalfStorage,
    torch.bfloat16: torch.BFloat16Storage,
    torch.int64: torch.LongStorage,
}


def memory_at(address: int, size: int) -> memoryview:
    """A view that keeps nothing alive. ``Tensor.numpy()`` would mark the storage as never to be resized."""
    view: memoryview = _view(address, size, _WRITABLE)
    return view


def copy_each(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """Fill the first of each pair from the second, in one call."""
    if pairs:
        torch._foreach_copy_([buffer for buffer, _ in pairs], [source for _, source in pairs])


def pickled_parts(storage: Any) -> tuple[torch.UntypedStorage, torch.dtype, type]:
    """A storage's memory, its dtype and the class that `torch.save` names. The public calls warn of deprecation."""
    if type(storage) is _TypedMemory:
        return storage
    if type(storage) is torch.UntypedStorage:
        return storage, torch.uint8, torch.UntypedStorage
    return storage._untyped_storage, storage.dtype, getattr(torch, storage._pickle_storage_type())


def quick_reduction(value: Any) -> tuple[Any, ...] | None:
    """What `__reduce_ex__` gives for the most ordinary tensors, without its many checks. None for any other value."""
    if type(value) is not torch.Tensor or value.dtype not in _KINDS or value.requires_grad or vars(value):
        return None
    if _dispatch_keys(value).raw_repr() != _ORDINARY_KEYS:
        return None
    memory = _TypedMemory(value.untyped_storage(), value.dtype, _KINDS[value.dtype])
    form = value.storage_offset(), tuple(value.shape), value.stride()
    return torch._utils._rebuild_tensor_v2, (memory, *form, False, _NoHooks())
