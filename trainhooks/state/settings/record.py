"""What a checkpoint records of the settings in force: the optimizers' groups and the schedulers before any step."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhooks.compat import schedulers
from trainhooks.formats import plain
from trainhooks.formats.trainer_state import StoredState
from trainhooks.state.live import LiveState, label, scope_of
from trainhooks.state.parts.optimizers import plain_optimizer
from trainhooks.state.settings import groups, schedules
from trainhooks.state.settings.groups import Group


@dataclass
class Record:
    """Each mapping is by the name of the optimizer or scheduler. docs/format.md describes the fields."""

    override: list[str] = field(default_factory=list)
    groups: dict[str, list[Group]] = field(default_factory=dict)
    schedulers: dict[str, Any] = field(default_factory=dict)
    unstored: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, live: LiveState, override: list[str]) -> Record:
        states = {name: state_of(live, name) for name in live.schedulers}
        return cls(
            override,
            {name: list(map(groups.recorded, groups_of(live, name))) for name in live.optimizers},
            states,
            {name: schedules.unstored(schedulers.inner(item)) for name, item in live.schedulers.items()},
        )

    def copy(self) -> Record:
        return Record(**plain.map_tensors(vars(self), torch.clone))

    def earlier(self, stored: StoredState) -> Record:
        """The checkpoint's record. For one that has none, this one stands in for all that its state does not tell."""
        if stored.settings:
            return Record(**stored.settings).copy()
        guess = Record()
        for name, state in stored.optimizer.items():
            theirs = map(groups.recorded, state.get("param_groups", ())) if isinstance(state, Mapping) else ()
            guess.groups[name] = [
                groups.rebased(own, {key: groups.bases(other)[key] for key in _telling(own, other)})
                for own, other in zip(self.groups.get(name, ()), theirs, strict=False)
            ]
        for name, state in stored.lr_scheduler.items():
            guess.schedulers[name] = schedules.guessed(self.schedulers.get(name), state)
        return guess


def _telling(own: Group, stored: Group) -> set[str]:
    """The job may have changed any setting as it went, but not the base that a scheduler has noted."""
    return groups.scheduled(stored) & groups.bases(stored).keys() & groups.bases(own).keys()


def state_of(live: LiveState, name: str) -> Any:
    state = plain.encode(live.schedulers[name].state_dict(), label("lr_scheduler", name), scope_of(live))
    return plain.map_tensors(state, torch.clone)


def schedulers_of(live: LiveState, optimizer: str) -> dict[str, Any]:
    """The schedulers that act on this optimizer, without their wrappers."""
    own, found = plain_optimizer(live.optimizers[optimizer]), live.schedulers.items()
    inner = {name: schedulers.inner(item) for name, item in found}
    # One that is part of another steps with it.
    parts = {id(part) for item in inner.values() for part in schedulers.with_parts(item) if part is not item}
    inner = {name: item for name, item in inner.items() if id(item) not in parts}
    return {name: item for name, item in inner.items() if plain_optimizer(getattr(item, "optimizer", None)) is own}


def groups_of(live: LiveState, optimizer: str) -> list[dict[str, Any]]:
    """As its schedulers see them. mmengine's wrapper adds one, whose rate it logs."""
    seen = next((item.optimizer for item in schedulers_of(live, optimizer).values()), live.optimizers[optimizer])
    return list(getattr(seen, "param_groups", ()))
