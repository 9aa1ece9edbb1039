"""Work on schedulers' encoded states: compare those that two launches built, and make one from another."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from trainhooks.compat import schedulers
from trainhooks.state.settings import groups
from trainhooks.state.settings.groups import Group

_DEPTH = 3
_DERIVED = (*schedulers.BASES, *schedulers.LATEST)
# No step changes these, so even a checkpoint that does not say how its scheduler was built has them.
_CONSTANTS = {
    *("T_max", "T_0", "T_mult", "eta_min", "gamma", "step_size", "milestones", "_milestones", "total_iters", "power"),
    *("total_steps", "_schedule_phases", "start_factor", "end_factor", "factor", "patience", "threshold", "cooldown"),
}


def differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """As ``T_max: 4 -> 8``. A field that only one side has comes from another version of the library."""
    if _is_record(old) and _is_record(new):
        for key in [key for key in new if key in old and key not in _DERIVED]:
            yield from differences(old[key], new[key], f"{path}.{key}".lstrip("."))
    elif isinstance(old, list | tuple) and isinstance(new, list | tuple) and len(old) == len(new):
        for index, (one, other) in enumerate(zip(old, new, strict=True)):
            yield from differences(one, other, f"{path}[{index}]")
    elif not _same(old, new):
        yield f"{path}: {old!r:.60} -> {new!r:.60}"


def merged(current: Any, old: Any, new: Any) -> Any:
    """``current``, but with ``new``'s value wherever the two builds differ."""
    if _is_record(current) and _is_record(old) and _is_record(new):
        return {
            key: merged(current[key], old[key], new[key]) if key in old and key in current else new[key] for key in new
        }
    return new if any(differences(old, new)) else current


def guessed(built: Any, current: Any) -> Any:
    """How the scheduler with the ``current`` state was built, taking ``built`` for all that it does not tell."""
    if _is_record(built) and _is_record(current):
        known = {
            key: current[key] if key in _CONSTANTS else guessed(built[key], current[key])
            for key in built
            if key in current
        }
        return {**built, **known}
    if isinstance(built, list) and isinstance(current, list) and len(built) == len(current):
        return list(map(guessed, built, current))
    return built


def rebased(state: Any, settings: Sequence[Group]) -> Any:
    """The state, and those of the schedulers within it, for groups that have these settings."""
    if isinstance(state, list):
        return [rebased(item, settings) for item in state]
    if not _is_record(state):
        return state
    result, key = {name: rebased(value, settings) for name, value in state.items()}, state.get("param_name", "lr")
    for names, source in ((schedulers.BASES, f"initial_{key}"), (schedulers.LATEST, key)):
        for name in state.keys() & names:
            if isinstance(state[name], list) and len(state[name]) == len(settings):
                result[name] = [
                    groups.like(held, group[source]) if source in group else held
                    for held, group in zip(state[name], settings, strict=True)
                ]
    return result


def unstored(scheduler: Any) -> dict[str, Any]:
    """What shapes the schedule and is in no state: the classes of its parts, and the numbers that functions read."""
    parts = list(schedulers.with_parts(scheduler))
    numbers: dict[str, Any] = {}
    for index, part in enumerate(parts):
        for function in getattr(part, "lr_lambdas", ()):
            numbers |= {f"{index}.{name}" if index else name: value for name, value in _numbers_of(function).items()}
    return {"kind": " ".join(type(part).__name__ for part in parts), "function": numbers}


def _numbers_of(function: Any, depth: int = _DEPTH) -> dict[str, Any]:
    """The function is not called: that could change it, or fail."""
    found: dict[str, Any] = {}
    if isinstance(function, functools.partial):
        found = {**_numbers_of(function.func, depth), "arguments": function.args, **function.keywords}
    elif isinstance(function, types.FunctionType):
        code = function.__code__
        found = {name: function.__globals__[name] for name in code.co_names if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):
                found[name] = cell.cell_contents
        words = [*code.co_names, *(value for value in code.co_consts if isinstance(value, str))]
        latest = dict(found)
        for _ in range(depth):
            found |= (
                latest := {f"{name}.{key}": part for name, held in latest.items() for key, part in _parts(held, words)}
            )
        for name, helper in list(found.items()) if depth else ():
            if isinstance(helper, types.FunctionType) and helper.__globals__ is function.__globals__:
                found |= {f"{name}.{key}": value for key, value in _numbers_of(helper, depth - 1).items()}
        found["defaults"] = function.__defaults__ or ()
    values = {name: groups.plain_value(value) for name, value in found.items() if _is_numeric(value)}
    return {name: value for name, value in values.items() if value != ()}


def _parts(holder: Any, words: Sequence[str]) -> Iterator[tuple[str, Any]]:
    """As in `args.epochs` and `config["epochs"]`."""
    if isinstance(holder, types.ModuleType):
        return
    table = holder if isinstance(holder, Mapping) else getattr(holder, "__dict__", {})
    for word in words:
        # A config may fail to resolve a value.
        with contextlib.suppress(Exception):
            if word in table:
                yield word, table[word]


def _is_numeric(value: Any) -> bool:
    # Text could be a secret, and a long list is data.
    if isinstance(value, list | tuple):
        return len(value) <= 100 and all(map(_is_numeric, value))
    return (
        not isinstance(value, torch.Tensor | str)
        and groups.is_plain(value)
        and isinstance(groups.plain_value(value), int | float)
    )


def _is_record(value: Any) -> bool:
    return isinstance(value, Mapping) and bool(value) and all(isinstance(key, str) for key in value)


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, torch.Tensor) or isinstance(new, torch.Tensor):
        old, new = (value.tolist() if isinstance(value, torch.Tensor) else value for value in (old, new))
    try:
        return bool(old == new) or repr(old) == repr(new)
    except RuntimeError:
        # Containers of tensors.
        return repr(old) == repr(new)
