"""Whatever has a ``state_dict`` of its own: schedulers, components and hooks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch.nn import Module

from trainhooks.formats import long_lists, plain
from trainhooks.formats.scope import Scope
from trainhooks.state.checks import identities, places
from trainhooks.state.checks.differences import differences
from trainhooks.state.live import LiveState, Stateful, label, scope_of
from trainhooks.tensors.identity import is_dense, is_dtensor
from trainhooks.tensors.subclasses import host_copy, map_inner
from trainhooks.weights.receivers import survey


def capture(objects: Mapping[str, Stateful], argument: str, scope: Scope) -> dict[str, Any]:
    return {name: long_lists.encode(item.state_dict(), label(argument, name), scope) for name, item in objects.items()}


class Spare:
    """A copy of an object's state. It is kept on the host, since a device may have no room for a second EMA."""

    def __init__(self, live: LiveState, name: str, target: Stateful) -> None:
        self._live, self._name, self._target = live, name, target
        self.scope, self._devices = scope_of(live), dict[int, torch.device]()
        self._state = plain.map_tensors(plain.encode(target.state_dict(), name, self.scope), self._copied)

    def put_back(self) -> None:
        """Undo any change since, and leave the object with the same lists, dicts and tensors as it had."""
        scope = scope_of(self._live)
        if not any(differences(self._state, plain.encode(self._target.state_dict(), self._name, scope), ())):
            return
        state = self._state if takes_copies(self._target) else plain.map_tensors(self._state, self._returned)
        self._target.load_state_dict(plain.decode(state, self.scope))
        plain.encode(self._target.state_dict(), self._name, scope := scope_of(self._live))
        identities.keep({self._name: self._target}, self.scope.values(), scope)

    def _copied(self, tensor: torch.Tensor) -> torch.Tensor:
        copy = tensor.clone() if is_dtensor(tensor) else host_copy(tensor)
        self._devices[id(copy)] = tensor.device
        return copy

    def _returned(self, copy: torch.Tensor) -> torch.Tensor:
        return copy if is_dtensor(copy) else map_inner(copy, lambda inner: inner.to(self._devices[id(copy)]))


def restore(
    live: LiveState,
    name: str,
    target: Stateful,
    stored: Any,
    resized: Collection[plain.KeyPath],
    undo: contextlib.ExitStack,
) -> Scope:
    """Load the object, and return what it held before. ``resized`` has the tensors that the saved job had resized."""
    spare = Spare(live, name, target)
    undo.callback(_quietly, spare.put_back)

    def load() -> None:
        target.load_state_dict(plain.decode(stored, spare.scope))

    def make_room() -> bool:
        """Give the stored shapes to the tensors that lack them, and say whether there were any."""
        scope = scope_of(live)
        held = plain.encode(target.state_dict(), name, scope)
        pairs = [(plain.at(held, path[1:]), plain.at(stored, path[1:])) for path in resized]
        dense = [pair for pair in pairs if all(isinstance(item, torch.Tensor) and is_dense(item) for item in pair)]
        blanks = [(old, old.new_zeros(new.shape)) for old, new in dense if old.shape != new.shape]
        places.repoint(target, scope, blanks, undo)
        return bool(blanks)

    # Only a load that copies into the object's tensors needs room. It fails, or spreads the values over the old shape.
    try:
        load()
    except Exception:
        if not (resized and make_room()):
            raise
        load()
    else:
        if resized and make_room():
            load()
    return spare.scope


def _quietly(take_back: Callable[[], None]) -> None:
    # An object that cannot load even its own state must not hide the first error, or stop the others.
    with contextlib.suppress(Exception):
        take_back()


def takes_copies(target: object) -> bool:
    """Whether this is a module whose load only copies values into its tensors. It needs no spare, and no owned copy."""
    if not isinstance(target, Module) or type(target).state_dict is not Module.state_dict:
        return False
    found = survey(target)
    return not found.hooked and len(found.tensors) == len(found.owners) == len(target.state_dict())


def on_device(sections: Mapping[str, Any]) -> list[str]:
    """The key paths of the tensors that are not on the CPU."""
    return [plain.describe(path) for path, value in plain.tensors(sections) if not value.is_cpu]


def placed(state: Any, path: plain.KeyPath, paths: Collection[str], model: Module) -> Any:
    """Files hold CPU tensors. Those whose ``paths`` were on an accelerator go to the model's."""
    device = next((value.device for value in model.parameters()), None)
    if not paths or device is None:
        return state
    wanted = set(paths)
    moved = {id(value) for inner, value in plain.tensors(state, path) if plain.describe(inner) in wanted}
    return plain.map_tensors(
        state, lambda tensor: tensor.to(device) if id(tensor) in moved and not is_dtensor(tensor) else tensor
    )
