"""One walk over everything that can be reached from a job's objects, as a tree of nodes."""

from __future__ import annotations

import enum
import random
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from trainhooks.compat.bookkeeping import global_generators
from trainhooks.compat.deepspeed_objects import is_partitioned
from trainhooks.compat.torch_modules import buffer_table, child_table, parameter_table, unsaved_buffers
from trainhooks.state.audit import attached, limits, marks
from trainhooks.state.audit.attached import GENERATORS
from trainhooks.state.audit.coverage import Coverage
from trainhooks.state.engine import EngineOptimizer
from trainhooks.state.wrappers import GeneratorState
from trainhooks.tensors.fingerprints import local_fingerprint
from trainhooks.tensors.identity import is_dense
from trainhooks.tensors.names import unwrap

# A step is an attribute's name, or a pair: ("item", key), ("ref", path) for a key that is the object at that path,
# ("id", path) for a key that is its id(), ("parameter", number) within an optimizer, or ("unknown", id). `attached`
# adds ("class", name), ("hooks", name) and ("bound", name).
Step = Any
# A root's label, and the steps from there.
Path = tuple[Any, ...]

_ATOMS = marks.SCALARS | {torch.dtype, torch.Size, range}
_MAX_ITEMS = 2000
_MAX_DEPTH = 60
_MAX_NODES = 300_000


class Kind(enum.Enum):
    VALUE = enum.auto()  # Compared and stored as a whole: a number, an array, a list of numbers, a long container.
    TENSOR = enum.auto()
    GENERATOR = enum.auto()
    SCALER = enum.auto()
    DICT = enum.auto()
    LIST = enum.auto()
    OBJECT = enum.auto()
    REFERENCE = enum.auto()  # To something that has its node elsewhere. The mark is that node's path.
    OPAQUE = enum.auto()
    SAVED = enum.auto()  # A state dict holds it.
    SERVICE = enum.auto()  # No state of the job's: a logger, a file, a data set.


@dataclass(eq=False, slots=True)
class Node:
    """A ``mark`` of None is unknown. ``identity`` is the id of the value, which a node may outlive."""

    kind: Kind
    value: Any
    mark: Any = None
    children: dict[Step, Node] = field(default_factory=dict)
    identity: int = 0


def _atom(value: Any) -> Node:
    # NaN is not equal to itself, and must not look changed.
    return Node(Kind.VALUE, value, (type(value), value if value == value else "nan"))


_CONSTANTS = [_atom(value) for value in (None, True, False)]


