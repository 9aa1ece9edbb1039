"""Objects whose classes the user has declared with ``torch.serialization.add_safe_globals``, as records and back.

A record names its class as text, so a file opens where the class is unknown. Only a declared name is ever called.
"""

from __future__ import annotations

import copyreg
import enum
import types
from collections.abc import Callable
from typing import Any

import torch

from trainhooks.tensors.subclasses import is_wrapper

_NEW_OBJECT = vars(copyreg)["__newobj__"]


def full_name(target: Any) -> str:
    return f"{target.__module__}.{target.__qualname__}"


def declarations() -> dict[str, Any]:
    """Each declared class and function by name. torch also takes a pair of one and the name to know it by."""
    found = {}
    for entry in torch.serialization.get_safe_globals():
        target, name = entry if isinstance(entry, tuple) else (entry, full_name(entry))
        found[name] = target
    return found


def remedy(name: str) -> str:
    return f"Declare it at every launch with torch.serialization.add_safe_globals([{name.rpartition('.')[2]}])"


def take_apart(value: Any, names: dict[int, str]) -> tuple[str, dict[str, Any]] | None:
    """The kind and the fields of the record for ``value``, or None if it is not declared. ``names`` goes by ``id``."""
    if isinstance(value, (type, types.FunctionType)):
        return ("global", {"class": names[id(value)]}) if id(value) in names else None
    if (name := names.get(id(type(value)))) is None:
        return None
    if isinstance(value, enum.Enum):
        # A combination of flags is no member, and has only its value.
        is_member = value.name in type(value).__members__
        return "enum", {"class": name, **({"name": value.name} if is_member else {"value": value.value})}
    if is_wrapper(value):
        inner, context = value.__tensor_flatten__()
        tensors = {key: getattr(value, key) for key in inner}
        form = {"shape": list(value.shape), "stride": list(value.stride())}
        return "tensor_subclass", {"class": name, "tensors": tensors, "context": context, **form}
    parts: list[Any] = [*value.__reduce_ex__(2), None, None, None]
    maker, arguments, state, items, entries = parts[:5]
    if maker is not _NEW_OBJECT and id(maker) not in names:
        raise TypeError(f"it is rebuilt by {full_name(maker)}, which is not declared")
    is_new = maker is _NEW_OBJECT
    return "object", {
        "class": name if is_new else names[id(maker)],
        "call": not is_new,
        "arguments": list(arguments[is_new:]),
        "state": state,
        "items": list(items or ()),
        "entries": list(entries or ()),
    }


def _object(kind: Any, record: dict[str, Any]) -> Any:
    """What pickle does with the same parts."""
    arguments, state = record["arguments"], record["state"]
    value = kind(*arguments) if record["call"] else kind.__new__(kind, *arguments)
    if state is not None and hasattr(value, "__setstate__"):
        value.__setstate__(state)
    elif state is not None:
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(value).update(attributes)
        for name, item in slots.items():
            setattr(value, name, item)
    for item in record["items"]:
        value.append(item)
    for key, item in record["entries"]:
        value[key] = item
    return value


def _tensor_subclass(kind: Any, record: dict[str, Any]) -> Any:
    shape, stride = torch.Size(record["shape"]), tuple(record["stride"])
    return kind.__tensor_unflatten__(record["tensors"], record["context"], shape, stride)


# Each takes the declared class and the record.
BUILDERS: dict[str, Callable[[Any, dict[str, Any]], Any]] = {
    "global": lambda kind, record: kind,
    "enum": lambda kind, record: kind[record["name"]] if "name" in record else kind(record["value"]),
    "object": _object,
    "tensor_subclass": _tensor_subclass,
}
