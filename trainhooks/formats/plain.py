"""Nested state as tensors and plain values, which ``torch.load(weights_only=True)`` accepts, and back."""

from __future__ import annotations

import io
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch

from trainhooks.compat.torch_modules import metadata_of, set_metadata
from trainhooks.errors import FormatError, UsageError

TAG = "__trainhooks__"
MAX_DEPTH = 100

_ATOMS = frozenset({type(None), bool, float, complex, str, torch.dtype, torch.device, torch.Size})
_LEAVES = _ATOMS | {int}
_MAX_INT_BITS = 2000  # The safe unpickler reads integers of up to 255 bytes.
_SUB_BYTE = {getattr(torch, f"{kind}{bits}", None) for kind in ("int", "uint") for bits in range(1, 8)}
_FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}

KeyPath = tuple[object, ...]


def encode(tree: Any, name: str) -> Any:
    """A copy of ``tree`` that shares only its tensors. What cannot be loaded safely is refused by its key path."""
    return _encode(tree, (name,))


def decode(tree: Any) -> Any:
    """Give back the NumPy values, deques and the like that ``encode`` replaced."""
    try:
        return _decode(tree, {})
    except RecursionError:
        raise FormatError("A stored value is nested too deeply to read, or contains itself. Check the file.") from None


def _decode(tree: Any, done: dict[int, Any]) -> Any:
    if type(tree) not in (list, tuple) and not isinstance(tree, dict):
        return tree
    # A pickle of a few bytes can hold one container in billions of places, so each is decoded once.
    if id(tree) not in done:
        if isinstance(tree, dict):
            decoded = _like(tree, {key: _decode(value, done) for key, value in tree.items()})
            done[id(tree)] = _revive(decoded) if TAG in decoded else decoded
        else:
            done[id(tree)] = type(tree)([_decode(item, done) for item in tree])
    return done[id(tree)]


def _revive(record: dict[str, Any]) -> Any:
    kind = record[TAG] if isinstance(record[TAG], str) else "unknown"
    try:
        # A range as the items of a set would take any amount of memory.
        if not isinstance(record.get("items", []), list | dict):
            raise TypeError("its items are not a list")
        return _DECODERS[kind](record)
    except MemoryError:
        raise
    except Exception as error:
        raise FormatError(f"A stored value of kind {kind!r} cannot be read: {error!r}.") from error


