"""What every adapter needs beside ``Run``."""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from trainhooks import Hook, Run, UsageError

__all__ = ["Attributes", "RunFactory", "scalars", "watched"]


class RunFactory:
    """The user's arguments for a ``Run``, checked at once and kept until the trainer has built its objects.

    The adapter's own components go under ``name``, which the user's must leave free.
    """

    def __init__(self, name: str, directory: str | os.PathLike[str], **arguments: Any) -> None:
        if isinstance(hooks := arguments.get("hooks"), Iterable) and not isinstance(hooks, Mapping):
            arguments["hooks"] = list(hooks)
        # A Run that is never entered touches nothing.
        directory = Run(directory, **{"model": Module(), **arguments}).directory
        self._name, self._arguments = name, {**arguments, "directory": directory}
        for given in (*(arguments.get("components") or ()), *(arguments.get("per_rank_components") or ())):
            if given.partition("/")[0] == name:
                raise UsageError(f"The component name {given!r} is kept for the trainer's own state. Choose another.")

    @property
    def hooks(self) -> list[Hook]:
        """Those that the user gave."""
        hooks = self._arguments.get("hooks") or ()
        return list(hooks.values() if isinstance(hooks, Mapping) else hooks)

    def build(self, shared: Mapping[str, Any], per_rank: Mapping[str, Any] | None = None, **arguments: Any) -> Run:
        """A new ``Run``, with these as further components ``NAME/KEY``. ``arguments`` add to the first, or win."""
        arguments = {**self._arguments, **arguments}
        for argument, parts in (("components", shared), ("per_rank_components", per_rank or {})):
            named = {f"{self._name}/{key}": part for key, part in parts.items()}
            arguments[argument] = {**(arguments.get(argument) or {}), **named}
        return Run(**arguments)


@dataclass(frozen=True)
class Attributes:
    """A component with those attributes of ``holder`` that are data: ``only`` some, or all but those ``left_out``.

    It is for another library's object that has no ``state_dict``, or one that holds functions.
    """

    holder: object
    only: Collection[str] | None = None
    left_out: Collection[str] = ()

    def state_dict(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in vars(self.holder).items()
            if (self.only is None or name in self.only) and name not in self.left_out and _is_data(value)
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        vars(self.holder).update(state)


def _is_data(value: object) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str | int) and _is_data(item) for key, item in value.items())
    if isinstance(value, Iterable) and type(value) in (list, tuple, set, frozenset, deque):
        return all(map(_is_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or type(value) in (bool, int, float, str) or isinstance(value, torch.Tensor)


def watched(objects: Iterable[object]) -> Any:
    """A component that stores nothing itself. It leads the audit to these objects, such as a user's callbacks."""
    named: dict[str, object] = {}
    for item in objects:
        name = type(item).__name__
        while name in named:
            name += "_"
        named[name] = item
    return SimpleNamespace(state_dict=dict, load_state_dict=lambda state: None, **named)


def scalars(values: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """The entries that are one number, with ``prefix`` before each name. A trainer's metrics may be tables too.

    They become floats, but for a tensor on a device, which is copied there so that nothing waits for it.
    """
    return {
        f"{prefix}{name}": _without_waiting(value)
        for name, value in values.items()
        if isinstance(value, Real) or (isinstance(value, torch.Tensor | np.ndarray) and not value.ndim)
    }


def _without_waiting(value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return float(value)
    return float(value.detach()) if value.is_cpu else value.detach().clone()
