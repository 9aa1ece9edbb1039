"""Find where an object keeps a value that its ``state_dict`` shows, so that the value can be put right there."""

from __future__ import annotations

import contextlib
import types
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainhooks.formats.scope import Scope
from trainhooks.state.wrappers import as_given
from trainhooks.tensors.identity import identity, is_dense, is_dtensor

# An object may hold a whole data set. Its state lies near its top, so the search goes level by level and then stops.
_MAX_VALUES = 200_000
_MAX_DEPTH = 10
_NUMBERS = frozenset({type(None), bool, int, float, str})
_CLOSED = (torch.Tensor, type, types.ModuleType, types.FunctionType, types.MethodType)


@dataclass(frozen=True)
class _Slots:
    """The attributes that an object keeps in slots, as a container."""

    owner: Any

    def items(self) -> list[tuple[str, Any]]:
        kinds = [kind for kind in type(self.owner).__mro__ if "__slots__" in vars(kind)]
        members = [item for kind in kinds for item in vars(kind).values() if type(item) is types.MemberDescriptorType]
        names = [member.__name__ for member in members]
        return [(name, getattr(self.owner, name)) for name in names if hasattr(self.owner, name)]

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self.owner, name, value)


def _entries(value: Any, budget: int) -> Iterator[tuple[Any, list[tuple[Any, Any]]]]:
    attributes = getattr(value, "__dict__", None)
    for container in (value, attributes if isinstance(attributes, dict) else None):
        if isinstance(container, (dict, list, tuple, deque)) and len(container) <= budget:
            yield container, list(container.items() if isinstance(container, dict) else enumerate(container))
    if hasattr(type(value), "__slots__"):
        yield (slots := _Slots(value)), slots.items()


def places(owner: Any, scope: Scope, max_depth: int = _MAX_DEPTH) -> Iterator[tuple[Any, Any, Any]]:
    """Each container within ``owner``, with a key and its value. The model and the other objects are not entered."""
    owner = as_given(owner)
    pending, seen, budget = deque([(owner, 0)]), {id(owner)}, _MAX_VALUES
    while pending and budget > 0:
        value, depth = pending.popleft()
        for container, entries in _entries(value, budget):
            budget -= len(entries)
            for key, item in entries:
                if type(item) in _NUMBERS or id(item) in scope.names:
                    continue
                yield container, key, item
                if id(item) not in seen and depth < max_depth and not isinstance(item, _CLOSED):
                    seen.add(id(item))
                    pending.append((item, depth + 1))


def replace(owner: Any, scope: Scope, replacements: Mapping[int, Any]) -> set[int]:
    """Put each replacement where ``owner`` holds the value with that id, and return the ids that were found."""
    found = set()
    for container, key, value in places(owner, scope) if replacements else ():
        if id(value) in replacements and not isinstance(container, tuple):
            container[key] = replacements[id(value)]
            found.add(id(value))
    return found


def repoint(
    owner: Any,
    scope: Scope,
    pairs: Iterable[tuple[torch.Tensor, torch.Tensor]],
    undo: contextlib.ExitStack | None = None,
) -> bool:
    """Give each first tensor, or those of ``owner`` that it was detached from, the second's memory. True for all."""
    wanted: dict[Hashable, torch.Tensor] = {identity(held): memory for held, memory in pairs}
    tensors = [value for _, _, value in (places(owner, scope) if wanted else ()) if isinstance(value, torch.Tensor)]
    found = [(tensor, key) for tensor in tensors if (key := identity(tensor)) in wanted and is_dense(tensor)]
    for tensor, key in found:
        if undo is not None:
            undo.callback(setattr, tensor, "data", tensor.data)
        tensor.data = wanted[key]
    return len({key for _, key in found}) == len(wanted)


def can_refill(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return isinstance(old, torch.nn.Parameter) and type(new) is torch.Tensor and is_dense(old) and is_dense(new)
    if isinstance(old, np.ndarray):
        return (old.shape, old.dtype) == (new.shape, new.dtype) and old.flags.writeable
    if is_dtensor(old):
        return (old.shape, old.dtype, old.placements) == (new.shape, new.dtype, new.placements)
    if isinstance(old, torch.Tensor):
        return is_dense(old) and is_dense(new) and not old.is_inference()
    return isinstance(old, (dict, list, set, deque, bytearray)) or hasattr(old, "__dict__")


def refill(old: Any, new: Any) -> None:
    """Make ``old`` hold what ``new`` does."""
    if isinstance(old, torch.Tensor):
        if (old.shape, old.dtype, old.stride()) == (new.shape, new.dtype, new.stride()):
            old.detach().copy_(new)
        else:
            old.data = new.to(old.device)
    elif isinstance(old, np.ndarray):
        old[...] = new
    elif isinstance(old, (dict, set)):
        old.clear()
        old.update(new)
    elif isinstance(old, (list, deque, bytearray)):
        old.clear()
        old.extend(new)
    if hasattr(old, "__dict__") and not isinstance(old, torch.Tensor):
        vars(old).clear()
        vars(old).update(vars(new))
