"""The optimizers: their parameters, their state, and loading that without losing a bit."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from trainhooks.compat.training import mark_as_stepped
from trainhooks.errors import MismatchError
from trainhooks.formats import plain
from trainhooks.formats.scope import Scope
from trainhooks.ranks import Ranks
from trainhooks.state.engine import EngineOptimizer
from trainhooks.state.live import LiveState, Stateful, label
from trainhooks.state.parts.flat_optimizers import Unflattened, is_flat
from trainhooks.state.wrappers import TensorState
from trainhooks.tensors.identity import identity
from trainhooks.tensors.names import Anatomy
from trainhooks.weights.mismatches import summarise

WEIGHTS_ALONE = "Use the same kind, or start a new folder with resume_from and load_all_state=False."

# For each optimizer, its parameters by name.
Parameters = Mapping[str, Mapping[str, torch.Tensor]]


def capture(live: LiveState, ranks: Ranks, scope: Scope) -> dict[str, Any]:
    states: dict[str, Any] = {}
    for name, optimizer in live.optimizers.items():
        if (zero := zero_redundancy(optimizer)) is not None:
            # Its state_dict is that of the latest consolidation, however old, and only the receiver has one.
            zero.consolidate_state_dict(to=ranks.leader)
        has_state = zero is None or ranks.is_leader
        source = Unflattened(live.model, optimizer) if is_flat(optimizer) else optimizer
        states[name] = plain.encode(source.state_dict(), label("optimizer", name), scope) if has_state else {}
    return states


def mark_all_as_stepped(live: LiveState) -> None:
    for optimizer in live.optimizers.values():
        mark_as_stepped(optimizer)
        mark_as_stepped(plain_optimizer(optimizer))


def plain_optimizer(optimizer: Any) -> Any:
    """The torch optimizer inside a wrapper such as Accelerate's."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    return optimizer


def parameters_of(live: LiveState, anatomy: Anatomy | None = None) -> dict[str, dict[str, torch.Tensor]]:
    """Each optimizer's parameters in its own order: by name, or by position where they are not the model's."""
    names = {id(value): name for name, value in reversed((anatomy or Anatomy(live.model)).parameters.items())}
    found: dict[str, dict[str, torch.Tensor]] = {}
    for owner, optimizer in live.optimizers.items():
        parameters = found[owner] = {}
        for group in () if isinstance(optimizer, EngineOptimizer) else getattr(optimizer, "param_groups", ()):
            for value in group["params"]:
                name = names.get(id(value))
                parameters[f"{owner}#{len(parameters)}" if name is None or name in parameters else name] = value
    return found


def loose_parameters(live: LiveState, parameters: Parameters) -> dict[str, Stateful]:
    """Those of ``parameters_of`` that neither the model nor a component holds, such as a learned temperature."""
    loose = {
        name: value
        for owner, named in parameters.items()
        for name, value in named.items()
        if name.startswith(owner + "#")
    }
    components = (*live.components.values(), *live.per_rank_components.values()) if loose else ()
    states = [component.state_dict() for component in components]
    held = {identity(leaf) for _, leaf in plain.tensors(states)}
    return {name: TensorState(value) for name, value in loose.items() if identity(value) not in held}


def kinds(live: LiveState) -> dict[str, str]:
    """The class of each optimizer and scheduler, inside any wrapper. Their states fit each other's too easily."""
    found = {}
    for name, optimizer in live.optimizers.items():
        inner = plain_optimizer(optimizer)
        found[label("optimizer", name)] = type(getattr(inner, "optim", inner)).__name__
    for name, scheduler in live.schedulers.items():
        found[label("lr_scheduler", name)] = type(getattr(scheduler, "scheduler", scheduler)).__name__
    return found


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
        if list(stored_shapes) != list(parameters):
            moved = {by_name[key]: index for key, index in zip(parameters, indices, strict=True)}
            stored = {**stored, "state": {moved.get(index, index): value for index, value in stored["state"].items()}}
        shapes = [stored_shapes[key] for key in parameters]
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


def is_partitioned(optimizer: Any) -> bool:
    """Whether each rank holds a part of its state, so that ``state_dict`` is not for any rank to call."""
    return zero_redundancy(optimizer) is not None


def zero_redundancy(optimizer: Any) -> Any:
    """The ZeroRedundancyOptimizer that this is or wraps, if any. Importing the class would take too long."""
    inner = plain_optimizer(optimizer)
    return inner if hasattr(inner, "consolidate_state_dict") else None


def _is_standard(stored: Any) -> bool:
    return isinstance(stored, Mapping) and "state" in stored and "param_groups" in stored
