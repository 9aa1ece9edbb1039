"""Write a state dict in `torch.save`'s format from tensors that are made one at a time."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO

import torch

from trainhooks.compat.torch_tensors import storage_id
from trainhooks.formats import tensor_bytes, torch_writer


def write(
    file: BinaryIO, outline: OrderedDict[str, Any], fetch: Callable[[str], torch.Tensor], fetched: Collection[str]
) -> None:
    """For the keys in `fetched`, `outline` gives only shape, dtype and ties, and `fetch(key)` gives the values."""
    state = copy.copy(outline)
    stand_ins: dict[int, torch.Tensor] = {}
    keys: dict[int, str] = {}
    for key in fetched:
        tensor = outline[key]
        if id(tensor) not in stand_ins:
            # Its pages are never touched, so it takes address space and no memory.
            stand_ins[id(tensor)] = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
            keys[storage_id(stand_ins[id(tensor)].untyped_storage())] = key
        state[key] = stand_ins[id(tensor)]

    def content(storage: torch.UntypedStorage) -> Iterator[memoryview] | None:
        return tensor_bytes.pieces(fetch(keys[storage_id(storage)])) if storage_id(storage) in keys else None

    torch_writer.write(file, state, content)
