"""Nested state in MindSpore `.ckpt` files, and folders of `checkpoint_{step}.ckpt`."""

import json
import logging
import operator
import os
import re
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import numpy as np
import torch

from trainhooks import storage
from trainhooks.compat.torch_modules import metadata_of, set_metadata
from trainhooks.errors import MissingFileError, UsageError
from trainhooks.formats import bounded_json, mindspore_records

log = logging.getLogger(__name__)

MAX_DEPTH = 64

# The format is flat. This string record says how the others nest, and holds the plain values exactly.
_OUTLINE = "__trainhooks_outline__"
_STEP_FILE = re.compile(r"checkpoint_([0-9]+)\.ckpt")
_SEQUENCES: dict[str, Any] = {"list": list, "tuple": tuple}
_SCALARS = {bool: torch.bool, int: torch.int64, float: torch.float64}


def save_mindspore_checkpoint(state: Mapping[Any, Any], directory: str | os.PathLike[str], step: int) -> str:
    """Write nested `state` to `directory/checkpoint_{step}.ckpt`, atomically, and return that path.

    MindSpore sees each value under its dotted path, such as `model.head.weight`.
    """
    if isinstance(step, bool) or not hasattr(step, "__index__") or step < 0:
        raise UsageError(f"step must be a whole number from 0 up, not {step!r}.")
    if not isinstance(state, Mapping):
        raise UsageError(f"state must be a mapping, such as model.state_dict(), not a {type(state).__name__}.")
    # The outline goes first, so that a file cut off between two records is known to be incomplete.
    values: dict[str, Any] = {_OUTLINE: ""}
    outline = json.dumps(_flatten(state, (), values), separators=(",", ":"))
    if sum(outline.count(mark) for mark in ',[{"') > bounded_json.MAX_VALUES:
        raise UsageError("state holds too many plain values for a MindSpore file. Store long lists as tensors.")
    values[_OUTLINE] = outline
    mindspore_records.check(values)
    folder = storage.resolve(directory)
    path = storage.join(folder, f"checkpoint_{operator.index(step)}.ckpt")
    storage.make_folder(folder)
    storage.write(path, lambda file: mindspore_records.write(file, values))
    storage.sync(folder)
    return path


def load_mindspore_checkpoint(path: str | os.PathLike[str]) -> dict[Any, Any]:
    """Read a `.ckpt` file, or a folder's highest step, nested as it was saved. MindSpore's own files are flat."""
    source = storage.resolve(path)
    if storage.kind(source) == "folder":
        newest = newest_step(source)
        if newest is None:
            raise MissingFileError(f"{source} holds no checkpoint_<step>.ckpt. Give the path of a file instead.")
        source = newest
    with storage.open_file(source) as file:
        return read(file, source)


def newest_step(folder: str) -> str | None:
    """The path of the folder's `checkpoint_{step}.ckpt` with the highest step."""
    steps = [(int(found[1]), name) for name in storage.names(folder) if (found := _STEP_FILE.fullmatch(name))]
    paths = (storage.join(folder, name) for _, name in sorted(steps, reverse=True))
    return next((path for path in paths if storage.kind(path) == "file"), None)


def starts_like(head: bytes) -> bool:
    """Whether a file's first bytes open a record and its name. The format has no magic bytes."""
    found = re.match(rb"\n[\x80-\xff]{0,8}[\x01-\x7f]\n(?:([\x00-\x7f])|[\x80-\xff])", head)
    if found is None:
        return False
    return found[1] is None or head[found.end() + found[1][0] :][:1] in (b"", b"\x12", b"\x1a")


def write(file: BinaryIO, state_dict: Mapping[str, Any], fetch: Callable[[str], Any] | None = None) -> None:
    """Stream a flat dict of tensors and strings, under the names given and with nothing added but the CRC.

    With `fetch`, the state dict is only an outline, and `fetch(key)` makes each value in turn.
    """
    mindspore_records.check(state_dict)
    mindspore_records.write(file, state_dict, fetch)


