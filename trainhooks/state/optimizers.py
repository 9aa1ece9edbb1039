"""Check stored optimizer state against a live optimizer, and load it without losing a bit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trainhooks.errors import MismatchError
from trainhooks.state.training import plain_optimizer
from trainhooks.tensors.identity import is_dtensor
from trainhooks.weights.mismatches import summarise

WEIGHTS_ALONE = "Use the same kind, or start a new folder with resume_from and load_all_state=False."


def aligned(
    stored: Any,
    stored_shapes: Mapping[str, list[int]] | None,
    optimizer: Any,
    parameters: Mapping[str, torch.Tensor],
    name: str,
) -> Any:
    """``stored`` with its parameters in the live optimizer's order, or an error that says how they differ."""
    if not _is_standard(stored) or not hasattr(optimizer, "param_groups"):
        return stored
    theirs, ours = (
        [len(group["params"]) for group in groups] for groups in (stored["param_groups"], optimizer.param_groups)
    )
    if theirs != ours:
        raise MismatchError(
            f"The stored {name} has groups of {theirs} parameters, and this one has {ours}. "
            "Build it with the groups that it had when saved, those from add_param_group included."
        )
    for group, live in zip(stored["param_groups"], optimizer.param_groups, strict=True):
        # Other versions of torch add a flag or two; other optimizers have other numbers.
        lacking = [
            key
            for key, value in live.items()
            if key in optimizer.defaults and key not in group and type(value) in (float, int, tuple)
        ]
        if lacking:
            raise MismatchError(
                f"The stored {name} is of another kind than {type(plain_optimizer(optimizer)).__name__}: it has no "
                f"{', '.join(lacking)}. {WEIGHTS_ALONE}"
            )
    indices = [index for group in stored["param_groups"] for index in group["params"]]
    if stored_shapes is None:
        # Another tool's file has no names; the moments' shapes are all that there is to go by.
        shapes = [getattr(stored["state"].get(index, {}).get("exp_avg"), "shape", None) for index in indices]
    elif stored_shapes.keys() == parameters.keys():
        by_name = dict(zip(stored_shapes, indices, strict=True))
        wanted = iter([by_name[key] for key in parameters])
        groups = [{**group, "params": [next(wanted) for _ in group["params"]]} for group in stored["param_groups"]]
        stored, shapes = {**stored, "param_groups": groups}, [stored_shapes[key] for key in parameters]
    else:
        shapes = list(stored_shapes.values())
    wrong = [
        key
        for (key, value), shape in zip(parameters.items(), shapes, strict=True)
        if shape is not None and not torch.nn.parameter.is_lazy(value) and list(shape) != list(value.shape)
    ]
    if wrong:
        raise MismatchError(f"The stored {name} is for parameters of other shapes than {summarise(wrong)}.")
    return stored


def states_by_parameter(stored: Any, optimizer: Any) -> Iterator[tuple[torch.Tensor, dict[str, Any]]]:
    """Each live parameter that has stored state, with that state."""
    if _is_standard(stored):
        for group, live in zip(stored["param_groups"], getattr(optimizer, "param_groups", ()), strict=False):
            for index, parameter in zip(group["params"], live["params"], strict=False):
                if index in stored["state"]:
                    yield parameter, stored["state"][index]


def load(optimizer: Any, stored: Any) -> None:
    before = list(getattr(optimizer, "param_groups", ()))
    optimizer.load_state_dict(stored)
    # torch casts state to its parameter's dtype, which would round float32 moments of bfloat16 weights.
    for parameter, values in states_by_parameter(stored, optimizer):
        live = optimizer.state[parameter]
        for key, value in values.items():
            loaded = live.get(key)
            if isinstance(value, torch.Tensor) and isinstance(loaded, torch.Tensor) and loaded.dtype != value.dtype:
                live[key] = value if is_dtensor(value) else value.to(loaded.device)
    # A learning rate that is a tensor stays on its device.
    for old, group in zip(before, getattr(optimizer, "param_groups", ()), strict=False):
        for key, value in group.items():
            if isinstance(value, torch.Tensor) and isinstance(old.get(key), torch.Tensor):
                group[key] = value.to(old[key].device)


def _is_standard(stored: Any) -> bool:
    return isinstance(stored, Mapping) and "state" in stored and "param_groups" in stored