class Survey:
    """Without ``coverage`` it is a quick one, which reads no tensor."""

    def __init__(self, roots: Mapping[str, Any], coverage: Coverage | None = None) -> None:
        self._coverage, self._left = coverage, _MAX_NODES
        self._homes: dict[int, Path] = {}
        self._elsewhere = {id(generator) for generator in global_generators()}
        # Each object that has a home, by its id.
        self.reached: dict[int, Any] = {}
        # The nodes of numbers, flags and the like, by their ids. Most layers have the same few.
        self._atoms: dict[int, Node] = {id(node.value): node for node in _CONSTANTS}
        self.generators: dict[Path, Any] = {}
        self.unfinished: Path | None = None
        self._tensors: list[tuple[str, Node]] = []
        # Whichever way the walk first comes to a layer or a parameter, its name is the registered one.
        for label, root in roots.items():
            self._claim(unwrap(root) if isinstance(root, Module) else root, (label,))
            if isinstance(root, GeneratorState):
                self._elsewhere.add(id(root.generator))
            elif isinstance(root, EngineOptimizer):
                self._elsewhere.add(id(root.optimizer))
        for label, root in roots.items():
            if isinstance(root, Module):
                self._claim_registered(unwrap(root), (label,))
        loose = {label: self._claim_loose(root, label) for label, root in roots.items() if isinstance(root, Optimizer)}
        self.root = Node(Kind.OBJECT, None, None, {label: self._visit(root, (label,)) for label, root in roots.items()})
        for label, parameters in loose.items():
            if coverage is not None:
                # A run stores these itself.
                coverage.add(value for _, value in parameters)
            self.root.children[label].children |= self._children(parameters, (label,))
        if coverage is not None:
            for label, node in self._tensors:
                if coverage.has_copy(label, node.value, node.mark):
                    node.kind = Kind.SAVED

    @cached_property
    def objects(self) -> dict[Path, Any]:
        return {self._homes[key]: value for key, value in self.reached.items()}

    def home_of(self, value: object) -> Path | None:
        return self._homes.get(id(value))

    def step_for(self, key: Any) -> Step:
        """How a path names a dict's key or a set's member."""
        if type(key) is int and key in self._homes:
            return "id", self._homes[key]
        if type(key) in _ATOMS or (type(key) is tuple and all(type(part) in _ATOMS for part in key)):
            return "item", key
        if issubclass(type(key), np.generic):
            return "item", key.item()
        return ("ref", self._homes[id(key)]) if id(key) in self._homes else ("unknown", id(key))

    def _claim(self, value: object, path: Path) -> bool:
        """Whether ``path`` is the one under which this object has its node."""
        self.reached[key := id(value)] = value
        return self._homes.setdefault(key, path) == path

    def _claim_registered(self, module: Module, path: Path) -> None:
        for name, tensor in (*parameter_table(module).items(), *buffer_table(module).items()):
            if tensor is not None:
                self._claim(tensor, (*path, name))
        for name, child in child_table(module).items():
            if child is not None and self._claim(inner := unwrap(child), (*path, name)):
                self._claim_registered(inner, (*path, name))

    def _claim_loose(self, optimizer: Any, label: str) -> list[tuple[Step, Any]]:
        parameters = [value for group in getattr(optimizer, "param_groups", ()) for value in group["params"]]
        steps = [(("parameter", number), value) for number, value in enumerate(parameters)]
        return [(step, value) for step, value in steps if self._claim(value, (label, step))]

    def _children(self, items: Iterable[tuple[Step, Any]], path: Path) -> dict[Step, Node]:
        known = self._atoms.get
        return {step: known(id(value)) or self._visit(value, (*path, step)) for step, value in items}

    def _visit(self, value: Any, path: Path) -> Node:
        # isinstance would ask a proxy for its __class__, which runs its code.
        kind: type = type(value)
        if kind in _ATOMS:
            return self._atoms.setdefault(id(value), _atom(value))
        self._left -= 1
        if self._left < 0 or len(path) > _MAX_DEPTH:
            self.unfinished = self.unfinished or path
            return Node(Kind.SERVICE, value)
        if kind is Parameter:
            return self._tensor(value, path) if self._claim(value, path) else self._reference(value, value)
        if issubclass(kind, Module):
            layer = unwrap(value)
            return self._layer(value, layer, path) if self._claim(layer, path) else self._reference(value, layer)
        if kind is tuple:
            return self._sequence(value, path)
        if issubclass(kind, (enum.Enum, np.generic, PurePath, *marks.SCALARS)):
            return Node(Kind.VALUE, value, (kind, repr(value)))
        if issubclass(kind, (set, frozenset)):
            return Node(Kind.VALUE, value, (kind, len(value), hash(frozenset(value))))
        if issubclass(kind, tuple):
            return self._sequence(value, path)
        node_kind = _kind_of(value)
        if id(value) in self._elsewhere or (node_kind is Kind.SCALER and len(path) == 1):
            return Node(Kind.SAVED, value)
        if node_kind is Kind.SERVICE:
            return Node(node_kind, value)
        if node_kind is Kind.OPAQUE:
            generators = self._children(attached.bound_generators(value), path)
            return Node(node_kind, value, marks.of_opaque(value), generators)
        if not self._claim(value, path):
            return self._reference(value, value)
        node = self._look_into(node_kind, value, path)
        node.identity = id(value)
        return node

    def _reference(self, value: Any, inner: Any) -> Node:
        return Node(Kind.REFERENCE, value, self._homes[id(inner)])

    def _look_into(self, kind: Kind, value: Any, path: Path) -> Node:
        match kind:
            case Kind.TENSOR:
                return self._tensor(value, path)
            case Kind.OBJECT:
                return self._object(value, path)
            case Kind.LIST:
                return self._sequence(value, path)
            case Kind.DICT if len(value) > _MAX_ITEMS:
                return Node(Kind.VALUE, value, (marks.of_items(dict.keys(value)), marks.of_items(dict.values(value))))
            case Kind.DICT:
                items = [(self.step_for(key), item) for key, item in list(value.items())]
                return Node(kind, value, type(value), self._children(items, path))
            case Kind.GENERATOR:
                self.generators[path] = value
                return Node(kind, value, local_fingerprint(GeneratorState(value).state_dict()))
            case Kind.SCALER:
                return Node(kind, value, local_fingerprint(value.state_dict()))
        return Node(kind, value, marks.of_array(value) if self._coverage else None)

    def _sequence(self, value: Any, path: Path) -> Node:
        items = list(value)
        if len(items) > _MAX_ITEMS or set(map(type, items)) <= marks.SCALARS:
            return Node(Kind.VALUE, value, (type(value), marks.of_items(items)))
        steps = [(("item", index), item) for index, item in enumerate(items)]
        return Node(Kind.LIST, value, (type(value), len(items)), self._children(steps, path))

    def _tensor(self, tensor: torch.Tensor, path: Path) -> Node:
        children = {}
        if type(tensor) is Parameter or isinstance(tensor, Parameter):
            children["requires_grad"] = self._atoms[id(tensor.requires_grad)]
            if vars(tensor):
                children |= self._children(attached.parameter_attributes(tensor).items(), path)
        if self._coverage is None:
            return Node(Kind.TENSOR, tensor, None, children, id(tensor))
        if self._coverage.has_tensor(tensor):
            return Node(Kind.SAVED, tensor, None, children, id(tensor))
        node = Node(Kind.TENSOR, tensor, marks.of_tensor(tensor), children, id(tensor))
        self._tensors.append((path[0], node))
        return node

    def _layer(self, wrapped: Module, layer: Module, path: Path) -> Node:
        found: dict[Step, Any] = {}
        for table in (parameter_table(layer), buffer_table(layer)):
            found.update(table.items())
        if self._coverage is not None:
            for name, item in found.items():
                # A sharded or quantized tensor leaves no trace in the state dict by which to know it again.
                is_traceless = item is not None and (not is_dense(item) or is_partitioned(item))
                if is_traceless and name not in unsaved_buffers(layer):
                    self._coverage.add([item])
        found.update(child_table(layer).items())
        for name in found.keys() & limits.ignored(layer):
            del found[name]
        found |= limits.attributes(layer)
        found.update(attached.class_values(layer))
        found.update(attached.own_hooks(layer))
        return Node(Kind.OBJECT, wrapped, type(layer), self._children(found.items(), path), id(layer))

    def _object(self, value: Any, path: Path) -> Node:
        found, saved = limits.attributes(value), {}
        if isinstance(value, Optimizer) and self._is_saved_whole(value, path):
            # This spares the walk a node for each moment of each parameter.
            saved = {name: found.pop(name) for name in ("state", "param_groups") if name in found}
        children = self._children((*found.items(), *attached.class_values(value)), path)
        for name, item in saved.items():
            self._claim(item, (*path, name))
            children[name] = Node(Kind.SAVED, item)
        return Node(Kind.OBJECT, value, type(value), children)

    def _is_saved_whole(self, optimizer: Any, path: Path) -> bool:
        if type(optimizer).state_dict is not Optimizer.state_dict:
            return False
        if len(path) == 1:
            return True
        state = next(iter(limits.own_dict(optimizer).get("state", {}).values()), None)
        tensors = [item for item in state.values() if torch.is_tensor(item)] if isinstance(state, dict) else []
        return self._coverage is not None and bool(tensors) and all(map(self._coverage.has_tensor, tensors))


