"""What an object carries outside its own attributes: in its class, among its hooks, or bound into a function."""

from __future__ import annotations

import functools
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from trainhooks.compat.deepspeed_objects import is_managed
from trainhooks.compat.torch_modules import call_hooks
from trainhooks.state.audit import limits

GENERATORS = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)


def class_values(value: object) -> Iterator[tuple[tuple[str, str], Any]]:
    """The numbers and generators that the script's own classes keep for all their instances."""
    kind: type = type(value)
    for name, base in class_attributes(kind).items():
        if name not in limits.ignored(value):
            yield ("class", name), vars(base).get(name)


@functools.lru_cache(maxsize=4096)
def class_attributes(kind: type) -> dict[str, type]:
    """Each with the class that defines it. A flag is left out: on a class it speaks of the process."""
    return {
        name: base
        for base in reversed(kind.__mro__)
        if _is_own(base)
        for name, item in vars(base).items()
        if not name.startswith("__") and (type(item) in (int, float) or issubclass(type(item), GENERATORS))
    }


def own_hooks(module: Module) -> Iterator[tuple[tuple[str, str], Any]]:
    """The script's hooks on this layer. Libraries add and remove theirs as they need them."""
    for stage, hooks in call_hooks(module).items():
        if "hooks" not in limits.ignored(module):
            yield from ((("hooks", f"{stage} {number}"), hook) for number, hook in enumerate(filter(_is_own, hooks)))


def bound_generators(function: Any) -> Iterator[tuple[tuple[str, str], Any]]:
    """Only generators: anything else that a function holds may lead to the whole of the script."""
    kind, held = type(function), dict[Any, Any]()
    if kind in (types.MethodType, types.BuiltinMethodType):
        held = {"self": function.__self__}
    elif kind is functools.partial:
        yield from bound_generators(function.func)
        held = {**dict(enumerate(function.args)), **function.keywords}
    elif kind is types.FunctionType:
        held = dict(enumerate(function.__defaults__ or ()))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            try:
                held[name] = cell.cell_contents
            except ValueError:  # The variable has no value yet.
                continue
    yield from ((("bound", str(name)), item) for name, item in held.items() if issubclass(type(item), GENERATORS))


def parameter_attributes(parameter: torch.nn.Parameter) -> dict[str, Any]:
    """A subclass keeps its own workings there, and libraries their marks under private names."""
    if type(parameter) is not torch.nn.Parameter or not (table := vars(parameter)) or is_managed(parameter):
        return {}
    return {name: item for name, item in table.items() if not name.startswith("_") and name != limits.IGNORE}


def _is_own(code: Any) -> bool:
    """Whether this class, function or callable object is from the script, and not from a package."""
    kind = type(code)
    if kind in (functools.partial, types.MethodType):
        return _is_own(code.func if kind is functools.partial else code.__func__)
    if kind is types.FunctionType:
        return "-packages" not in code.__code__.co_filename and not str(code.__module__).startswith("trainhooks.")
    owner: type = code if issubclass(kind, type) else kind
    reading = limits.reading_of(owner)
    return reading.has_attributes and not (reading.installed or reading.is_service)
