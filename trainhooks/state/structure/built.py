"""The job's objects as this launch built them, which is how the next launch will build them too."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import Module

from trainhooks.formats import long_lists, plain
from trainhooks.formats.plain import KeyPath
from trainhooks.formats.scope import Scope
from trainhooks.state.live import LiveState, label, scope_of, stateful_objects
from trainhooks.state.parts import optimizers
from trainhooks.state.structure import groups
from trainhooks.state.structure.inner_modules import InnerModules
from trainhooks.state.structure.tensors import Blueprint, Changes
from trainhooks.tensors.identity import is_dense
from trainhooks.tensors.names import Anatomy, state_and_anatomy, unwrapped_parameters

log = logging.getLogger(__name__)

_MAX_NAMED = 4
_FINAL_FORM = (
    "Build it in its final form before the Run, at every launch: with the layers at their full size, "
    "the parametrizations registered, or torch.nn.utils.prune.identity applied."
)


class Built:
    """Made before anything is loaded. What a resume patches is put back when ``launch`` closes."""

    def __init__(self, live: LiveState, launch: contextlib.ExitStack, *, speaks: bool) -> None:
        self._live, self._launch, self._speaks = live, launch, speaks
        self._said: set[str] = set()
        self.blueprints = {name: Blueprint(*state_and_anatomy(module)) for name, module in modules(live).items()}
        self._groups = {
            name: groups.names_by_group(live.optimizers[name], named)
            for name, named in optimizers.parameters_of(live).items()
        }
        scope = scope_of(live)
        objects = stateful_objects(live)
        states = {name: long_lists.encode(item.state_dict(), name, scope) for name, item in objects.items()}
        self.inner_modules = {
            name: InnerModules(name, item, scope) for name, item in objects.items() if name not in self.blueprints
        }
        self.dtypes = {name: _dtypes(state) for name, state in states.items()}
        self._shapes = {
            path: tensor.shape
            for path, tensor in plain.tensors({name: states[name] for name in states if name not in self.blueprints})
        }
        self._parts = {path: type(part) for path, part in scope.parts.items()}
        # Only the ids, so that a replaced value is freed. Then its id may come again, but nobody else held it either.
        self._values = {path: id(value) for path, value in scope.values().items() if len(path) <= Scope.NEAR}

    def changed_tensors(
        self, anatomy: Anatomy, weights: Mapping[str, Any], states: Mapping[str, Any]
    ) -> dict[str, Changes]:
        """For each module, the changes that a resume will make again. Any other is warned of."""
        found = {}
        for name, module in modules(self._live).items():
            now = (weights, anatomy) if module is self._live.model else state_and_anatomy(module)
            found[name], lost = self.blueprints[name].changes(*now) if name in self.blueprints else ({}, [])
            self._warn(name, lost, _FINAL_FORM)
        for name, inner in self.inner_modules.items():
            changes, lost = inner.changes(states.get(name))
            found |= changes
            self._warn(name, lost, _FINAL_FORM)
        return {name: changes for name, changes in found.items() if changes}

    def resized(self, states: Mapping[str, Any]) -> list[KeyPath]:
        """The paths in these encoded states, outside of modules, whose tensors were built in another shape."""
        shapes = self._shapes.items()
        return [path for path, shape in shapes if getattr(plain.at(states, path), "shape", shape) != shape]

    def added_groups(self, parameters: optimizers.Parameters) -> dict[str, list[dict[str, Any]]]:
        """For each optimizer, the groups that a resume will add again. Any other change is warned of."""
        found = {}
        for name, optimizer in self._live.optimizers.items():
            old, now = self._groups[name], groups.names_by_group(optimizer, parameters[name])
            if now == old:
                continue
            known = unwrapped_parameters(self._live.model)
            foreign = [key for group in now[len(old) :] for key in group if key not in known]
            if now[: len(old)] == old and not foreign and not optimizers.is_partitioned(optimizer):
                found[name] = groups.added(optimizer, now, len(old), label("optimizer", name))
                continue
            changed = [
                f"group {index} {'is gone' if index >= len(now) else 'has other parameters'}"
                for index in range(len(old))
                if now[index : index + 1] != [old[index]]
            ]
            self._warn(
                label("optimizer", name),
                changed or [f"group {len(old)} is new"],
                "Give it every parameter before the Run. Later on, only the model's own parameters can join, through "
                "add_param_group, and not in a ZeroRedundancyOptimizer.",
            )
        return found

    def add_groups(self, added: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
        for name in added.keys() & self._live.optimizers.keys():
            optimizer = optimizers.plain_optimizer(self._live.optimizers[name])
            groups.add_again(optimizer, added[name], unwrapped_parameters(self._live.model), undo, self._launch)

    def kept_values(self, scope: Scope) -> list[KeyPath]:
        """The paths that still hold the very lists, dicts and tensors that they were built with."""
        new = [path for path, part in scope.parts.items() if self._parts.get(path) is not type(part)]
        self._warn(
            "The job's state",
            [f"{path} is a new {type(scope.parts[path]).__name__}" for path in new],
            "Build it before the Run, or declare its class with torch.serialization.add_safe_globals.",
        )
        values = scope.values()
        return [path for path, key in self._values.items() if path in values and id(values[path]) == key]

    def _warn(self, name: str, changes: list[str], remedy: str) -> None:
        new = [change for change in changes if f"{name} {change}" not in self._said]
        self._said.update(f"{name} {change}" for change in new)
        if new and self._speaks:
            more = [f"and {len(new) - _MAX_NAMED} more"] if len(new) > _MAX_NAMED else []
            log.warning(
                "%s has changed its structure since the launch built it: %s. A launch that builds it the same way "
                "cannot resume from this checkpoint. %s",
                name,
                ", ".join([*new[:_MAX_NAMED], *more]),
                remedy,
            )


def modules(live: LiveState) -> dict[str, Module]:
    """The model and the components that are modules, by label."""
    return {"model": live.model} | {
        name: item for name, item in stateful_objects(live).items() if isinstance(item, Module)
    }


def _dtypes(state: Any) -> list[str]:
    """Enough to tell that a later launch builds the object with other dtypes or layouts."""

    def form(tensor: torch.Tensor) -> str:
        return f"{tensor.dtype}{'' if not is_dense(tensor) or tensor.is_contiguous() else ' permuted'}"

    return sorted({form(tensor) for _, tensor in plain.tensors(state)})
