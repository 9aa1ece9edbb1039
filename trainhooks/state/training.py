"""The live objects that make up a run's state."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np
import torch
from torch.nn import Module

from trainhooks.errors import UsageError
from trainhooks.formats import plain
from trainhooks.formats.manifest import Progress
from trainhooks.state.public_config import public_config
from trainhooks.tensors.identity import identity
from trainhooks.tensors.names import unwrapped_parameters, walk

if TYPE_CHECKING:
    from trainhooks.ranks import Ranks
    from trainhooks.state.frozen_base import FrozenBase
    from trainhooks.state.gradients import GradientWatch

# The name of an optimizer or a scheduler that was not given in a mapping.
SOLE = ""


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


class Position(Protocol):
    """Where this rank is in its loop and its data."""

    def state_dict(self) -> dict[str, Any]: ...

    def resume(self, state: dict[str, Any] | None, progress: Progress, *, resharded: bool) -> None: ...


@dataclass
class RunParts:
    """What an open ``Run`` adds to the user's objects."""

    ranks: Ranks | None = None
    hooks: Mapping[str, Stateful] = field(default_factory=dict)
    position: Position | None = None
    gradients: GradientWatch | None = None
    base: FrozenBase | None = None


@dataclass(eq=False)
class TrainingState:
    """What a processor saves and loads, given as to ``Run``. A load sets ``progress`` and ``metrics``."""

    model: Module
    optimizer: Any = None
    lr_scheduler: Any = None
    _: KW_ONLY
    components: Mapping[str, Any] | None = None
    per_rank_components: Mapping[str, Any] | None = None
    config: Any = None
    progress: Progress = field(default_factory=Progress)
    metrics: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if not isinstance(self.model, Module):
            raise UsageError(f"model must be a torch.nn.Module, not a {type(self.model).__name__}.")
        self._optimizers = _named(self.optimizer, "optimizer", sole=True)
        self._schedulers = _named(self.lr_scheduler, "lr_scheduler", sole=True)
        self._components = _named(self.components, "components")
        self._per_rank_components = _named(self.per_rank_components, "per_rank_components")
        self._config = public_config(self.config, report=True)
        self._run = RunParts()
        if self._optimizers and any(type(part).__name__ == "FullyShardedDataParallel" for _, part in walk(self.model)):
            raise UsageError(
                "The optimizer state of FullyShardedDataParallel (FSDP1) cannot be saved. Use fully_shard (FSDP2)."
            )


def label(argument: str, name: str) -> str:
    return argument if name == SOLE else f"{argument}[{name!r}]"


def plain_optimizer(optimizer: Any) -> Any:
    """The torch optimizer inside a wrapper such as Accelerate's."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), torch.optim.Optimizer):
        optimizer = inner
    return optimizer


def optimized_parameters(state: TrainingState) -> dict[str, dict[str, torch.Tensor]]:
    """Each optimizer's parameters in its own order: by name, or by position where they are not the model's."""
    names = {id(value): name for name, value in reversed(unwrapped_parameters(state.model).items())}
    found: dict[str, dict[str, torch.Tensor]] = {}
    for owner, optimizer in state._optimizers.items():
        parameters = found[owner] = {}
        for group in getattr(optimizer, "param_groups", ()):
            for value in group["params"]:
                name = names.get(id(value))
                parameters[f"{owner}#{len(parameters)}" if name is None or name in parameters else name] = value
    return found


def loose_parameters(state: TrainingState, parameters: Mapping[str, Mapping[str, torch.Tensor]]) -> dict[str, Stateful]:
    """Those of ``optimized_parameters`` that neither the model nor a component holds, such as a learned temperature."""
    loose = {
        name: value
        for owner, named in parameters.items()
        for name, value in named.items()
        if name.startswith(owner + "#")
    }
    components = (*state._components.values(), *state._per_rank_components.values()) if loose else ()
    states = [component.state_dict() for component in components]
    held = {identity(leaf) for _, leaf in plain.leaves(states)}
    return {name: _Tensor(value) for name, value in loose.items() if identity(value) not in held}


def kinds(state: TrainingState) -> dict[str, str]:
    """The class of each optimizer and scheduler, inside any wrapper. Their states fit each other's too easily."""
    found = {}
    for name, optimizer in state._optimizers.items():
        inner = plain_optimizer(optimizer)
        found[label("optimizer", name)] = type(getattr(inner, "optim", inner)).__name__
    for name, scheduler in state._schedulers.items():
        found[label("lr_scheduler", name)] = type(getattr(scheduler, "scheduler", scheduler)).__name__
    return found


def generators(state: TrainingState) -> dict[str, Stateful]:
    """The components that are random generators."""
    groups = {"components": state._components, "per_rank_components": state._per_rank_components}
    return {
        label(argument, name): value
        for argument, objects in groups.items()
        for name, value in objects.items()
        if isinstance(value, _Generator)
    }


def numeric_metrics(metrics: Mapping[str, Any]) -> dict[str, float]:
    """Metrics as floats. None stands for a metric that has no value this time, and becomes NaN."""
    numbers = {}
    for key, value in metrics.items():
        try:
            if not isinstance(key, str) or isinstance(value, (str, bytes)):
                raise TypeError
            numbers[key] = float("nan" if value is None else value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError, OverflowError):
            raise UsageError(
                f"Metric {key!r} is a {type(value).__name__}. Each metric must be one number, named by a string."
            ) from None
    return numbers


def _named(given: Any, argument: str, *, sole: bool = False) -> dict[str, Stateful]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        if not sole or isinstance(given, (list, tuple)):
            raise UsageError(
                f"{argument} must map names to objects, as in {{'name': ...}}; got {type(given).__name__}."
            )
        return {SOLE: _stateful(given, argument)}
    for name in given:
        if not isinstance(name, str) or not name:
            raise UsageError(f"The names in {argument} must be non-empty strings, not {name!r}.")
    return {name: _stateful(value, label(argument, name)) for name, value in given.items()}


def _stateful(value: Any, name: str) -> Stateful:
    if isinstance(value, (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)):
        return _Generator(value)
    if isinstance(value, torch.Tensor):
        return _Tensor(value)
    if not all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict")):
        raise UsageError(f"{name} is a {type(value).__name__}, which lacks state_dict() or load_state_dict().")
    stateful: Stateful = value
    return stateful


@dataclass(frozen=True)
class _Tensor:
    """Lets a bare tensor be a component."""

    tensor: torch.Tensor

    def state_dict(self) -> torch.Tensor:
        return self.tensor.detach()

    def load_state_dict(self, state: torch.Tensor) -> None:
        if state.shape != self.tensor.shape:
            raise ValueError(f"its shape is {tuple(self.tensor.shape)}, and the stored one's is {tuple(state.shape)}")
        self.tensor.detach().copy_(state)


@dataclass(frozen=True)
class _Generator:
    """Lets a private random generator be a component."""

    generator: Any

    def state_dict(self) -> dict[str, Any]:
        if isinstance(self.generator, np.random.Generator):
            return {"state": self.generator.bit_generator.state}
        return {
            "state": self.generator.getstate()
            if isinstance(self.generator, random.Random)
            else self.generator.get_state()
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if isinstance(self.generator, np.random.Generator):
            self.generator.bit_generator.state = state["state"]
        elif isinstance(self.generator, random.Random):
            self.generator.setstate(state["state"])
        else:
            self.generator.set_state(state["state"])
