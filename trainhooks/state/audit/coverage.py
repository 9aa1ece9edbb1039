"""What the state dicts of one save hold already."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import torch

from trainhooks.formats import long_lists, plain
from trainhooks.state.audit import marks
from trainhooks.tensors.fingerprints import local_fingerprint
from trainhooks.tensors.identity import is_dense, memory_of

# Two smaller tensors may be equal by chance, and cost little to store twice.
_MIN_COPY_BYTES = 4096


class Coverage:
    """``states`` has each root's encoded state under its label."""

    def __init__(self, states: Mapping[str, Any]) -> None:
        self._states = states
        self._tensors = {label: plain.all_tensors(state) for label, state in states.items()}
        self._memory = {memory_of(tensor) for tensors in self._tensors.values() for tensor in tensors}
        self._met: set[int] = set()
        self._copies: dict[Hashable, set[Hashable]] = {}
        self._entries: dict[str, dict[str, list[Any]]] = {}

    def add(self, tensors: Iterable[torch.Tensor]) -> None:
        self._memory.update(map(memory_of, tensors))

    def has_tensor(self, tensor: torch.Tensor) -> bool:
        if (memory := memory_of(tensor)) not in self._memory:
            return False
        self._met.add(memory)
        return True

    def has_copy(self, label: str, tensor: torch.Tensor, mark: Hashable) -> bool:
        """Whether the root's ``state_dict`` returned a clone of this. Ask once the walk has met all live tensors."""
        if not is_dense(tensor) or tensor.nbytes < _MIN_COPY_BYTES or tensor.grad_fn is not None:
            return False
        if (key := (label, tensor.shape, type(tensor), tensor.requires_grad)) not in self._copies:
            alike = [item for item in self._tensors.get(label, ()) if is_dense(item) and item.shape == tensor.shape]
            clones = [item for item in alike if memory_of(item) not in self._met]
            if isinstance(tensor, torch.nn.Parameter):
                clones = [
                    torch.nn.Parameter(item, tensor.requires_grad and item.is_floating_point()) for item in clones
                ]
            self._copies[key] = {marks.of_tensor(item) for item in clones}
        return mark in self._copies[key] and bool(tensor.any())

    def has_key(self, label: str, name: str) -> bool:
        return name.strip("_") in self._entries_of(label)

    def has_entry(self, label: str, name: str, value: Any) -> bool:
        """Whether the root's state has this value, under a key that is named after the attribute."""
        if not (stored := self._entries_of(label).get(name.strip("_"))):
            return False
        if any(long_lists.stands_for(entry, value) for entry in stored):
            return True
        try:
            stored = long_lists.packed(stored, arrays_together=False)
            return local_fingerprint(plain.encode(value, name)) in map(local_fingerprint, stored)
        except Exception:  # It is no plain data, so it cannot be what the state has.
            return False

    def _entries_of(self, label: str) -> dict[str, list[Any]]:
        if label not in self._entries:
            entries = self._entries[label] = {}
            pending = [self._states.get(label)]
            while pending:
                if isinstance(state := pending.pop(), dict):
                    pending.extend(state.values())
                    for key in filter(lambda key: isinstance(key, str), state):
                        entries.setdefault(key.strip("_"), []).append(state[key])
        return self._entries[label]
