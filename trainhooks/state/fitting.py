"""Make stored tensors ready for the live objects: in their order, sharded as they are, and free of the file."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch

from trainhooks.formats import plain
from trainhooks.formats.trainer_state import StoredState
from trainhooks.state.live import LiveState, label, scope_of
from trainhooks.state.parts import flat_optimizers, optimizers
from trainhooks.state.parts.objects import takes_copies
from trainhooks.tensors.cloning import quick_clone
from trainhooks.tensors.identity import is_dtensor, like
from trainhooks.tensors.names import unwrapped_state_dict
from trainhooks.weights.receivers import reshard

Fit = Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]


def fitted(stored: StoredState, live: LiveState, fit: Fit) -> StoredState:
    """Put optimizer state in the live order, and replace each shared tensor with ``fit(tensor, live tensor)``.

    The live tensor, where there is one, shows how the stored one has to be sharded.
    """
    reshard(live.model)
    is_flat = any(map(flat_optimizers.is_flat, live.optimizers.values()))
    flat = flat_optimizers.outlines(live.model, live.optimizers, unwrapped_state_dict(live.model)) if is_flat else {}
    parameters = optimizers.parameters_of(live) | {name: outline.parameters for name, outline in flat.items()}
    takers = {**live.optimizers, **flat}
    aligned = {
        name: optimizers.aligned(
            value,
            stored.optimizer_parameters.get(name),
            takers[name],
            parameters[name],
            label("optimizer", name),
        )
        for name, value in stored.optimizer.items()
        if name in live.optimizers
    }
    receivers: dict[int, torch.Tensor] = {}
    for name, value in aligned.items():
        for parameter, values in optimizers.states_by_parameter(value, takers[name]):
            receivers |= {id(leaf): parameter for _, leaf in plain.tensors(values) if leaf.ndim}
    by_name = {name: value for named in parameters.values() for name, value in named.items()}
    receivers |= {
        id(value): by_name[name]
        for name, value in (*stored.gradients.items(), *stored.parameters.items())
        if name in by_name
    }
    for objects, states in ((live.components, stored.components), (live.run.hooks, stored.hooks)):
        for name in [name for name in objects if name in states]:
            held = dict(plain.tensors(plain.encode(objects[name].state_dict(), name, scope_of(live))))
            receivers |= {
                id(leaf): held[path] for path, leaf in plain.tensors(states[name]) if is_dtensor(held.get(path))
            }

    done: dict[int, torch.Tensor] = {}

    def fit_once(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in done:
            done[id(tensor)] = fit(tensor, receivers.get(id(tensor)))
        return done[id(tensor)]

    def section(states: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
        return {name: for_one(wanted[name], value) if name in wanted else None for name, value in states.items()}

    def for_one(target: object, state: Any) -> Any:
        if takes_copies(target):
            # Its values go straight from the file into its tensors. Only a shard's stand-in has yet to be read.
            return plain.map_tensors(state, lambda tensor: fit_once(tensor) if tensor.is_meta else tensor)
        return plain.map_tensors(state, fit_once)

    return replace(
        stored,
        optimizer=section({**stored.optimizer, **aligned}, live.optimizers),
        lr_scheduler=section(stored.lr_scheduler, live.schedulers),
        components=section(stored.components, live.components),
        hooks=section(stored.hooks, live.run.hooks),
        parameters=section(stored.parameters, by_name),
        gradients=section(stored.gradients, by_name),
    )


def owned_copy(
    tensor: torch.Tensor,
    receiver: torch.Tensor | None = None,
    clone: Callable[[torch.Tensor], torch.Tensor] = quick_clone,
) -> torch.Tensor:
    """A tensor that no longer depends on the file: objects keep the tensors that they are given."""
    if not is_dtensor(receiver):
        return clone(tensor)
    if tensor.shape == receiver.shape:
        sharded: torch.Tensor = like(tensor, receiver)
        return sharded
    from torch.distributed.tensor import DTensor

    # State of another shape than its parameter, such as Adafactor's factors, is replicated.
    return DTensor.from_local(tensor.clone(), receiver.device_mesh, run_check=False)
