"""Tensors that overlap in memory, or have gaps in it. A file holds each one's values alone, so a table says the rest.

A write to one view of a flat buffer must show in the others after a resume too.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from trainhooks.compat.torch_tensors import storage_id
from trainhooks.formats import plain
from trainhooks.formats.plain import KeyPath
from trainhooks.formats.scope import Scope
from trainhooks.state.checks import places
from trainhooks.tensors.equality import order_in_memory, same_bits
from trainhooks.tensors.identity import identity, is_dense, memory_of

MODEL = "model"
# A tensor's key path, the byte at which it starts within its group, and its strides.
View = tuple[KeyPath, int, Sequence[int]]


def capture(states: Mapping[str, Any]) -> list[list[View]]:
    """The groups of views in these encoded states, by label. The model's, under ``MODEL``, comes first."""
    if _lie_apart(states):
        return []
    by_storage: dict[int, list[tuple[KeyPath, torch.Tensor]]] = {}
    for path, tensor in plain.tensors(states):
        if is_dense(tensor) and tensor.numel():
            by_storage.setdefault(storage_id(tensor.untyped_storage()), []).append((path, tensor))
    groups: list[list[tuple[KeyPath, torch.Tensor]]] = []
    for members in by_storage.values():
        if len(members) == 1 and members[0][1].is_contiguous():
            continue
        end = 0
        for path, tensor in sorted(members, key=lambda member: _start(member[1])):
            if _start(tensor) >= end:
                groups.append([])
            groups[-1].append((path, tensor))
            end = max(end, _start(tensor) + _span(tensor, tensor.stride()))
    return [
        [(path, _start(tensor) - _start(group[0][1]), list(tensor.stride())) for path, tensor in group]
        for group in groups
        if any(path[0] != MODEL for path, _ in group)
        and (len(group) > 1 or list(group[0][1].stride()) != order_in_memory(group[0][1]))
    ]


def _lie_apart(states: Mapping[str, Any]) -> bool:
    """Whether each tensor outside the model has a storage to itself, and no gaps. That is the usual case."""
    others = list(filter(is_dense, plain.all_tensors([state for name, state in states.items() if name != MODEL])))
    memories = set(map(memory_of, others))
    if len(memories) < len(others) or not all(map(torch.Tensor.is_contiguous, others)):
        return False
    return memories.isdisjoint(map(memory_of, plain.all_tensors(states.get(MODEL))))


def restore(
    groups: Sequence[Sequence[View]], states: Mapping[str, Any], owners: Mapping[str, Any], scope: Scope
) -> list[str]:
    """Lay the held tensors out as they were. Returns a caveat for each group that cannot share its memory again."""
    held = {path: tensor for path, tensor in plain.tensors(states) if is_dense(tensor)}
    moves: dict[object, list[tuple[torch.Tensor, torch.Tensor]]] = {}
    broken: dict[object, Sequence[View]] = {}
    caveats = []
    for stored in groups:
        group = [view for view in stored if view[0] in held and len(view[2]) == held[view[0]].dim()]
        views = _views(group, [held[path] for path, _, _ in group]) if group else []
        if views is None:
            caveats += _caveats(group)
            continue
        for (path, _, _), view in zip(group, views, strict=True):
            if identity(view) != identity(held[path]):
                moves.setdefault(path[0], []).append((held[path], view))
                broken[path[0]] = max(group, broken.get(path[0], ()), key=len)
    for name, pairs in moves.items():
        if name == MODEL or not places.repoint(owners[str(name)], scope, pairs):
            caveats += _caveats(broken[name])
    return caveats


def _views(group: Sequence[View], tensors: Sequence[torch.Tensor]) -> list[torch.Tensor] | None:
    """Tensors with the same values in one block of memory, or None if their values do not allow that."""
    members = [(path, start, strides, tensor) for (path, start, strides), tensor in zip(group, tensors, strict=True)]
    size = max(start + _span(tensor, strides) for _, start, strides, tensor in members)
    if any(start % tensor.itemsize or tensor.device != tensors[0].device for _, start, _, tensor in members):
        return None

    def views_of(memory: torch.UntypedStorage, shift: int) -> list[torch.Tensor]:
        return [
            tensor.new_empty(0).set_(memory, (start + shift) // tensor.itemsize, tensor.shape, strides)
            for _, start, strides, tensor in members
        ]

    def hold_the_values(views: list[torch.Tensor]) -> bool:
        return all(map(same_bits, views, tensors))

    # Memory that is right already stays where it is, and the model's always does.
    for _, start, strides, tensor in sorted(members, key=lambda member: member[0][0] != MODEL):
        memory, shift = tensor.untyped_storage(), _start(tensor) - start
        fits = list(tensor.stride()) == list(strides) and 0 <= shift <= memory.nbytes() - size
        if fits and hold_the_values(views := views_of(memory, shift)):
            return views
    views = views_of(tensors[0].new_zeros(size, dtype=torch.uint8).untyped_storage(), 0)
    for view, tensor in zip(views, tensors, strict=True):
        # torch refuses to write to an expanded tensor, and one row of it is all that there is.
        rows = tuple(slice(None if stride else 1) for stride in view.stride())
        view[rows] = tensor[rows]
    return views if hold_the_values(views) else None


def _caveats(group: Sequence[View]) -> list[str]:
    names = " and ".join(plain.describe(path) for path, _, _ in group[:2])
    return [f"{names} shared memory, and do not now; have load_state_dict copy into them"] if len(group) > 1 else []


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.itemsize


def _span(tensor: torch.Tensor, strides: Sequence[int]) -> int:
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    return (last + 1) * tensor.itemsize
