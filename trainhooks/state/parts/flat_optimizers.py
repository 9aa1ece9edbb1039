"""An optimizer over FSDP1's flat parameters, stored as that of the same model under FSDP2 or DDP would be."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn import Module

from trainhooks.compat import fsdp1
from trainhooks.errors import UsageError
from trainhooks.tensors.names import path_unwrapper, rename_owner


def is_flat(optimizer: Any) -> bool:
    return any(fsdp1.is_flattened(value) for value in _parameters(optimizer))


@dataclass(frozen=True)
class Unflattened:
    """Shows a flat ``optimizer`` with the model's own parameters in its groups. Its methods are collectives."""

    model: Module
    optimizer: Any

    def __post_init__(self) -> None:
        if not fsdp1.wrappers(self.model) or not set(_parameters(self.optimizer)) <= set(self.model.parameters()):
            raise UsageError(
                "An optimizer over FSDP1's parameters may hold only those of the model, and the model must be given "
                "with its FullyShardedDataParallel wrapper. Use a second optimizer for any other parameters."
            )

    def state_dict(self) -> dict[str, Any]:
        """With the parameters numbered, as torch's optimizers have them."""
        state = fsdp1.optimizer_state(self.model, self.optimizer, self.optimizer.state_dict())
        names = [name for group in state["param_groups"] for name in group["params"]]
        return _rekeyed(state, {name: number for number, name in enumerate(names)})

    def local_state(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """What the optimizer itself can load, from a ``state_dict`` whose parameters are in the live order."""
        numbers = [number for group in stored["param_groups"] for number in group["params"]]
        names = [name for group in self._groups() for name in group["params"]]
        by_name = _rekeyed(stored, dict(zip(numbers, names, strict=True)))
        return fsdp1.local_optimizer_state(self.model, self.optimizer, by_name)

    def outline(self, weights: Mapping[str, Any]) -> Outline:
        """``weights`` is the model's state dict."""
        rename, groups = path_unwrapper(self.model), self._groups()
        named = [{(own := rename_owner(name, rename)): weights[own] for name in group["params"]} for group in groups]
        return Outline(
            self.optimizer,
            self.optimizer.defaults,
            [{**group, "params": list(part.values())} for group, part in zip(groups, named, strict=True)],
            {name: value for part in named for name, value in part.items()},
        )

    def _groups(self) -> list[dict[str, Any]]:
        empty = {"state": {}, "param_groups": self.optimizer.state_dict()["param_groups"]}
        groups: list[dict[str, Any]] = fsdp1.optimizer_state(self.model, self.optimizer, empty)["param_groups"]
        return groups


@dataclass(frozen=True)
class Outline:
    """Stands in for the optimizer where stored state is compared with its parameters, and sharded as they are."""

    optimizer: Any
    defaults: Mapping[str, Any]
    param_groups: list[dict[str, Any]]
    parameters: dict[str, torch.Tensor]


def outlines(model: Module, optimizers: Mapping[str, Any], weights: Mapping[str, Any]) -> dict[str, Outline]:
    return {name: Unflattened(model, item).outline(weights) for name, item in optimizers.items() if is_flat(item)}


def _parameters(optimizer: Any) -> list[torch.Tensor]:
    return [value for group in getattr(optimizer, "param_groups", ()) for value in group["params"]]


def _rekeyed(state: Mapping[str, Any], keys: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        "state": {keys.get(key, key): dict(value) for key, value in state["state"].items()},
        "param_groups": [
            {**group, "params": [keys[key] for key in group["params"]]} for group in state["param_groups"]
        ],
    }
