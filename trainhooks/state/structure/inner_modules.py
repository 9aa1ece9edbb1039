"""Modules that lie within a component, as the copy of the model does within a hand-written average of it."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from trainhooks.formats import plain
from trainhooks.formats.scope import Scope
from trainhooks.state.checks.places import places
from trainhooks.state.structure.tensors import Blueprint, Changes, rebuild
from trainhooks.tensors.identity import identity
from trainhooks.tensors.names import Anatomy, walk

# Further down lies whatever the component merely refers to, such as a whole trainer.
_MAX_DEPTH = 1


class InnerModules:
    """Those of the component ``name`` as it is built. They are known by their order, which every launch shares."""

    def __init__(self, name: str, owner: Any, scope: Scope) -> None:
        self._found: dict[str, tuple[weakref.ref[Module], Blueprint]] = {}
        layers: set[int] = set()
        for _, _, value in places(owner, scope, _MAX_DEPTH):
            if isinstance(value, Module) and id(value) not in layers:
                layers.update(id(layer) for _, layer in walk(value))
                self._found[f"{name}#{len(self._found)}"] = weakref.ref(value), Blueprint(*_tensors(value))

    def changes(self, stored: Any) -> tuple[dict[str, Changes], list[str]]:
        """As for any module, where each change also has the ``path`` of its tensor in the component's state."""
        remade: dict[str, Changes] = {}
        all_lost = []
        for key, (reference, blueprint) in self._found.items():
            if (module := reference()) is None:
                continue
            state, anatomy = _tensors(module)
            changes, lost = blueprint.changes(state, anatomy)
            paths = {identity(tensor): path for path, tensor in plain.tensors(stored)} if changes or lost else {}
            # A module that the component does not save is not loaded either, so its form does not matter.
            if held := {name: paths[identity(value)] for name, value in state.items() if identity(value) in paths}:
                remade[key] = {
                    name: change and {**change, "path": held[name]}
                    for name, change in changes.items()
                    if change is None or name in held
                }
                all_lost += lost
        return remade, all_lost

    def rebuild(self, stored: Any, changed: Mapping[str, Changes], undo: contextlib.ExitStack) -> None:
        for key, (reference, _) in self._found.items():
            if (changes := changed.get(key)) and (module := reference()) is not None:
                values = {name: plain.at(stored, change["path"]) for name, change in changes.items() if change}
                rebuild(module, values, changes, undo)


def _tensors(module: Module) -> tuple[dict[str, Any], Anatomy]:
    """Not its state dict: the component may never ask for that, which can be costly or a collective."""
    anatomy = Anatomy(module)
    return {**anatomy.parameters, **anatomy.buffers}, anatomy
