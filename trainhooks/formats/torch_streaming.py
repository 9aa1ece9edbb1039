"""Write a state dict in `torch.save`'s format from tensors that are made one at a time."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator
from typing import Any, BinaryIO

import torch

from trainhooks.compat.torch_tensors import storage_id
from trainhooks.formats import tensor_bytes, torch_writer
from trainhooks.formats.lazy import with_blanks


def write(
    file: BinaryIO, outline: OrderedDict[str, Any], fetch: Callable[[str], torch.Tensor], fetched: Collection[str]
) -> None:
    """For the keys in `fetched`, `outline` gives only shape, dtype and ties, and `fetch(key)` gives the values."""
    state = with_blanks(outline, fetched)
    keys = {storage_id(state[key].untyped_storage()): key for key in reversed(list(fetched))}

    def content(storage: torch.UntypedStorage) -> Iterator[memoryview] | None:
        return tensor_bytes.pieces(fetch(keys[storage_id(storage)])) if storage_id(storage) in keys else None

    torch_writer.write(file, state, content)
