"""The journal's files and the kinds of line in them. docs/format.md describes both.

Each launch writes files of its own and changes no other's. So nothing is ever rewound on disk: a launch says where it
took over, and a reader leaves out what came after that.
"""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal

from trainhooks import storage
from trainhooks.formats import bounded_json

FOLDER = "journal"
EVENT_START = b'{"event":'
COUNTERS = ("step", "epoch")

_NAME = re.compile(r"launch_(\d{1,9})_(\d{1,9})\.jsonl")
_MAX_DEPTH = 128
_MAX_NUMBER = 1 << 63
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode

Row = dict[str, Any]
Ending = Literal["preempted", "finished", "failed"]


@dataclass(frozen=True)
class Launched:
    """A launch's first line. Its history is that of launch ``continues`` up to ``step`` and ``epoch``, then its own."""

    time: float
    step: int
    epoch: int
    run: str
    launch: int
    continues: int | None = None
    resumed_from: str | None = None
    parent: str | None = None
    rollback: str | None = None
    host: str = ""
    world_size: int = 1
    config: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Saved:
    time: float
    step: int
    epoch: int
    name: str
    reasons: tuple[str, ...] = ()


@dataclass(frozen=True)
class Beat:
    """Ends every write: all rows up to its counters stand before it. The last has an ``ending``, barring a kill."""

    time: float
    step: int
    epoch: int
    resuming_seconds: float = 0.0
    saving_seconds: float = 0.0
    saves: int = 0
    ending: Ending | None = None
    cause: str | None = None


Event = Launched | Saved | Beat
_KINDS: dict[str, type[Event]] = {"launch": Launched, "save": Saved, "beat": Beat}
_NAMES = {kind: name for name, kind in _KINDS.items()}
# By the annotations above. A field of another type shows damage.
_TYPES: dict[str, Any] = {
    "float": float | int,
    "int": int,
    "str": str,
    "int | None": int | None,
    "str | None": str | None,
    "Ending | None": str | None,
    "tuple[str, ...]": list,
    "Mapping[str, Any] | None": dict | None,
}


def path_of(directory: str, launch: int, part: int) -> str:
    return storage.join(directory, FOLDER, f"launch_{launch:04d}_{part:04d}.jsonl")


def paths_by_launch(directory: str) -> dict[int, list[str]]:
    """Both in order."""
    folder = storage.join(directory, FOLDER)
    names = storage.names(folder) if storage.kind(folder) == "folder" else []
    paths: dict[int, list[str]] = {}
    for launch, _, name in sorted((int(m[1]), int(m[2]), m[0]) for m in map(_NAME.fullmatch, names) if m):
        paths.setdefault(launch, []).append(storage.join(folder, name))
    return paths


def are_in_a_row(paths: Sequence[str]) -> bool:
    """Whether none of a launch's files is missing before its last."""
    return paths[-1].endswith(f"_{len(paths) - 1:04d}.jsonl")


def row_of(step: int, epoch: int, metrics: Mapping[str, float]) -> Row:
    if "step" in metrics or "epoch" in metrics:
        metrics = {f"metric/{key}" if key in COUNTERS else key: value for key, value in metrics.items()}
    return {"step": step, "epoch": epoch, **metrics}


def encode(*lines: Row | Event) -> bytes:
    values = [line if isinstance(line, dict) else {"event": _NAMES[type(line)], **vars(line)} for line in lines]
    texts: list[str] = []
    for is_row, group in itertools.groupby(values, lambda value: next(iter(value)) == "step"):
        alike = list(group)
        # One call for many rows is several times quicker. Rows are flat, and a quote within a name is escaped.
        texts += [_encode(alike)[1:-1].replace('},{"step":', '}\n{"step":')] if is_row else map(_encode, alike)
    return "".join(f"{text}\n" for text in texts).encode()


def decode_event(line: bytes) -> Event | None:
    """None for a kind that a later version has added. Raises ``FormatError`` or ``ValueError`` for damage."""
    values = bounded_json.parse(line, "the line", _MAX_DEPTH)
    if (kind := _KINDS.get(str(values.get("event")))) is None:
        return None
    known = {field.name: _TYPES[str(field.type)] for field in fields(kind) if field.name in values}
    if not all(isinstance(values[name], expected) for name, expected in known.items()):
        raise ValueError("a field has the wrong type")
    if not all(abs(values[name]) < _MAX_NUMBER for name in known if isinstance(values[name], int | float)):
        raise ValueError("a number is out of range")
    given: dict[str, Any] = {name: tuple(values[name]) if known[name] is list else values[name] for name in known}
    try:
        return kind(**given)
    except TypeError as error:
        raise ValueError("a field is missing") from error
