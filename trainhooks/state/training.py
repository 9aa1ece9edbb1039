"""``TrainingState``: the objects that make up a job's state, as the user gives them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from torch.nn import Module

from trainhooks.errors import UsageError
from trainhooks.formats.manifest import Progress
from trainhooks.formats.trainer_state import SOLE
from trainhooks.state.live import LiveState, Stateful, label
from trainhooks.state.public_config import public_config
from trainhooks.state.stage_lists import as_model
from trainhooks.state.wrappers import as_stateful


@dataclass(eq=False)
class TrainingState:
    """What a processor saves and loads, given as to ``Run``. A load sets ``progress`` and ``metrics``."""

    model: Module
    """The model, with or without wrappers such as DDP. A list of a rank's pipeline stages is made into one."""
    optimizer: Any = None
    """An optimizer, or a mapping from names to optimizers."""
    lr_scheduler: Any = None
    """A scheduler, or a mapping from names to schedulers."""
    _: KW_ONLY
    components: Mapping[str, Any] | None = None
    """Other objects to save, by name. They are the same on all ranks."""
    per_rank_components: Mapping[str, Any] | None = None
    """Objects that are stored for each rank, by name."""
    config: Any = None
    """The job's settings, which are stored without their secrets."""
    progress: Progress = field(default_factory=Progress)
    """The counts that a save records and a load sets."""
    metrics: Mapping[str, Any] = field(default_factory=dict)
    """The numbers that a save records and a load sets."""

    def __post_init__(self) -> None:
        self.model = as_model(self.model)
        live_state(self)


# A processor's public methods get only the TrainingState. This finds the inside's record that goes with it.
_LIVE: weakref.WeakKeyDictionary[TrainingState, LiveState] = weakref.WeakKeyDictionary()


def live_state(state: TrainingState) -> LiveState:
    """The inside's record of these objects, which is checked and made once."""
    if not isinstance(state, TrainingState):
        raise UsageError(f"Expected a TrainingState(model, optimizer, ...), not a {type(state).__name__}.")
    if state not in _LIVE:
        _LIVE[state] = _checked(state)
    if _LIVE[state].engine is None:
        _LIVE[state].model = state.model
    return _LIVE[state]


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


def _checked(state: TrainingState) -> LiveState:
    if not isinstance(state.model, Module):
        raise UsageError(f"model must be a torch.nn.Module, not a {type(state.model).__name__}.")
    live = LiveState(
        state.model,
        _named(state.optimizer, "optimizer", sole=True),
        _named(state.lr_scheduler, "lr_scheduler", sole=True),
        _named(state.components, "components"),
        _named(state.per_rank_components, "per_rank_components"),
        None if state.config is None else public_config(state.config, report=True),
    )
    return live


def _named(given: Any, argument: str, *, sole: bool = False) -> dict[str, Stateful]:
    if given is None:
        return {}
    if not isinstance(given, Mapping):
        if not sole or isinstance(given, (list, tuple)):
            raise UsageError(
                f"{argument} must map names to objects, as in {{'name': ...}}; got {type(given).__name__}."
            )
        return {SOLE: as_stateful(given, argument)}
    for name in given:
        if not isinstance(name, str) or not name:
            raise UsageError(f"The names in {argument} must be non-empty strings, not {name!r}.")
    return {name: as_stateful(value, label(argument, name)) for name, value in given.items()}
