"""Store the attributes of another library's object, where it has no ``state_dict`` or one that holds functions."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch


@dataclass(frozen=True)
class Attributes:
    """A component with those attributes of ``holder`` that are data: ``only`` some, or all but those ``left_out``."""

    holder: object
    only: Collection[str] | None = None
    left_out: Collection[str] = ()

    def state_dict(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self.holder).items()
            if (self.only is None or name in self.only) and name not in self.left_out and is_data(value)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self.holder).update(state)


def is_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str | int) and is_data(item) for key, item in value.items())
    if isinstance(value, list | tuple) and type(value) in (list, tuple):
        return all(map(is_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, torch.Tensor)


def scalars(values: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """The entries that are one number. A library's metrics may also be matrices, tables or text."""
    return {
        f"{prefix}{name}": float(value)
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, torch.Tensor | np.ndarray) and not value.ndim)
    }
