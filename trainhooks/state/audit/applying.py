"""Put stored forms back into live objects.

A stored path leads only where a survey has been, and values go straight into an object's tables. So no file can make
this call a property, a ``__setattr__`` or a constructor of its choice.
"""

from __future__ import annotations

import inspect
import time
import types
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.nn import Module

from trainhooks.compat.torch_modules import buffer_table, child_table, parameter_table, unsaved_buffers
from trainhooks.formats import plain
from trainhooks.state.audit import limits
from trainhooks.state.audit.attached import class_attributes
from trainhooks.state.audit.forms import CONTAINERS, FACTORIES, GENERATOR_KINDS, KEPT, Form
from trainhooks.state.audit.survey import Kind, Node, Path, Step, Survey, find
from trainhooks.state.wrappers import GeneratorState
from trainhooks.tensors.identity import is_dense
from trainhooks.tensors.names import unwrap, walk

CLOCKS: dict[str, Callable[[], float]] = {
    name: getattr(time, name) for clock in ("time", "monotonic", "perf_counter") for name in (clock, f"{clock}_ns")
}

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")
_ABSENT = object()


class NoPlaceError(Exception):
    """The live objects have no place for a stored value."""


class Applier:
    """``device`` is where a tensor goes that was on an accelerator."""

    def __init__(self, survey: Survey, device: torch.device | None) -> None:
        self._survey, self._device = survey, device
        self._made: dict[Path, Any] = {}

    def apply(self, path: Path, form: Form, *, is_new: bool) -> None:
        """``is_new`` says that the job itself added the attribute or the key."""
        parent = find(self._survey.root, path[:-1])
        if len(path) < 2 or parent is None:
            raise NoPlaceError
        if path[-1] not in parent.children and not is_new and form[0] != "absent" and parent.kind is not Kind.DICT:
            raise NoPlaceError
        self._set(parent, path, form)

    def _set(self, parent: Node, path: Path, form: Form) -> None:
        step, current = path[-1], parent.children.get(path[-1])
        value = _ABSENT if form[0] == "absent" else self._build(form, current, path)
        if value is (_ABSENT if current is None else current.value):
            return
        holder = parent.value
        if parent.kind is Kind.OBJECT and isinstance(step, str):
            _set_attribute(holder, step, value, as_buffer=form[0] == "buffer")
        elif parent.kind is Kind.DICT:
            table: Any = OrderedDict if isinstance(holder, OrderedDict) else dict
            if value is _ABSENT:
                table.__delitem__(holder, self._key(step))
            else:
                table.__setitem__(holder, self._key(step), value)
        elif parent.kind is Kind.LIST and current is not None and value is not _ABSENT:
            sequence: Any = deque if isinstance(holder, deque) else list
            sequence.__setitem__(holder, step[1], value)
        elif parent.kind is Kind.TENSOR and step == "requires_grad" and type(value) is bool:
            holder.requires_grad = value
        elif parent.kind is Kind.TENSOR and _may_be_attached(holder, step) and value is not _ABSENT:
            limits.own_dict(holder)[step] = value
        elif parent.kind is Kind.OBJECT and current is not None and step[0] == "class" and value is not _ABSENT:
            kind: type = type(unwrap(holder) if isinstance(holder, Module) else holder)
            type.__setattr__(class_attributes(kind)[step[1]], step[1], value)
        else:
            raise NoPlaceError

    def _build(self, form: Form, current: Node | None, path: Path) -> Any:
        """The value for this place: the one that is there, brought up to date, wherever that can be done."""
        if current is not None and current.kind is Kind.REFERENCE and form[0] not in ("kept", "reference"):
            # What is there belongs to another path, and the saved job had parted the two.
            current = None
        value = self._made[path] = self._value(form, current, path)
        return value

    def _value(self, form: Form, current: Node | None, path: Path) -> Any:
        there: Any = current and current.value
        kind, parts = (None, {}) if current is None else (current.kind, current.children)
        match form:
            case ("kept",) if there is not None:
                return there
            case ("value", stored):
                return _refilled(there, plain.decode(plain.map_tensors(stored, torch.clone)))
            case ("buffer", inner):
                return self._value(inner, current, path)
            case ("tensor", torch.Tensor() as stored, in_place, on_device, requires_grad):
                return self._tensor(there, stored, in_place, on_device, requires_grad)
            case ("reference", home) if kind is Kind.TENSOR and self._is_vacant(home):
                # A state dict has brought the tensor back here, and the place that shared it has yet to get it.
                self._made[home] = there
                self.apply(home, form, is_new=True)
                return there
            case ("reference", home):
                return self._object_at(home)
            case ("generator", name, state, on_device):
                fits = kind is Kind.GENERATOR and isinstance(there, GENERATOR_KINDS[name])
                state = plain.decode(state)
                generator = there if fits else self._new_generator(name, state, on_device)
                GeneratorState(generator).load_state_dict(state)
                return generator
            case ("scaler", state) if kind is Kind.SCALER:
                there.load_state_dict(plain.decode(state))
                return there
            case ("member", name) if kind is Kind.VALUE:
                return type(there).__members__[name]
            case ("clock", name):
                return there if there and type(there) in (int, float) else CLOCKS[name]()
            case ("set", name, steps):
                return _refilled(there, CONTAINERS[name](map(self._key, steps)))
            case ("object", items) if current is not None and kind is Kind.OBJECT:
                for step, part in items:
                    if part != KEPT:
                        self._set(current, (*path, step), part)
                return there
            case ("dict", name, items):
                table = {self._key(step): self._build(part, parts.get(step), (*path, step)) for step, part in items}
                return _filled(there if isinstance(there, dict) and kind is not Kind.SERVICE else _empty(name), table)
            case ("list", name, maxlen, forms):
                steps = [("item", index) for index in range(len(forms))]
                values = [self._build(part, parts.get(at), (*path, at)) for at, part in zip(steps, forms, strict=True)]
                if name:
                    return _refilled(there, deque(values, maxlen) if name == "deque" else CONTAINERS[name](values))
                return tuple.__new__(type(there), values) if isinstance(there, tuple) else _filled(there, values)
        raise NoPlaceError

    def _tensor(self, there: Any, stored: torch.Tensor, in_place: bool, on_device: bool, requires_grad: bool) -> Any:
        fits = isinstance(there, torch.Tensor) and is_dense(there) and not there.is_meta and not there.is_inference()
        if in_place and fits and (there.shape, there.dtype) == (stored.shape, stored.dtype):
            # Views of it, and variables of the script's, go on seeing it.
            there.detach().copy_(stored)
            return there
        if isinstance(there, torch.nn.Parameter):
            raise NoPlaceError
        return stored.to(self._device if on_device else None, copy=True).requires_grad_(requires_grad)

    def _new_generator(self, name: str, state: Any, on_device: bool) -> Any:
        if name == "torch":
            return torch.Generator(self._device if on_device else None)
        if name != "numpy":
            return GENERATOR_KINDS[name]()
        if (algorithm := state["state"]["bit_generator"]) not in _BIT_GENERATORS:
            raise NoPlaceError
        return np.random.Generator(getattr(np.random, algorithm)())

    def _key(self, step: Step) -> Any:
        how, key = step
        return key if how == "item" else id(self._object_at(key)) if how == "id" else self._object_at(key)

    def _is_vacant(self, path: Path) -> bool:
        node = find(self._survey.root, path)
        return path not in self._made and (path not in self._survey.objects if node is None else node.value is None)

    def _object_at(self, path: Path) -> Any:
        if path in self._made:
            return self._made[path]
        node = find(self._survey.root, path)
        return self._survey.objects[path] if node is None else node.value


