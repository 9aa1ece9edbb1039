"""Pieces of messages: counts, sizes, text that is safe on a terminal, and the names of arguments."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any

_in_shell = ContextVar("in_shell", default=False)


@contextlib.contextmanager
def for_the_shell() -> Iterator[None]:
    """Within this block, messages name a command's flags instead of Python arguments."""
    token = _in_shell.set(True)
    try:
        yield
    finally:
        _in_shell.reset(token)


def either(*, python: str, shell: str) -> str:
    return shell if _in_shell.get() else python


def argument(name: str, value: str | bool | None = None) -> str:
    """An argument as the reader would type it: ``pick='best'`` in Python, and ``--pick best`` in the shell."""
    flag = f"--{name.replace('_', '-')}" + (f" {value}" if isinstance(value, str) else "")
    return either(python=f"{name}={'' if value is None else repr(value)}", shell=flag)


def size_text(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} TB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def flattened(config: Mapping[str, Any], above: str = "") -> dict[str, Any]:
    """A config's values under dotted keys, as a user would type them."""
    flat: dict[str, Any] = {}
    for name, value in config.items():
        flat |= flattened(value, f"{above}{name}.") if isinstance(value, Mapping) else {f"{above}{name}": value}
    return flat


def duration_text(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length:.0f} {unit}"
    return f"{max(seconds, 0):.0f} s"


def printable_lines(text: str, indent: str = "") -> str:
    """As ``printable``, for each line. Indenting all but the first keeps them from passing for other messages."""
    return f"\n{indent}".join(map(printable, text.split("\n")))


def printable(text: object) -> str:
    """One line, with control and direction-changing characters spelt out."""
    line = str(text)
    if not line.isprintable():
        line = "".join(letter if letter.isprintable() else letter.encode("unicode_escape").decode() for letter in line)
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return line.encode(encoding, "backslashreplace").decode(encoding)
