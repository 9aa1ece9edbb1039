"""The live objects of a job, as the inside of the library sees them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

from torch.nn import Module

from trainhooks.formats.manifest import Progress
from trainhooks.formats.trainer_state import SOLE
from trainhooks.ranks import Ranks
from trainhooks.state.frozen_base import FrozenBase

if TYPE_CHECKING:
    from trainhooks.state.audit.audit import Audit


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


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


def label(argument: str, name: str) -> str:
    """How a message names one of the objects, as in ``components['ema']``."""
    return argument if name == SOLE else f"{argument}[{name!r}]"
