"""The records that stand for NumPy values and for the built-in types that torch's safe loader does not read."""

from __future__ import annotations

import io
from collections import defaultdict, deque
from collections.abc import Callable
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

_FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}


def take_apart(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The kind and the fields of the record for ``value``, or None if it is of no such type."""
    kind = type(value)
    if name := array_kind(value):
        return name, {"dtype": value.dtype.str, "shape": list(value.shape), "data": byte_tensor(value.tobytes())}
    if kind in (bytes, bytearray, io.BytesIO):
        return kind.__name__, {"data": byte_tensor(value.getvalue() if kind is io.BytesIO else value)}
    if kind in (set, frozenset):
        return kind.__name__, {"items": sorted(value, key=repr)}
    if kind is deque:
        return "deque", {"items": list(value), "maxlen": value.maxlen}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return "defaultdict", {"factory": value.default_factory.__name__, "items": dict(value)}
    if kind is range:
        return "range", {"items": [value.start, value.stop, value.step]}
    if kind is int:
        return "int", {"hex": hex(value)}
    if isinstance(value, PurePath):
        return "path", {"text": str(value)}
    return None


def array_kind(value: Any) -> str | None:
    """The kind of the record for a NumPy value that is stored as its bytes."""
    is_scalar = isinstance(value, np.generic) and not isinstance(value, (np.float64, np.str_))
    if not (is_scalar or type(value) is np.ndarray) or value.dtype.kind in "OVT":
        return None
    return "numpy_scalar" if is_scalar else "ndarray"


def byte_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())


def _bytes(record: dict[str, Any]) -> bytes:
    if not record["data"].is_contiguous():
        raise ValueError("a few bytes stand for any number of them")
    return bytes(record["data"].numpy().tobytes())


def _array(record: dict[str, Any]) -> Any:
    return np.frombuffer(bytearray(_bytes(record)), dtype=np.dtype(record["dtype"])).reshape(record["shape"])


BUILDERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "ndarray": _array,
    "numpy_scalar": lambda record: _array(record)[()],
    "bytes": _bytes,
    "bytearray": lambda record: bytearray(_bytes(record)),
    "BytesIO": lambda record: io.BytesIO(_bytes(record)),
    "set": lambda record: set(record["items"]),
    "frozenset": lambda record: frozenset(record["items"]),
    "deque": lambda record: deque(record["items"], record["maxlen"]),
    "defaultdict": lambda record: defaultdict(_FACTORIES[record["factory"]], record["items"]),
    "range": lambda record: range(*record["items"]),
    "int": lambda record: int(record["hex"], 16),
    "path": lambda record: Path(record["text"]),
}