def map_tensors(tree: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of an encoded tree with ``function`` applied to each tensor, in a fixed order."""
    # Exact types first: this runs over every leaf within a save's stall.
    if type(tree) in _LEAVES:
        return tree
    if type(tree) is torch.Tensor:
        return function(tree)
    if isinstance(tree, dict):
        return _like(tree, {key: map_tensors(value, function) for key, value in tree.items()})
    if type(tree) in (list, tuple):
        return type(tree)([map_tensors(item, function) for item in tree])
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(tree, dict) or type(tree) in (list, tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, (*path, key))
    else:
        yield path, tree


def describe(path: KeyPath) -> str:
    return f"{path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


def _like(original: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    if type(original) is dict:
        return items
    result = Counter(items) if isinstance(original, Counter) else OrderedDict(items)
    return set_metadata(result, metadata_of(original))


def _encode(value: Any, path: KeyPath) -> Any:
    kind = type(value)
    if kind in _ATOMS or (kind is int and value.bit_length() < _MAX_INT_BITS):
        return value
    if isinstance(value, torch.Tensor):
        return _encode_tensor(value, path)
    if len(path) > MAX_DEPTH:
        raise _refusal(path[:4], f"is nested more than {MAX_DEPTH} deep, or contains itself")
    if kind in (dict, OrderedDict, Counter):
        return _like(value, _encode_items(value, path))
    if kind in (list, tuple):
        return kind([_encode(item, (*path, index)) for index, item in enumerate(value)])
    if isinstance(value, (np.ndarray, np.generic)):
        return _encode_numpy(value, path)
    return _encode_other(value, path)


def _encode_items(mapping: Mapping[Any, Any], path: KeyPath) -> dict[Any, Any]:
    if TAG in mapping:
        raise _refusal(path, f"uses the reserved key {TAG!r}")
    return {
        key if type(key) is str else _encode_key(key, path): _encode(value, (*path, key))
        for key, value in mapping.items()
    }


def _encode_key(key: Any, path: KeyPath) -> Any:
    if isinstance(key, np.generic):
        key = key.item()
    if type(key) is tuple:
        return tuple(_encode_key(part, path) for part in key)
    if type(key) in _ATOMS or (type(key) is int and key.bit_length() < _MAX_INT_BITS):
        return key
    raise _refusal(path, f"has a key of type {type(key).__qualname__}")


def _encode_tensor(tensor: torch.Tensor, path: KeyPath) -> torch.Tensor:
    kind = type(tensor)
    if kind is not torch.Tensor and kind is not torch.nn.Parameter:
        if torch.nn.parameter.is_lazy(tensor):
            raise _refusal(path, "belongs to a lazy module that has not run yet", "Run one forward pass first.")
        if kind.__name__ != "DTensor" and kind not in torch.serialization.get_safe_globals():
            raise _refusal(path, f"is a {kind.__qualname__}, a tensor subclass that torch does not load safely")
    if tensor.is_meta or tensor.is_nested:
        raise _refusal(path, "is a meta or nested tensor")
    if tensor.dtype in _SUB_BYTE:
        raise _refusal(path, f"has dtype {tensor.dtype}, which torch cannot store", "Store a uint8 view of it.")
    if tensor.requires_grad or kind is torch.nn.Parameter or (kind is torch.Tensor and tensor.__dict__):
        tensor = tensor.detach()
    return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def _encode_numpy(value: Any, path: KeyPath) -> Any:
    # These two are subclasses of float and str, and behave as those do.
    if isinstance(value, (np.float64, np.str_)):
        return value.item()
    if value.dtype.kind in "OVT" or (isinstance(value, np.ndarray) and type(value) is not np.ndarray):
        raise _refusal(path, f"is a NumPy {type(value).__name__} of {value.dtype}")
    return {
        TAG: "ndarray" if isinstance(value, np.ndarray) else "numpy_scalar",
        "dtype": value.dtype.str,
        "shape": list(value.shape),
        "data": _byte_tensor(value.tobytes()),
    }


def _encode_other(value: Any, path: KeyPath) -> Any:
    kind = type(value)
    if kind in (bytes, bytearray, io.BytesIO):
        return {TAG: kind.__name__, "data": _byte_tensor(value.getvalue() if kind is io.BytesIO else value)}
    if kind in (set, frozenset):
        return {TAG: kind.__name__, "items": _encode(sorted(value, key=repr), path)}
    if kind is deque:
        return {TAG: "deque", "items": _encode(list(value), path), "maxlen": value.maxlen}
    if kind is defaultdict and value.default_factory in _FACTORIES.values():
        return {TAG: "defaultdict", "factory": value.default_factory.__name__, "items": _encode_items(value, path)}
    if kind is range:
        return {TAG: "range", "items": [value.start, value.stop, value.step]}
    if kind is int:
        return {TAG: "int", "hex": hex(value)}
    if isinstance(value, PurePath):
        return {TAG: "path", "text": str(value)}
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        return _encode(omegaconf.OmegaConf.to_container(value, resolve=True), path)
    raise _refusal(path, f"is a {kind.__module__}.{kind.__qualname__}, which could only be loaded by running code")


def _byte_tensor(data: bytes) -> torch.Tensor:
    return torch.from_numpy(np.frombuffer(data, dtype=np.uint8).copy())


def _bytes(record: dict[str, Any]) -> bytes:
    return bytes(record["data"].numpy().tobytes())


def _array(record: dict[str, Any]) -> Any:
    return np.frombuffer(bytearray(_bytes(record)), dtype=np.dtype(record["dtype"])).reshape(record["shape"])


def _refusal(
    path: KeyPath, problem: str, remedy: str = "Have state_dict() return tensors, numbers, strings, lists and dicts."
) -> UsageError:
    return UsageError(f"Cannot save {describe(path)}: it {problem}. {remedy}")


_DECODERS: dict[str, Callable[[dict[str, Any]], Any]] = {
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
