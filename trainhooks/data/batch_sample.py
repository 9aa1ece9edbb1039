"""A small sample of a batch's content, by which a batch that is loaded again can be recognised."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch
import xxhash

from trainhooks.data import pipeline

_ELEMENTS = 1024
_ITEMS = 32
_LEAVES = 256
_DEPTH = 6
# Older versions of torch cannot index the wider unsigned types.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def take(batch: object) -> list[Any]:
    """Copy the sample. It stays on its device, so taking it does not wait for a GPU."""
    sample: list[Any] = []
    _collect(batch, sample, _DEPTH)
    return sample


def digest(sample: list[Any]) -> str | None:
    """Return a name for the sample that is the same in every process, or None if nothing in the batch could be read."""
    hashed = xxhash.xxh3_64()
    for leaf in sample:
        if isinstance(leaf, torch.Tensor):
            hashed.update(leaf.cpu().view(torch.uint8).numpy().tobytes())
        else:
            hashed.update(leaf.tobytes() if isinstance(leaf, np.ndarray) else repr(leaf).encode())
    return hashed.hexdigest() if sample else None


def spread(array: Any) -> Any:
    """Return a flat copy of some elements from all over a tensor or a NumPy array."""
    is_tensor = isinstance(array, torch.Tensor)
    # An odd stride does not keep to one column where the sizes are powers of two.
    stride = ((array.numel() if is_tensor else array.size) // _ELEMENTS) | 1
    if not is_tensor:
        return array.flat[::stride]
    if array.is_contiguous():
        return array.detach().view(-1)[::stride].clone(memory_format=torch.contiguous_format)
    # Not reshape, which would copy every element.
    indices = np.unravel_index(np.arange(0, array.numel(), stride), tuple(array.shape))
    signed = array.detach().view(_SIGNED[array.dtype]) if array.dtype in _SIGNED else array.detach()
    picked = signed[tuple(map(torch.from_numpy, map(np.ascontiguousarray, indices)))]
    return picked.view(array.dtype) if array.dtype in _SIGNED else picked


def is_dense(value: object) -> bool:
    """Tell whether this is a tensor or an array whose elements are plain bytes."""
    if type(value) is np.ndarray:
        return value.dtype.kind not in "OVT"
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not (value.is_nested or value.is_quantized or value.is_meta)
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def _collect(value: Any, sample: list[Any], depth: int) -> None:
    if len(sample) >= _LEAVES or not depth:
        return
    if is_dense(value):
        plain = value.as_subclass(torch.Tensor) if isinstance(value, torch.Tensor) else value
        sample.append(spread(plain))
    elif isinstance(value, str | bytes):
        sample.append(value[:_ELEMENTS])
    elif isinstance(value, int | float | np.number):
        sample.append(value)
    elif isinstance(value, list | tuple):
        for item in value[:: len(value) // _ITEMS + 1]:
            _collect(item, sample, depth - 1)
    elif isinstance(value, Mapping):
        for item in islice(value.values(), _ITEMS):
            _collect(item, sample, depth - 1)
    else:
        # Of an unknown object only arrays count: a size or a mode is the same in every batch, and would prove nothing.
        for item in islice(pipeline.attributes(value).values(), _ITEMS):
            if is_dense(item) or isinstance(item, Mapping | list):
                _collect(item, sample, depth - 1)