def _kind_of(value: Any) -> Kind:
    kind: Any = type(value)
    if issubclass(kind, random.SystemRandom):
        return Kind.SERVICE
    for bases, found in _KINDS:
        if issubclass(kind, bases):
            return found
    reading = limits.reading_of(kind)
    if reading.is_service or limits.is_client(value):
        return Kind.SERVICE
    return Kind.OBJECT if reading.has_attributes else Kind.OPAQUE


_KINDS: tuple[tuple[Any, Kind], ...] = (
    (torch.Tensor, Kind.TENSOR),
    (dict, Kind.DICT),
    ((list, deque), Kind.LIST),
    (np.ndarray, Kind.VALUE),
    (GENERATORS, Kind.GENERATOR),
    # It builds its tensors at its first use, so its state dict is the only way to set it.
    (torch.amp.GradScaler, Kind.SCALER),
)


def find(root: Node, path: Path) -> Node | None:
    node: Node | None = root
    for step in path:
        node = node.children.get(step) if node is not None else None
    return node


def describe(path: Path) -> str:
    """As in ``model.blocks.0.aug.dice`` or ``optimizer.inner.state[model.head.weight]``."""

    def words(step: Step) -> str:
        if isinstance(step, str):
            return f".{step}"
        how, key = step
        if how in ("ref", "id"):
            return f"[{describe(key)}]" if how == "ref" else f"[id({describe(key)})]"
        named = {"parameter": f"[parameter {key}]", "class": f".{key}", "hooks": f".hooks[{key}]", "bound": f"({key})"}
        return f"[{key!r}]" if how == "item" else named.get(how, "[...]")

    return f"{path[0]}{''.join(map(words, path[1:]))}"
