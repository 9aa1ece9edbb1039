"""Long lists within state, such as a history of losses or a replay buffer, at a small cost for each item.

A save walks its state several times on the training thread. ``encode`` makes such a list one leaf for those walks, and
makes no tensor for each small array in it. ``packed`` gives the form that a file holds, and ``unpacked`` turns that
into what ``plain.encode`` would have given.
"""

from __future__ import annotations

import math
import operator
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain, compress, repeat
from typing import Any

import numpy as np
import torch

from trainhooks.errors import FormatError
from trainhooks.formats import plain, value_records
from trainhooks.formats.plain import TAG, KeyPath
from trainhooks.formats.scope import Scope

LONG = 256
_SMALL_BYTES = 4096
_PACKED = "packed"
# What the count shows for an item that only its list holds.
_SOLE_HOLDER = max(map(sys.getrefcount, [dict[str, Any]()]))

# The kind of record, the dtype and the shape.
_Form = tuple[str, str, tuple[int, ...]]


@dataclass(eq=False, slots=True)
class _LongList:
    """The encoded ``items`` of ``source``. They hold no tensor and, if ``is_final``, no leaf of this module."""

    items: list[Any]
    source: list[Any]
    is_final: bool


@dataclass(eq=False, slots=True)
class _SmallArray:
    form: _Form
    data: bytes


def encode(tree: Any, name: str, scope: Scope) -> Any:
    """``plain.encode``, with leaves that only this module can look into."""
    return _Encoder(scope).encode(tree, (name,))


def stands_for(stored: Any, value: Any) -> bool:
    """Whether ``stored`` was just made from a long list or deque with the very items of this one."""
    if (
        type(value) is deque
        and type(stored) is dict
        and (stored.get(TAG), stored.get("maxlen")) == ("deque", value.maxlen)
    ):
        stored = stored["items"]
    elif type(value) is not list:
        return False
    return (
        type(stored) is _LongList and len(stored.source) == len(value) and all(map(operator.is_, stored.source, value))
    )


class _Encoder(plain.Encoder):
    def __init__(self, scope: Scope) -> None:
        super().__init__(scope)
        self._job, self._depth = scope, 0
        self._forms: dict[tuple[type, Any, tuple[int, ...]], _Form] = {}

    def stored_form(self, value: Any, path: KeyPath) -> Any:
        if type(value) is list and len(value) >= LONG:
            return self._long_list(value, path)
        if self._depth and (kind := value_records.array_kind(value)) and 0 < value.nbytes <= _SMALL_BYTES:
            if (key := (type(value), value.dtype, value.shape)) not in self._forms:
                self._forms[key] = kind, value.dtype.str, value.shape
            return _SmallArray(self._forms[key], value.tobytes())
        return super().stored_form(value, path)

    def _long_list(self, value: list[Any], path: KeyPath) -> Any:
        items = list(value) if plain.are_atoms(value) else self._table(value, path)
        if items is not None:
            return _LongList(items, value, is_final=True)
        self._depth += 1
        items = super().stored_form(value, path)
        self._depth -= 1
        return items if any(True for _ in plain.tensors(items)) else _LongList(items, value, is_final=False)

    def _table(self, rows: list[Any], path: KeyPath) -> list[Any] | None:
        """A copy of rows that are all dicts, all lists or all tuples, and hold only atoms. None for any others."""
        kind, *others = set(map(type, rows))
        if others or kind not in (dict, list, tuple):
            return None
        if not plain.are_atoms(list(chain.from_iterable(map(dict.values, rows) if kind is dict else rows))):
            return None
        if kind is tuple:
            return list(rows)
        # The types of all keys, since a set of them would take np.str_("a") for "a".
        keys = list(chain.from_iterable(rows)) if kind is dict else []
        if set(map(type, keys)) - {str} or TAG in keys:
            return None
        stored = list(map(dict.copy, rows) if kind is dict else map(list.copy, rows))
        # A row that nothing else holds cannot be met again, and nobody can tell whether a load has replaced it.
        if max(map(sys.getrefcount, rows)) == _SOLE_HOLDER:
            return stored
        held = list(compress(range(len(rows)), map(operator.gt, map(sys.getrefcount, rows), repeat(_SOLE_HOLDER))))
        met = {id(rows[index]): (rows[index], stored[index], (*path, index)) for index in held}
        if len(met) < len(held) or not met.keys().isdisjoint(chain(self._job.met, self._job.labels)):
            return None
        self._job.met.update(met)
        return stored


