"""Give ``state_dict`` and ``load_state_dict`` to the plain things that may be components."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from trainhooks.errors import UsageError
from trainhooks.state.live import Stateful


def as_stateful(value: Any, name: str) -> Stateful:
    if isinstance(value, (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)):
        return GeneratorState(value)
    if isinstance(value, torch.Tensor):
        return TensorState(value)
    if not all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict")):
        raise UsageError(f"{name} is a {type(value).__name__}, which lacks state_dict() or load_state_dict().")
    stateful: Stateful = value
    return stateful


@dataclass(frozen=True)
class TensorState:
    """Lets a bare tensor be a component."""

    tensor: torch.Tensor

    def state_dict(self) -> torch.Tensor:
        return self.tensor.detach()

    def load_state_dict(self, state: torch.Tensor) -> None:
        if state.shape != self.tensor.shape:
            raise ValueError(f"its shape is {tuple(self.tensor.shape)}, and the stored one's is {tuple(state.shape)}")
        self.tensor.detach().copy_(state)


@dataclass(frozen=True)
class GeneratorState:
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
