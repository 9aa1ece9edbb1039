"""The stored form of what the audit found: tuples that begin with their kind. docs/format.md lists them."""

from __future__ import annotations

import enum
import random
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import numpy as np
import torch

from trainhooks.errors import UsageError
from trainhooks.formats import plain
from trainhooks.state.audit.changes import differs, is_alike
from trainhooks.state.audit.survey import Kind, Node, Step, Survey
from trainhooks.state.wrappers import GeneratorState
from trainhooks.tensors.identity import is_dtensor

Form = tuple[Any, ...]

KEPT: Form = ("kept",)
CONTAINERS = {kind.__name__: kind for kind in (dict, OrderedDict, Counter, list, tuple, deque, set, frozenset)}
FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}
GENERATOR_KINDS: dict[str, type] = {
    "torch": torch.Generator,
    "python": random.Random,
    "numpy": np.random.Generator,
    "numpy_legacy": np.random.RandomState,
}


class NotPlainError(Exception):
    """Only code could make this value again. ``node`` is the part at fault."""

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.node = node


def form_of(node: Node | None, before: Node | None, survey: Survey) -> Form:
    """``before`` is what a new launch will have in this place, and can be restored into. Tensors are the live ones."""
    if node is None:
        return ("absent",)
    if node.kind is Kind.SAVED:
        return KEPT
    if node.kind in (Kind.OBJECT, Kind.OPAQUE, Kind.SERVICE) and before is not None and not differs(before, node):
        return KEPT
    value, has_place = node.value, before is not None and before.kind is node.kind
    match node.kind:
        case Kind.VALUE:
            return _value(node, before, survey)
        case Kind.TENSOR if not is_dtensor(value):
            in_place = before is not None and before.identity == node.identity and value.grad_fn is None
            return "tensor", _plain(node), in_place, not value.is_cpu, value.requires_grad and value.is_leaf
        case Kind.REFERENCE:
            return "reference", node.mark
        case Kind.GENERATOR if has_place or type(value) in GENERATOR_KINDS.values():
            return generator_form(value)
        case Kind.SCALER if has_place:
            return "scaler", plain.encode(value.state_dict(), "scaler")
        case Kind.DICT:
            return "dict", _container(node, before), _parts(node, before, survey)
        case Kind.LIST:
            parts = [form for _, form in _parts(node, before, survey)]
            return "list", _container(node, before), getattr(value, "maxlen", None), parts
        case Kind.OBJECT if before is not None and is_alike(before, node):
            return "object", _parts(node, before, survey)
        case Kind.OBJECT if not isinstance(value, torch.nn.Module):
            # This succeeds for a class that the user has declared safe.
            return "value", _plain(node)
    raise NotPlainError(node)


def generator_form(generator: Any) -> Form:
    name = next(name for name, kind in GENERATOR_KINDS.items() if isinstance(generator, kind))
    on_device = isinstance(generator, torch.Generator) and generator.device.type != "cpu"
    return "generator", name, plain.encode(GeneratorState(generator).state_dict(), "generator"), on_device


def size_of(form: Form) -> int:
    """The bytes of its tensors."""
    sizes: list[int] = []
    plain.map_tensors(form, lambda tensor: sizes.append(tensor.numel() * tensor.element_size()))
    return sum(sizes)


def _value(node: Node, before: Node | None, survey: Survey) -> Form:
    value = node.value
    if isinstance(value, enum.Enum) and before is not None and _class_of(before) is type(value):
        return "member", value.name
    if type(value) in (set, frozenset):
        return "set", type(value).__name__, [_checked(survey.step_for(item), node) for item in value]
    if isinstance(value, tuple) and type(value) not in (tuple, torch.Size):
        return "list", _container(node, before), None, [("value", _plain(Node(Kind.VALUE, item))) for item in value]
    return "value", _plain(node)


def _parts(node: Node, before: Node | None, survey: Survey) -> list[tuple[Step, Form]]:
    earlier = before.children if before is not None else {}
    return [(_checked(step, node), form_of(part, earlier.get(step), survey)) for step, part in node.children.items()]


def _checked(step: Step, node: Node) -> Step:
    if not isinstance(step, str) and step[0] == "unknown":
        raise NotPlainError(node)
    return step


def _container(node: Node, before: Node | None) -> str:
    """The name by which a restore builds the container, or "" where it has to find one of that class in place."""
    kind = type(node.value)
    if kind in CONTAINERS.values():
        return kind.__name__
    if kind is defaultdict and node.value.default_factory in FACTORIES.values():
        return f"defaultdict {node.value.default_factory.__name__}"
    if before is not None and _class_of(before) is kind:
        return ""
    raise NotPlainError(node)


def _class_of(node: Node) -> object:
    return node.mark[0] if isinstance(node.mark, tuple) else node.mark


def _plain(node: Node) -> Any:
    try:
        return plain.encode(node.value, "value")
    except UsageError:
        raise NotPlainError(node) from None