def read(file: BinaryIO, name: str) -> dict[Any, Any]:
    values = mindspore_records.read(file, name)
    if not values:
        raise mindspore_records.damage(name, "it is empty")
    if _OUTLINE not in values:
        return values
    outline = values.pop(_OUTLINE)
    described: dict[str, Any] = {_OUTLINE: ""}
    try:
        if not isinstance(outline, str):
            raise TypeError("the outline is not text")
        state = _nest(bounded_json.parse(outline, name, 3 * MAX_DEPTH + 8), values)
        if not isinstance(state, dict):
            raise TypeError("the outline is not a mapping")
        _flatten(state, (), described)
        del described[_OUTLINE]
        changed = [key for key, value in described.items() if _differs(value, values[key])]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise mindspore_records.damage(name, f"its records do not fit its outline: {error!r}") from error
    # MindSpore passes the outline on when it saves what it loaded, whatever was added or set in between.
    if changed := changed or [key for key in values if key not in described]:
        log.warning("%s is read flat, because %r was changed or added after it was saved nested.", name, changed[0])
        return values
    return state


def _differs(described: Any, stored: Any) -> bool:
    if isinstance(described, str) or isinstance(stored, str):
        return type(described) is not type(stored) or bool(described != stored)
    # Only plain values are in the outline itself. Their text is compared so that NaN equals NaN.
    return described is not stored and described.dim() == 0 and repr(described.tolist()) != repr(stored.tolist())


def _flatten(value: Any, path: tuple[str, ...], values: dict[str, Any] | None) -> Any:
    """Return the outline of `value`, and put its leaves into `values`. Keys and `_metadata` get no records."""
    where = ".".join(path)
    if len(path) > MAX_DEPTH:
        raise UsageError(f"{where!r} is nested more than {MAX_DEPTH} deep, or contains itself. Flatten it.")
    if isinstance(value, Mapping):
        items = []
        for key, item in value.items():
            inner = (*path, str(key))
            items.append([_flatten(key, inner, None), _flatten(item, inner, values)])
        return {"dict": items, "metadata": _flatten(metadata_of(value), (*path, "_metadata"), None)}
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return {kind: [_flatten(item, (*path, str(index)), values) for index, item in enumerate(value)]}
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if value is None or isinstance(value, str | bool | int | float):
        if values is not None and (record := _as_record(value)) is not None:
            _add(values, where, record)
        return value
    if values is not None and isinstance(value, torch.Tensor):
        return {"tensor": _add(values, where, value)}
    if values is not None and isinstance(value, np.ndarray) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return {"array": _add(values, where, torch.from_numpy(value.astype(value.dtype.newbyteorder("="))))}
    raise UsageError(f"A MindSpore file cannot hold {where!r}, a {type(value).__name__}. Convert it or leave it out.")


def _as_record(value: object) -> torch.Tensor | str | None:
    """The copy of a plain value that MindSpore sees, where it has a type for it."""
    if isinstance(value, str):
        return value or None
    if type(value) not in _SCALARS or (isinstance(value, int) and value.bit_length() > 63):
        return None
    return torch.tensor(value, dtype=_SCALARS[type(value)], device="cpu")


def _add(values: dict[str, Any], name: str, value: object) -> str:
    # {"a.b": x, "a": {"b": y}} has one dotted path for two values.
    while name in values:
        name += "_"
    values[name] = value
    return name


def _nest(outline: Any, values: Mapping[str, Any]) -> Any:
    if not isinstance(outline, dict):
        return outline
    if "dict" in outline:
        items = {_nest(key, values): _nest(item, values) for key, item in outline["dict"]}
        if outline["metadata"] is None:
            return items
        return set_metadata(OrderedDict(items), _nest(outline["metadata"], values))
    ((kind, content),) = outline.items()
    if kind == "tensor":
        return values[content]
    if kind == "array":
        return values[content].numpy()
    if kind == "bytes":
        return bytes.fromhex(content)
    return _SEQUENCES[kind](_nest(item, values) for item in content)