def packed(tree: Any, *, arrays_together: bool = True) -> Any:
    """What ``encode`` gave, as tensors and plain values. The small arrays of a long list share one record."""

    def change(value: Any) -> Any:
        if type(value) is _SmallArray:
            return _record(value.form, value_records.byte_tensor(value.data))
        if type(value) is _LongList and value.is_final:
            return value.items
        if type(value) is _LongList or (type(value) is list and len(value) >= LONG and arrays_together):
            items: Any = value.items if type(value) is _LongList else value
            return _pack(items) if arrays_together else _rewritten(items, change, {})
        return None

    return _rewritten(tree, change, {})


def _pack(items: list[Any]) -> Any:
    forms: dict[_Form, int] = {}
    which: list[int] = []
    data = bytearray()

    def change(value: Any) -> Any:
        if type(value) is _LongList:
            return value.items if value.is_final else _rewritten(value.items, change, {})
        if type(value) is not _SmallArray:
            return None
        which.append(forms.setdefault(value.form, len(forms)))
        data.extend(value.data)
        return {TAG: len(which) - 1}

    items = _rewritten(items, change, {})
    if not which:
        return items
    return {
        TAG: _PACKED,
        "items": items,
        "forms": [[kind, dtype, list(shape)] for kind, dtype, shape in forms],
        "form_of": torch.from_numpy(np.array(which, dtype=np.int32)),
        "data": torch.from_numpy(np.frombuffer(data, dtype=np.uint8)),
    }


def unpacked(tree: Any) -> Any:
    """What a file holds, with a record for each array."""

    def change(value: Any) -> Any:
        is_packed = type(value) is dict and type(value.get(TAG)) is str and value[TAG] == _PACKED
        return _unpack(value) if is_packed else None

    try:
        return _rewritten(tree, change, {})
    except RecursionError:
        raise FormatError("A stored value is nested too deeply to read, or contains itself. Check the file.") from None


def _unpack(record: dict[str, Any]) -> Any:
    def change(value: Any) -> Any:
        return arrays[value[TAG]] if type(value) is dict and type(value.get(TAG)) is int else None

    try:
        if not record["form_of"].is_contiguous():
            raise ValueError("a few bytes stand for any number of arrays")
        which, forms = record["form_of"].tolist(), record["forms"]
        sizes = [np.dtype(dtype).itemsize * math.prod(map(operator.index, shape)) for _, dtype, shape in forms]
        parts = record["data"].split([sizes[index] for index in which])
        arrays = [_record(forms[index], part) for index, part in zip(which, parts, strict=True)]
        return _rewritten(record["items"], change, {})
    except MemoryError:
        raise
    except Exception as error:
        raise FormatError(f"A stored value of kind {_PACKED!r} cannot be read: {error!r}.") from error


def _record(form: _Form, data: torch.Tensor) -> dict[str, Any]:
    return {TAG: form[0], "dtype": form[1], "shape": list(form[2]), "data": data}


def _rewritten(tree: Any, change: Callable[[Any], Any], done: dict[int, Any]) -> Any:
    """``change`` gives what takes a part's place, or None to go into it. A part with no change is not copied."""
    kind = type(tree)
    if kind in plain.LEAVES or kind is torch.Tensor:
        return tree
    # A pickle of a few bytes can hold one container in billions of places.
    if id(tree) in done:
        return done[id(tree)]
    result = change(tree)
    if result is None:
        result = tree
        if kind in (list, tuple) or isinstance(tree, dict):
            old = tree.values() if isinstance(tree, dict) else tree
            new = [item if type(item) in plain.LEAVES else _rewritten(item, change, done) for item in old]
            if not all(map(operator.is_, old, new)):
                result = plain.like(tree, dict(zip(tree, new, strict=True))) if isinstance(tree, dict) else kind(new)
    done[id(tree)] = result
    return result
