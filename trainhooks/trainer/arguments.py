"""Check the trainer's settings, which may come from a command line."""

from __future__ import annotations

from typing import Any

from trainhooks import UsageError


def count(name: str, value: Any, least: int = 1) -> int:
    if type(value) not in (int, float) or value < least or value % 1 != 0:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def choice(name: str, value: object, *choices: str) -> str:
    if (chosen := str(value).strip().lower()) not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return chosen


def optional_count(name: str, value: Any, least: int = 1) -> int | None:
    return None if value is None else count(name, value, least)
