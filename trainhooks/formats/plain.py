"""Nested state as tensors and plain values, which ``torch.load(weights_only=True)`` accepts, and back.

Any other value is stored as a record: a dict whose key ``TAG`` names its kind.
"""

from __future__ import annotations

import contextlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from trainhooks.compat.torch_modules import metadata_of, set_metadata
from trainhooks.errors import FormatError, MismatchError, UsageError
from trainhooks.formats import declared, value_records
from trainhooks.formats.scope import KeyPath as KeyPath
from trainhooks.formats.scope import Scope
from trainhooks.tensors.identity import is_dtensor, local_part
from trainhooks.tensors.subclasses import is_wrapper

TAG = "__trainhooks__"
MAX_DEPTH = 100

_ATOMS = frozenset({type(None), bool, float, complex, str, torch.dtype, torch.device, torch.Size})
LEAVES = _ATOMS | {int}
_TEXT = frozenset({str})
_FEW = 16
_MAX_INT_BITS = 2000  # The safe unpickler reads integers of up to 255 bytes.
_SUB_BYTE = {getattr(torch, f"{kind}{bits}", None) for kind in ("int", "uint") for bits in range(1, 8)}
_CHANGEABLE = (dict, list, set, deque, defaultdict, bytearray, np.ndarray)
_PLAIN_VALUES = "Have state_dict() return tensors, numbers, strings, lists and dicts."


@dataclass(frozen=True)
class Unbuilt:
    """Stands for a stored object that a reader cannot make: its class is not declared, or it is a job's own."""

    origin: str
    record: dict[str, Any]


def encode(tree: Any, name: str, scope: Scope | None = None) -> Any:
    """A copy of ``tree`` that shares only its tensors. What cannot be loaded safely is refused by its key path.

    Without a ``scope``, as for a model's file, a declared tensor subclass is left for torch to store.
    """
    return Encoder(scope).encode(tree, (name,))


def decode(tree: Any, scope: Scope | None = None) -> Any:
    """Give back what ``encode`` replaced. What cannot be made is an error with a ``scope``, and else ``Unbuilt``."""
    try:
        return _Decoder(scope).decode(tree)
    except RecursionError:
        raise FormatError("A stored value is nested too deeply to read, or contains itself. Check the file.") from None


def map_tensors(tree: Any, function: Callable[[torch.Tensor], Any]) -> Any:
    """A copy of an encoded tree with ``function`` applied to each tensor, in a fixed order."""
    # Exact types first: this runs over every leaf within a save's stall.
    if type(tree) in LEAVES:
        return tree
    if type(tree) is torch.Tensor:
        return function(tree)
    if isinstance(tree, dict):
        return like(tree, {key: map_tensors(value, function) for key, value in tree.items()})
    if type(tree) in (list, tuple):
        return type(tree)(tree if _is_flat(tree) else [map_tensors(item, function) for item in tree])
    return function(tree) if isinstance(tree, torch.Tensor) else tree


def leaves(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(tree, dict) or type(tree) in (list, tuple):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from leaves(value, (*path, key))
    else:
        yield path, tree


def tensors(tree: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, torch.Tensor]]:
    """The tensors among ``leaves``, found without a path being made for every number."""
    if isinstance(tree, dict) or (type(tree) in (list, tuple) and not _is_flat(tree)):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            if isinstance(value, torch.Tensor):
                yield (*path, key), value
            elif type(value) not in LEAVES:
                yield from tensors(value, (*path, key))
    elif isinstance(tree, torch.Tensor):
        yield path, tree


def all_tensors(tree: Any) -> list[torch.Tensor]:
    """As ``tensors``, but breadth first and with no paths, which is several times quicker."""
    found, pending = [], [tree]
    for part in pending:
        if type(part) is torch.Tensor:
            found.append(part)
        elif type(part) in LEAVES:
            continue
        elif isinstance(part, dict):
            pending += part.values()
        elif type(part) in (list, tuple):
            pending += () if _is_flat(part) else part
        elif isinstance(part, torch.Tensor):
            found.append(part)
    return found


def at(tree: Any, path: KeyPath) -> Any:
    """The value at this path in an encoded tree, or None."""
    for key in path:
        is_index = type(tree) in (list, tuple) and type(key) is int and 0 <= key < len(tree)
        tree = tree[key] if is_index else tree.get(key) if isinstance(tree, dict) else None
    return tree


def describe(path: KeyPath) -> str:
    return f"{path[0]}" + "".join(f"[{key!r}]" for key in path[1:])


def are_atoms(values: Sequence[Any]) -> bool:
    """Whether each of these is its own stored form. No Python code runs for a value."""
    if not (kinds := set(map(type, values))) <= LEAVES:
        return False
    return int not in kinds or max(map(int.bit_length, filter(int.__instancecheck__, values))) < _MAX_INT_BITS


def _is_flat(values: Sequence[Any]) -> bool:
    return len(values) > _FEW and LEAVES.issuperset(map(type, values))


