"""Whatever has a ``state_dict`` of its own: schedulers, components and hooks."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn import Module

from trainhooks.formats import plain
from trainhooks.state.live import Stateful, label
from trainhooks.tensors.identity import is_dtensor


def capture(objects: Mapping[str, Stateful], argument: str) -> dict[str, Any]:
    return {name: plain.encode(value.state_dict(), label(argument, name)) for name, value in objects.items()}


def restore(target: Stateful, value: Any, undo: contextlib.ExitStack) -> None:
    before = copy_of_state(target)

    def take_back() -> None:
        # An object that cannot load even its own state must not hide the first error, or stop the others.
        with contextlib.suppress(Exception):
            target.load_state_dict(plain.decode(before))

    undo.callback(take_back)
    target.load_state_dict(value)


def copy_of_state(item: Stateful) -> Any:
    """Encoded, and sharing nothing with the object."""
    return copy.deepcopy(plain.encode(item.state_dict(), "state"))


def on_device(sections: Mapping[str, Any]) -> list[str]:
    """The key paths of the tensors that are not on the CPU."""
    tensors = ((path, value) for path, value in plain.leaves(sections) if isinstance(value, torch.Tensor))
    return [plain.describe(path) for path, value in tensors if not value.is_cpu]


def placed(states: Mapping[str, Any], section: str, paths: Collection[str], model: Module) -> Mapping[str, Any]:
    """Files hold CPU tensors. Those whose ``paths`` were on an accelerator go to the model's."""
    device = next((value.device for value in model.parameters()), None)
    if not paths or device is None:
        return states
    wanted = set(paths)
    moved = {id(value) for path, value in plain.leaves(states, (section,)) if plain.describe(path) in wanted}
    result: Mapping[str, Any] = plain.map_tensors(
        states, lambda tensor: tensor.to(device) if id(tensor) in moved and not is_dtensor(tensor) else tensor
    )
    return result
