"""A trainer state as read from a file, and the live tensors that its own belong with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from trainhooks.data import random_state
from trainhooks.errors import FormatError
from trainhooks.formats import plain
from trainhooks.formats.foreign_state import ForeignState
from trainhooks.formats.manifest import FORMAT_VERSION, NewerFormatError, Progress
from trainhooks.state import optimizers
from trainhooks.state.memory import quick_clone
from trainhooks.state.training import SOLE, TrainingState, label, optimized_parameters
from trainhooks.tensors.identity import is_dtensor, like
from trainhooks.weights.receivers import reshard


@dataclass(frozen=True)
class RankState:
    random: dict[str, Any] | None = None
    position: dict[str, Any] | None = None
    components: Mapping[str, Any] = field(default_factory=dict)
    on_device: frozenset[str] = frozenset()
    gradients: Mapping[str, torch.Tensor] = field(default_factory=dict)
    zero_gradients: tuple[str, ...] = ()
    buffers: Mapping[str, torch.Tensor] = field(default_factory=dict)
    ddp_syncs_buffers: Sequence[bool] = ()


@dataclass(frozen=True)
class StoredState:
    """Values are still encoded, and tensors may be mapped from the file. ``foreign`` names another tool's format."""

    progress: Progress
    optimizer: Mapping[str, Any]
    lr_scheduler: Mapping[str, Any]
    components: Mapping[str, Any]
    ranks: tuple[RankState, ...]
    hooks: Mapping[str, Any] = field(default_factory=dict)
    gradients: Mapping[str, torch.Tensor] = field(default_factory=dict)
    parameters: Mapping[str, torch.Tensor] = field(default_factory=dict)
    kinds: Mapping[str, str] = field(default_factory=dict)
    skipped: Mapping[str, str] = field(default_factory=dict)
    metrics: Mapping[str, float] = field(default_factory=dict)
    config: Mapping[str, Any] | None = None
    optimizer_parameters: Mapping[str, Mapping[str, list[int]]] = field(default_factory=dict)
    optimizer_left_out: bool = False
    on_device: frozenset[str] = frozenset()
    model_sample: str | None = None
    foreign: str | None = None
    lacking: tuple[str, ...] = ()


def is_ours(trainer: Any) -> bool:
    meta = trainer.get("meta") if isinstance(trainer, Mapping) else None
    return isinstance(meta, Mapping) and "format_version" in meta and "optimizer_names" in meta


def parse(trainer: Any, name: str) -> StoredState:
    try:
        meta = trainer["meta"]
        if meta["format_version"] > FORMAT_VERSION:
            raise NewerFormatError(f"{name} has format version {meta['format_version']}. Upgrade trainhooks.")
        named: dict[str, Any] = {
            section: {SOLE: trainer[section]} if list(meta[f"{section}_names"]) == [SOLE] else trainer[section]
            for section in ("optimizer", "lr_scheduler")
        }
        described = ("metrics", "config", "kinds", "optimizer_parameters", "optimizer_left_out", "model_sample")
        as_stored: dict[str, Any] = {key: meta[key] for key in described}
        as_stored |= {key: trainer[key] for key in ("components", "hooks", "parameters", "gradients", "skipped")}
        return StoredState(
            progress=Progress(meta["epoch"], meta["step"], meta["batch"]),
            ranks=tuple(
                RankState(
                    **{**own, "on_device": frozenset(own["on_device"]), "zero_gradients": tuple(own["zero_gradients"])}
                )
                for own in trainer["ranks"]
            ),
            on_device=frozenset(meta["on_device"]),
            **named,
            **as_stored,
        )
    except (KeyError, TypeError) as error:
        raise FormatError(f"{name} does not hold a trainer state of trainhooks ({error!r}).") from error