def like(original: Mapping[Any, Any], items: dict[Any, Any]) -> dict[Any, Any]:
    """``items`` in the same kind of dict as ``original``."""
    if type(original) is dict:
        return items
    result = Counter(items) if isinstance(original, Counter) else OrderedDict(items)
    return set_metadata(result, metadata_of(original))


class _Decoder:
    def __init__(self, scope: Scope | None) -> None:
        self._scope = scope
        self._done: dict[int, Any] = {}

    @cached_property
    def _declared(self) -> dict[str, Any]:
        return declared.declarations()

    def decode(self, tree: Any) -> Any:
        if type(tree) not in (list, tuple) and not isinstance(tree, dict):
            return tree
        # A pickle of a few bytes can hold one container in billions of places, so each is decoded once.
        if id(tree) not in self._done:
            if isinstance(tree, dict):
                decoded = like(tree, {key: self.decode(value) for key, value in tree.items()})
                self._done[id(tree)] = self._revive(decoded) if TAG in decoded else decoded
            else:
                self._done[id(tree)] = type(tree)(tree if _is_flat(tree) else [self.decode(item) for item in tree])
        return self._done[id(tree)]

    def _revive(self, record: dict[str, Any]) -> Any:
        kind = record[TAG] if isinstance(record[TAG], str) else "unknown"
        try:
            # A range as the items of a set would take any amount of memory.
            if not isinstance(record.get("items", []), list | dict):
                raise TypeError("its items are not a list")
            if kind == "pairs":
                return like(record, dict(record["items"]))
            if kind in ("live", "part"):
                return self._of_the_job(record)
            if kind in declared.BUILDERS:
                return self._of_declared_class(record)
            return value_records.BUILDERS[kind](record)
        except (MemoryError, MismatchError):
            raise
        except Exception as error:
            raise FormatError(f"A stored value of kind {kind!r} cannot be read: {error!r}.") from error

    def _of_declared_class(self, record: dict[str, Any]) -> Any:
        name = record["class"]
        if name in self._declared:
            return declared.BUILDERS[record[TAG]](self._declared[name], record)
        if self._scope is not None:
            raise MismatchError(f"it holds a {name}, and that class is not declared. {declared.remedy(name)}.")
        return Unbuilt(name, record)

    def _of_the_job(self, record: dict[str, Any]) -> Any:
        scope, name = self._scope, record["name"]
        if scope is None:
            return Unbuilt(record.get("class", name), record)
        if record[TAG] == "live":
            if (found := scope.resolve(name)) is None:
                raise MismatchError(f"it refers to {name}, which this launch lacks. Pass the same objects as before.")
            return found
        found = scope.parts.get(name)
        if type(found).__qualname__ != record["class"]:
            raise MismatchError(f"{name} was a {record['class']}, and is not one now. Build it before the Run.")
        try:
            scope.as_part(found).load_state_dict(record["state"])
        except Exception as error:
            raise MismatchError(f"the {record['class']} in {name} raised {error!r}") from error
        return found


