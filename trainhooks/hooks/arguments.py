"""Checks on the arguments of hooks, which often come from a config file."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any, Literal, TypeVar

from trainhooks.errors import UsageError
from trainhooks.formats.manifest import Ranking

T = TypeVar("T")


def whole(value: Any, name: str, *, least: int = 1) -> int:
    """YAML reads ``1e3`` as a float, so a float that is whole counts too."""
    if not _is_number(value) or value != int(value) or value < least:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def optional_whole(value: Any, name: str) -> int | None:
    try:
        return None if value is None else whole(value, name)
    except UsageError as error:
        raise UsageError(f"{error} None (null in YAML) turns it off.") from None


def optional_positive(value: Any, name: str) -> float | None:
    if value is not None and (not _is_number(value) or value <= 0):
        raise UsageError(f"{name} must be a number above 0, not {value!r}. None (null in YAML) turns it off.")
    return None if value is None else float(value)


def flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be true or false, not {value!r}.")
    return value


def resume_mode(value: Any) -> bool | Literal["must"]:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value == "must":
        return "must"
    raise UsageError(f"resume must be true or false, or 'must' to refuse a fresh start, not {value!r}.")


def optional_function(value: T, name: str) -> T:
    if value is not None and (not callable(value) or isinstance(value, type)):
        hint = " In a config, give it a _target_ and _partial_: true." if isinstance(value, Mapping) else ""
        raise UsageError(f"{name} must be a function, or an object that can be called, and {value!r} is not.{hint}")
    return value


def metric_name(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise UsageError(f"metric_key must be the name of a metric, not {value!r}.")
    return value


def ranking(metric_key: Any, rule: Any, keep: Any) -> Ranking:
    metric_name(metric_key)
    if not isinstance(rule, str) or rule.strip().lower() not in ("min", "max"):
        raise UsageError(f"rule must be 'min' or 'max', not {rule!r}.")
    return Ranking(metric_key, rule.strip().lower(), whole(keep, "keep"))


def several(value: Any) -> list[Any]:
    """None is nothing, and a lone value is a list of one."""
    if value is None:
        return []
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def words(value: Any, name: str) -> tuple[str, ...]:
    items = several(value)
    if isinstance(value, Mapping) or not all(isinstance(item, str) for item in items):
        raise UsageError(f"{name} must be a name or a list of names, not {value!r}.")
    return tuple(items)


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
