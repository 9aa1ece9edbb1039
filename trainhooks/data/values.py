"""Read and set the attributes of one part of a data pipeline, telling plain data from caches and handles."""

import copy
from collections import Counter, defaultdict, deque
from collections.abc import Mapping, Sized
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import xxhash

from trainhooks.data import batch_sample, carried, pipeline
from trainhooks.formats import plain

MAX_ITEMS = 1024
MAX_ELEMENTS = 65536

_ATOMS = (type(None), bool, int, float, str)


@dataclass(frozen=True)
class Reading:
    """One attribute at one moment."""

    holder: object
    name: str
    value: Any
    # Only plain data has these two.
    fingerprint: str | None
    copy: Any
    length: int | None


def read(holder: object, name: str, value: Any) -> Reading:
    if carried.generator_kind(value):
        return Reading(holder, name, value, "generator", carried.pack_generator(value), None)
    hashed = xxhash.xxh3_64()
    if _hash_if_plain(value, hashed, MAX_ITEMS) < 0:
        is_container = isinstance(value, dict | list | set | deque) and isinstance(value, Sized)
        return Reading(holder, name, value, None, None, len(value) if is_container else None)
    if isinstance(value, torch.Tensor):
        copied = value.detach().clone()  # A deep copy of a view would copy all that it is a view of.
    else:
        copied = value if type(value) in _ATOMS else copy.deepcopy(value)
    return Reading(holder, name, value, hashed.hexdigest(), copied, None)


def to_stored(reading: Reading, *, in_place: bool) -> dict[str, Any]:
    """`in_place` says that the job changed the object itself, which others may refer to as well."""
    return {"fingerprint": reading.fingerprint, "value": reading.copy, "in_place": in_place}


def write(holder: object, name: str, stored: Mapping[str, Any]) -> None:
    live, value = pipeline.attributes(holder).get(name), copy.deepcopy(stored["value"])
    if stored["fingerprint"] == "generator":
        _set(holder, name, carried.unpack_generator(value, live))
    elif name in vars(holder) and read(holder, name, live).fingerprint == stored["fingerprint"]:
        return
    elif not (stored["in_place"] and type(live) is type(value) and _refill(live, value)):
        _set(holder, name, value)


def probe(value: Any) -> list[Any] | None:
    """Return a few items of a list or an array that is too large to copy, to see later whether they have moved."""
    if type(value) is list:
        return value[:: len(value) // 64 + 1]
    if batch_sample.is_dense(value) and value.ndim:
        return list(batch_sample.spread(value).tolist())
    return None


def was_overwritten(value: Any, before: list[Any]) -> bool:
    """Tell whether items gave way to others. Empty places that were filled are a cache, and do not count."""
    after = probe(value) or []
    if type(value) is list:
        return any(
            old is not None and new is not None and old is not new for old, new in zip(before, after, strict=False)
        )
    return any(old not in (0, -1, new) and old == old for old, new in zip(before, after, strict=False))


def was_reordered(before: Reading, after: Reading) -> bool:
    if before.value is not after.value or before.fingerprint == after.fingerprint:
        return False
    old, new = (item.tolist() if batch_sample.is_dense(item) else item for item in (before.copy, after.copy))
    return type(old) is list and type(new) is list and sorted(map(repr, old)) == sorted(map(repr, new))


def _set(holder: object, name: str, value: Any) -> None:
    if isinstance(holder, type):
        type.__setattr__(holder, name, value)  # A collate function may be a class.
    else:
        vars(holder)[name] = value


def _refill(live: Any, value: Any) -> bool:
    if isinstance(live, list):
        live[:] = value
    elif isinstance(live, dict):
        live.clear()
        live.update(value)
    elif batch_sample.is_dense(live) and (live.shape, live.dtype) == (value.shape, value.dtype):
        live[...] = value
    else:
        return False
    return True


def _hash_if_plain(value: Any, hashed: Any, budget: int, depth: int = 0) -> int:
    """Return what is left of the budget of items, which is negative if the value is too large or no plain data.

    Sets, masks and collections of arrays are what caches are made of, so they do not count as plain.
    """
    kind = type(value)
    if kind in _ATOMS or (isinstance(value, np.generic) and value.dtype.kind in "biuf"):
        if kind is str and len(value) > MAX_ELEMENTS:
            return -1
        hashed.update(f"{value:x},".encode() if kind is int else f"{value!r},".encode())
        return budget - 1
    if kind in (np.ndarray, torch.Tensor):
        return budget - 1 if not depth and _hash_if_small(value, hashed) else -1
    if kind is Counter or (kind is defaultdict and value.default_factory in (int, float)):
        kind = dict
    if kind not in (list, tuple, deque, dict) or len(value) > budget or depth > 8:
        return -1
    if kind is dict and not all(type(key) in (str, int) and key != plain.TAG for key in value):
        return -1
    hashed.update(f"{kind.__name__}{list(value) if kind is dict else len(value)}".encode())
    for item in list(value.values() if kind is dict else value):
        if (budget := _hash_if_plain(item, hashed, budget, depth + 1)) < 0:
            break
    return budget


def _hash_if_small(array: Any, hashed: Any) -> bool:
    if not batch_sample.is_dense(array) or "bool" in str(array.dtype):
        return False
    if isinstance(array, torch.Tensor):
        if array.numel() > MAX_ELEMENTS or array.device.type != "cpu" or array.requires_grad:
            return False
        data = array.flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()
    elif array.size > MAX_ELEMENTS:
        return False
    else:
        data = array
    hashed.update(f"{array.dtype}{tuple(array.shape)}".encode() + data.tobytes())
    return True