class Encoder:
    def __init__(self, scope: Scope | None) -> None:
        self._scope = scope

    @cached_property
    def _declared(self) -> dict[int, str]:
        return {id(target): name for name, target in declared.declarations().items()}

    def encode(self, value: Any, path: KeyPath) -> Any:
        kind, scope = type(value), self._scope
        if kind in _ATOMS or (kind is int and value.bit_length() < _MAX_INT_BITS):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if len(path) > MAX_DEPTH:
            raise _refusal(path[:4], f"is nested more than {MAX_DEPTH} deep, or contains itself")
        if scope is None or kind is tuple:
            return self.stored_form(value, path)
        is_container = isinstance(value, _CHANGEABLE)
        if name := (scope.labels if is_container or isinstance(value, np.generic) else scope.names).get(id(value)):
            return {TAG: "live", "name": name}
        if id(value) in scope.met:
            _, stored, first = scope.met[id(value)]
            scope.repeats.append((first, path))
            return stored
        stored = self.stored_form(value, path)
        if is_container or (isinstance(stored, dict) and stored.get(TAG) in ("object", "part")):
            scope.met[id(value)] = value, stored, path
        return stored

    def stored_form(self, value: Any, path: KeyPath) -> Any:
        kind = type(value)
        if kind in (dict, OrderedDict, Counter):
            return like(value, self._items(value, path))
        if kind in (list, tuple):
            if len(value) > _FEW and are_atoms(value):
                return kind(value)
            return kind([self.encode(item, (*path, index)) for index, item in enumerate(value)])
        # These two are subclasses of float and str, and behave as those do.
        if isinstance(value, (np.float64, np.str_)):
            return value.item()
        if record := value_records.take_apart(value):
            return self._record(*record, path)
        if isinstance(value, (np.ndarray, np.generic)):
            raise _refusal(path, f"is a NumPy {kind.__name__} of {value.dtype}")
        omegaconf = sys.modules.get("omegaconf")
        if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
            return self.encode(omegaconf.OmegaConf.to_container(value, resolve=True), path)
        return self._object(value, path)

    def _object(self, value: Any, path: KeyPath) -> Any:
        kind, scope = type(value), self._scope
        try:
            record = declared.take_apart(value, self._declared) if kind is not Unbuilt else None
        except Exception as error:
            raise _refusal(path, f"is a {kind.__qualname__} that cannot be taken apart: {error}") from error
        if record is not None:
            return self._record(*record, path)
        if kind is Unbuilt:
            return self._record(value.record[TAG], {key: value.record[key] for key in value.record if key != TAG}, path)
        if scope is not None and (part := scope.as_part(value)) is not None:
            scope.parts[describe(path)] = value
            fields = {"name": describe(path), "class": kind.__qualname__, "state": part.state_dict()}
            return self._record("part", fields, path)
        name = declared.full_name(kind)
        problem = f"is a {name}, which could only be loaded by running code"
        if kind.__module__ == "builtins":
            raise _refusal(path, problem)
        raise _refusal(path, problem, f"{declared.remedy(name)}, or have state_dict() return plain values.")

    def _record(self, kind: str, fields: Mapping[str, Any], path: KeyPath) -> dict[str, Any]:
        # The content has the path of the record itself, as the user would spell it.
        paths = {key: path if key == "items" and kind in value_records.BUILDERS else (*path, key) for key in fields}
        return {TAG: kind, **{key: self.encode(value, paths[key]) for key, value in fields.items()}}

    def _items(self, mapping: Mapping[Any, Any], path: KeyPath) -> dict[Any, Any]:
        if TAG in mapping:
            raise _refusal(path, f"uses the reserved key {TAG!r}")
        are_texts = _TEXT.issuperset(map(type, mapping))
        if are_texts or all(map(_is_plain_key, mapping)):
            keys = mapping if are_texts else map(_plain_key, mapping)
            return {key: self.encode(value, (*path, key)) for key, value in zip(keys, mapping.values(), strict=True)}
        pairs = []
        for index, (key, value) in enumerate(mapping.items()):
            stored = self.encode(key, (*path, f"key {index}"))
            # A copy of such a key would be equal to nothing that the job looks up.
            is_copied = isinstance(stored, dict) and stored[TAG] in ("object", "tensor_subclass")
            if isinstance(stored, torch.Tensor) or (is_copied and hash(key) == object.__hash__(key)):
                raise _refusal(path, f"has a key of type {type(key).__qualname__}")
            pairs.append([stored, self.encode(value, (*path, index))])
        return {TAG: "pairs", "items": pairs}

    def _tensor(self, tensor: torch.Tensor, path: KeyPath) -> Any:
        kind, scope = type(tensor), self._scope
        if kind is not torch.Tensor:
            if scope is not None and isinstance(tensor, torch.nn.Parameter) and id(tensor) in scope.names:
                return {TAG: "live", "name": scope.names[id(tensor)]}
            if torch.nn.parameter.is_lazy(tensor):
                raise _refusal(path, "belongs to a lazy module that has not run yet", "Run one forward pass first.")
            if is_dtensor(tensor):
                if scope is not None and is_wrapper(inner := local_part(tensor)):
                    remedy = "Use an optimizer with plain state for a sharded model."
                    raise _refusal(path, f"is a sharded {type(inner).__qualname__}, which cannot be resumed", remedy)
            elif kind is not torch.nn.Parameter and id(kind) not in self._declared:
                problem = f"is a {kind.__qualname__}, a tensor subclass that torch does not load safely"
                raise _refusal(path, problem, f"{declared.remedy(kind.__qualname__)}.")
            elif scope is not None and is_wrapper(tensor):
                # Where its settings are no plain values, torch's own way to store it may still serve.
                with contextlib.suppress(UsageError):
                    return self._object(tensor, path)
        if scope is not None and len(path) <= scope.NEAR:
            scope.tensors[path] = tensor
        if tensor.is_meta or tensor.is_nested:
            raise _refusal(path, "is a meta or nested tensor")
        if tensor.dtype in _SUB_BYTE:
            raise _refusal(path, f"has dtype {tensor.dtype}, which torch cannot store", "Store a uint8 view of it.")
        if tensor.requires_grad or kind is torch.nn.Parameter or (kind is torch.Tensor and tensor.__dict__):
            tensor = tensor.detach()
        return tensor.resolve_conj().resolve_neg() if tensor.is_conj() or tensor.is_neg() else tensor


def _is_plain_key(key: Any) -> bool:
    if type(key) is tuple:
        return all(map(_is_plain_key, key))
    key = _plain_key(key)
    return type(key) in _ATOMS or (type(key) is int and key.bit_length() < _MAX_INT_BITS)


def _plain_key(key: Any) -> Any:
    return tuple(map(_plain_key, key)) if type(key) is tuple else key.item() if isinstance(key, np.generic) else key


def _refusal(path: KeyPath, problem: str, remedy: str = _PLAIN_VALUES) -> UsageError:
    return UsageError(f"Cannot save {describe(path)}: it {problem}. {remedy}")