def _may_be_attached(parameter: Any, step: Step) -> bool:
    is_name = isinstance(step, str) and not step.startswith("_")
    return is_name and type(parameter) is torch.nn.Parameter and not hasattr(torch.nn.Parameter, step)


def _empty(name: str) -> Any:
    kind, _, factory = name.partition(" ")
    return defaultdict(FACTORIES[factory]) if kind == "defaultdict" else CONTAINERS[kind]()


def _refilled(there: Any, value: Any) -> Any:
    """``value``, within the container that is there if that is of its kind: the script may hold that one too."""
    if type(there) is not type(value):
        return value
    if type(value) is np.ndarray and (there.shape, there.dtype) == (value.shape, value.dtype) and there.flags.writeable:
        there[...] = value
        return there
    refills = isinstance(value, (list, set, dict)) or (type(value) is deque and there.maxlen == value.maxlen)
    return _filled(there, value) if refills else value


def _filled(container: Any, items: Any) -> Any:
    base: Any = next(kind for kind in (OrderedDict, dict, set, deque, list) if isinstance(container, kind))
    base.clear(container)
    (base.extend if base in (list, deque) else base.update)(container, items)
    return container


def _set_attribute(holder: Any, name: str, value: Any, *, as_buffer: bool) -> None:
    owner = unwrap(holder) if isinstance(holder, Module) else holder
    kind: type = type(owner)
    table: Any = limits.own_dict(owner)
    hides_method = name not in table and type(inspect.getattr_static(kind, name, None)) is types.FunctionType
    if name.startswith("__") or hides_method or name in limits.ignored(owner):
        raise NoPlaceError
    if (member := limits.reading_of(kind).slots.get(name)) is not None:
        member.__delete__(owner) if value is _ABSENT else member.__set__(owner, value)
        return
    if isinstance(owner, Module):
        table = _table_for(owner, name, value, as_buffer)
        if name == "training":
            # A wrapper such as DDP has a flag of its own, which the script may ask.
            for _, wrapper in walk(holder):
                if wrapper is owner:
                    break
                limits.own_dict(wrapper)[name] = value
    if value is _ABSENT:
        del table[name]
    else:
        table[name] = value


def _table_for(module: Module, name: str, value: Any, as_buffer: bool) -> Any:
    table = limits.own_dict(module)
    if as_buffer and name not in buffer_table(module):
        table.pop(name, None)
        unsaved_buffers(module).add(name)
        return buffer_table(module)
    tables = {
        torch.Tensor: buffer_table(module),
        torch.nn.Parameter: parameter_table(module),
        Module: child_table(module),
    }
    for kind, registered in tables.items():
        if name in registered:
            if value is not None and value is not _ABSENT and not isinstance(value, kind):
                raise NoPlaceError
            return registered
    if isinstance(value, Module):
        table.pop(name, None)
        return child_table(module)
    return table
