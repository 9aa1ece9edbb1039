"""A parameter group's settings, as plain values. A scheduler keeps the base of one under ``initial_`` and its key."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch

Group = dict[str, Any]

# What one-cycle and SWA schedulers put into the groups.
RATE_LIMITS = ("max_lr", "min_lr")
OF_THE_SCHEDULE = (*RATE_LIMITS, "max_momentum", "base_momentum", "swa_lr")
_INITIAL = "initial_"
_NOT_PLAIN = object()


def recorded(group: Mapping[str, Any]) -> Group:
    values = {key: plain_value(value) for key, value in group.items() if key not in ("params", "param_names")}
    return {key: value for key, value in values.items() if value is not _NOT_PLAIN}


def plain_value(value: Any) -> Any:
    if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and value.numel() == 1):
        return value.item()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Sequence) and not isinstance(value, str):
        items = tuple(map(plain_value, value))
        return _NOT_PLAIN if any(item is _NOT_PLAIN for item in items) else items
    return _NOT_PLAIN


def is_plain(value: Any) -> bool:
    return plain_value(value) is not _NOT_PLAIN


def bases(group: Group) -> Group:
    """Each setting as the user gave it, before any scheduler's first step."""
    left_out = {*(_INITIAL + key for key in group), *_cycled(group)}
    return {key: group.get(_INITIAL + key, value) for key, value in group.items() if key not in left_out}


def scheduled(group: Group) -> set[str]:
    """The keys that a scheduler reads or writes."""
    with_base = [key for key in group if _INITIAL + key in group]
    return {*with_base, *(_INITIAL + key for key in with_base), *_cycled(group), *(group.keys() & OF_THE_SCHEDULE)}


def rebased(group: Group, values: Mapping[str, Any]) -> Group:
    """The group with other base values. A scheduled setting keeps its ratio to its base."""
    result = dict(group)
    for key, value in values.items():
        if (base := group.get(_INITIAL + key)) is None:
            result[key] = value
        elif base != value:
            result[key] = value if group[key] == base or not base else value * (group[key] / base)
            result[_INITIAL + key] = value
    return result


def assign(group: MutableMapping[str, Any], key: str, value: Any) -> None:
    """A tensor keeps its address, which a captured graph may hold."""
    if isinstance(held := group.get(key), torch.Tensor):
        held.detach().fill_(value)
    else:
        group[key] = like(held, value)


def like(held: Any, value: Any) -> Any:
    if isinstance(held, tuple | list) and isinstance(value, tuple) and len(held) == len(value):
        return type(held)(map(like, held, value))
    return torch.full_like(held, value) if isinstance(held, torch.Tensor) else value


def _cycled(group: Group) -> set[str]:
    """Where a scheduler writes the momentum without keeping a base for that key."""
    is_cycled = "max_momentum" in group or "initial_momentum" in group
    return {key for key in ("momentum", "betas") if is_cycled and key in group and _INITIAL + key not in group}
