"""Compare what an object holds with what was stored. Both sides are in their stored form."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from trainhooks.formats.plain import TAG, KeyPath
from trainhooks.tensors.equality import same_bits
from trainhooks.tensors.identity import is_dense

# Stands for the value of a key that only the other side has.
ABSENT = object()


@dataclass(frozen=True)
class Difference:
    path: KeyPath
    stored: Any
    held: Any
    problem: str

    @property
    def is_cast(self) -> bool:
        """Whether the object has the stored values, as far as its own dtype and layout in memory allow."""
        stored, held = self.stored, self.held
        if not (isinstance(stored, torch.Tensor) and isinstance(held, torch.Tensor)):
            return False
        return stored.is_complex() == held.is_complex() and same_bits(stored.to(held.dtype), held)


def differences(stored: Any, held: Any, path: KeyPath) -> Iterator[Difference]:
    if stored is held:
        return
    if isinstance(stored, torch.Tensor) and isinstance(held, torch.Tensor):
        problem = _between_tensors(stored, held)
    elif isinstance(stored, dict) and isinstance(held, dict) and _kind(stored) == _kind(held):
        for key in {**stored, **held}:
            yield from differences(stored.get(key, ABSENT), held.get(key, ABSENT), (*path, key))
        return
    elif stored is ABSENT or held is ABSENT:
        problem = "is gone" if held is ABSENT else "was not stored"
    elif _kind(stored) != _kind(held):
        problem = f"is {_kind(held)}, and was {_kind(stored)}"
    elif type(stored) in (list, tuple):
        if len(stored) == len(held):
            for index, (one, other) in enumerate(zip(stored, held, strict=True)):
                yield from differences(one, other, (*path, index))
            return
        problem = f"has {len(held)} items, and had {len(stored)}"
    else:
        is_same = stored == held or (stored != stored and held != held)
        problem = None if is_same else f"is {held!r:.40}, and was {stored!r:.40}"
    if problem is not None:
        yield Difference(path, stored, held, problem)


def _kind(value: Any) -> str:
    if not isinstance(value, dict):
        return "None" if value is None else f"of type {type(value).__name__}"
    return value["name"] if value.get(TAG) == "live" else f"of type {value.get('class', value.get(TAG, 'dict'))}"


def _between_tensors(stored: torch.Tensor, held: torch.Tensor) -> str | None:
    if stored.shape != held.shape:
        return f"has shape {tuple(held.shape)}, and had {tuple(stored.shape)}"
    if stored.dtype != held.dtype:
        return f"is {held.dtype}, and was {stored.dtype}"
    if not same_bits(stored, held):
        return "has other values"
    if is_dense(stored) and is_dense(held) and _dimension_order(stored) != _dimension_order(held):
        return "has another layout in memory"
    return None


def _dimension_order(tensor: torch.Tensor) -> list[int]:
    if tensor.is_contiguous() or 0 in tensor.stride():
        return []
    wide = [dimension for dimension, size in enumerate(tensor.shape) if size > 1]
    order = sorted(wide, key=lambda dimension: -tensor.stride()[dimension])
    return [] if order == wide else order
