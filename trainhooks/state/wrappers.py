"""Give ``state_dict`` and ``load_state_dict`` to the plain things that may be components."""

from __future__ import annotations

import argparse
import random
import types
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Protocol

import numpy as np
import torch

from trainhooks.errors import UsageError

_GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


class Stateful(Protocol):
    def state_dict(self) -> Any: ...

    def load_state_dict(self, state: Any, /) -> Any: ...


def as_stateful(value: Any, name: str) -> Stateful:
    if (stateful := as_part(value)) is not None:
        return stateful
    if isinstance(value, torch.Tensor):
        return TensorState(value)
    if "components" in name.partition("[")[0]:
        if isinstance(value, (dict, list, set, deque, np.ndarray)):
            return ContainerState(value)
        if isinstance(value, _NAMESPACES) or (is_dataclass(value) and not isinstance(value, type)):
            return AttributeState(value)
    raise UsageError(f"{name} is a {type(value).__name__}, which lacks state_dict() or load_state_dict().")


def as_part(value: Any) -> Stateful | None:
    """What saves and loads this value in place, if it is a random generator or has the two methods itself."""
    if isinstance(value, _GENERATORS):
        return GeneratorState(value)
    has_methods = all(callable(getattr(value, method, None)) for method in ("state_dict", "load_state_dict"))
    return value if has_methods and not isinstance(value, type) else None


def as_given(stateful: Stateful) -> Any:
    """The object that the user passed."""
    if isinstance(stateful, (ContainerState, AttributeState)):
        return stateful.container
    return stateful.generator if isinstance(stateful, GeneratorState) else stateful


@dataclass(frozen=True)
class ContainerState:
    """Lets a dict, a list, a set, a deque or a NumPy array be a component."""

    container: Any

    def state_dict(self) -> Any:
        if isinstance(self.container, np.ndarray):
            return self.container.view()
        kind = next((kind for kind in (dict, set) if isinstance(self.container, kind)), list)
        return kind(self.container)

    def load_state_dict(self, state: Any) -> None:
        if type(state) is not type(self.state_dict()):
            raise ValueError(f"it is a {type(self.container).__name__}, and the stored one a {type(state).__name__}")
        if isinstance(state, np.ndarray):
            held, stored = (f"{array.dtype} of shape {array.shape}" for array in (self.container, state))
            if held != stored:
                raise ValueError(f"it is {held}, and the stored one {stored}")
            self.container[...] = state
            return
        self.container.clear()
        if isinstance(state, list):
            self.container.extend(state)
        else:
            self.container.update(state)


@dataclass(frozen=True)
class AttributeState:
    """Lets a dataclass or a namespace be a component. It is filled in place, so its class need not be declared."""

    container: Any

    def state_dict(self) -> dict[str, Any]:
        names = [*self._fields(), *getattr(self.container, "__dict__", ())]
        return {name: getattr(self.container, name) for name in names if hasattr(self.container, name)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # These two get past a frozen dataclass. A field that the class has gained keeps its value.
        for name in self.state_dict().keys() - state.keys() - set(self._fields()):
            object.__delattr__(self.container, name)
        for name, value in state.items():
            object.__setattr__(self.container, name, value)

    def _fields(self) -> list[str]:
        return [field.name for field in fields(self.container)] if is_dataclass(self.container) else []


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