def from_foreign(found: ForeignState, state: TrainingState) -> StoredState:
    """Another tool's state, under the names of this run's objects."""

    def for_one_of(objects: Mapping[str, Any], value: Any, argument: str) -> dict[str, Any]:
        return {} if not value else {next(iter(objects)) if len(objects) == 1 else SOLE: plain.encode(value, argument)}

    scalers = [name for name, value in state._components.items() if isinstance(value, torch.amp.GradScaler)]
    base = state._run.base.fingerprints if state._run.base else {}
    counters = {"the epoch count": found.epoch, "the step count": found.step}
    lacking = [name for name, value in counters.items() if value is None]
    if found.batch:
        lacking.append("the data position, so the epoch starts again")
    return StoredState(
        progress=Progress(found.epoch or 0, found.step or 0),
        optimizer=for_one_of(state._optimizers, found.optimizer, "optimizer"),
        lr_scheduler=for_one_of(state._schedulers, found.lr_scheduler, "lr_scheduler"),
        components={scalers[0] if scalers else "scaler": found.scaler} if found.scaler else {},
        ranks=(RankState(random=random_state.from_native(found.random) if found.random else None),),
        # The file cannot say what its base was, so the tensors that this run skips are taken on trust.
        skipped={name: value for name, value in base.items() if name not in found.model},
        foreign=found.source,
        lacking=tuple(lacking),
    )


def fitted(
    stored: StoredState, state: TrainingState, fit: Callable[[torch.Tensor, torch.Tensor | None], torch.Tensor]
) -> StoredState:
    """Put optimizer state in the live order, and replace each shared tensor with ``fit(tensor, live tensor)``.

    The live tensor, where there is one, shows how the stored one has to be sharded.
    """
    reshard(state.model)
    parameters = optimized_parameters(state)
    aligned = {
        name: optimizers.aligned(
            value,
            stored.optimizer_parameters.get(name),
            state._optimizers[name],
            parameters[name],
            label("optimizer", name),
        )
        for name, value in stored.optimizer.items()
        if name in state._optimizers
    }
    receivers: dict[int, torch.Tensor] = {}
    for name, value in aligned.items():
        for parameter, values in optimizers.states_by_parameter(value, state._optimizers[name]):
            receivers |= {id(leaf): parameter for _, leaf in plain.leaves(values) if getattr(leaf, "ndim", 0)}
    by_name = {name: value for named in parameters.values() for name, value in named.items()}
    receivers |= {
        id(value): by_name[name]
        for name, value in (*stored.gradients.items(), *stored.parameters.items())
        if name in by_name
    }
    for objects, states in ((state._components, stored.components), (state._run.hooks, stored.hooks)):
        for name in [name for name in objects if name in states]:
            live = dict(plain.leaves(objects[name].state_dict()))
            receivers |= {
                id(leaf): live[path] for path, leaf in plain.leaves(states[name]) if is_dtensor(live.get(path))
            }

    done: dict[int, torch.Tensor] = {}

    def fit_once(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in done:
            done[id(tensor)] = fit(tensor, receivers.get(id(tensor)))
        return done[id(tensor)]

    def section(states: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, Any]:
        return {name: plain.map_tensors(value, fit_once) if name in wanted else None for name, value in states.items()}

    return replace(
        stored,
        optimizer=section({**stored.optimizer, **aligned}, state._optimizers),
        lr_scheduler=section(stored.lr_scheduler, state._schedulers),
        components=section(stored.components, state._components),
        hooks=section(stored.hooks, state._run.hooks),
        parameters=section(stored.parameters, by_name),
        gradients=section(stored.gradients, by_name),
    )


def owned_copy(tensor: torch.Tensor, receiver: torch.Tensor | None = None) -> torch.Tensor:
    """A tensor that no longer depends on the file: objects keep the tensors that they are given."""
    if not is_dtensor(receiver):
        return quick_clone(tensor)
    if tensor.shape == receiver.shape:
        sharded: torch.Tensor = like(tensor, receiver)
        return sharded
    from torch.distributed.tensor import DTensor

    # State of another shape than its parameter, such as Adafactor's factors, is replicated.
    return DTensor.from_local(tensor.clone(), receiver.device_mesh, run_check=False)
