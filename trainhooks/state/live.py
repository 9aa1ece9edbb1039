"""The live objects of a job, as the inside of the library sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from torch.nn import Module
from torch.optim import Optimizer

from trainhooks.formats.manifest import Progress
from trainhooks.formats.scope import Scope
from trainhooks.formats.trainer_state import SOLE
from trainhooks.ranks import Ranks
from trainhooks.state.frozen_base import FrozenBase
from trainhooks.state.wrappers import Stateful as Stateful
from trainhooks.state.wrappers import as_given, as_part
from trainhooks.tensors.names import Anatomy

if TYPE_CHECKING:
    from trainhooks.compat.deepspeed_engine import ZeroEngine
    from trainhooks.state.audit.audit import Audit
    from trainhooks.state.settings.steering import Settings
    from trainhooks.state.structure.built import Built


class Position(Protocol):
    """Where this rank is in its loop and its data."""

    def state_dict(self) -> dict[str, Any]: ...

    def resume(self, state: dict[str, Any] | None, progress: Progress, *, resharded: bool) -> None: ...


class GradientWatcher(Protocol):
    def are_spent(self, optimizer: Any) -> bool: ...


@dataclass(frozen=True)
class RunParts:
    """What an open ``Run`` adds to the user's objects. Without one, all of it is empty."""

    ranks: Ranks | None = None
    hooks: Mapping[str, Stateful] = field(default_factory=dict)
    position: Position | None = None
    gradients: GradientWatcher | None = None
    audit: Audit | None = None


@dataclass(eq=False)
class LiveState:
    """Every object is under a name and has ``state_dict``. ``config`` has no secrets, and is None if none was given."""

    model: Module
    optimizers: Mapping[str, Any]
    schedulers: Mapping[str, Any]
    components: Mapping[str, Stateful]
    per_rank_components: Mapping[str, Stateful]
    config: dict[str, Any] | None
    run: RunParts = field(default_factory=RunParts)
    base: FrozenBase | None = None
    # Only a ``Run`` knows how the objects were built.
    built: Built | None = None
    settings: Settings | None = None
    # It holds the values of the model's parameters, and the state of their optimizer.
    engine: ZeroEngine | None = None


def label(argument: str, name: str) -> str:
    """How a message names one of the objects, as in ``components['ema']``."""
    return argument if name == SOLE else f"{argument}[{name!r}]"


def stateful_objects(live: LiveState, *, hooks: bool = True) -> dict[str, Stateful]:
    """Every object but the model and the optimizers, by label."""
    sections = {
        "lr_scheduler": live.schedulers,
        "components": live.components,
        "per_rank_components": live.per_rank_components,
        "hooks": live.run.hooks if hooks else {},
    }
    return {label(argument, name): item for argument, items in sections.items() for name, item in items.items()}


def scope_of(live: LiveState, anatomy: Anatomy | None = None) -> Scope:
    """A new scope, for one pass over the job's state."""
    objects = {}
    for name, optimizer in live.optimizers.items():
        # State may refer to the optimizer inside a wrapper such as Accelerate's, or to the wrapper.
        while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
            objects[f"{label('optimizer', name)} in {type(optimizer).__name__}"], optimizer = optimizer, inner
        objects[label("optimizer", name)] = optimizer
    objects |= {name: as_given(item) for name, item in stateful_objects(live).items()}
    return Scope(live.model, objects, as_part, anatomy)
