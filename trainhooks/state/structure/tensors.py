"""A module's parameters and buffers: how they differ from those that it was built with, and making them so again."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from trainhooks.compat.torch_modules import buffer_table, forward_hook_count, has_own_loading, unsaved_buffers
from trainhooks.tensors.equality import order_in_memory, same_bits
from trainhooks.tensors.identity import Ties, identity, is_dense
from trainhooks.tensors.names import Anatomy, unwrap, unwrapped_buffers, unwrapped_parameters, walk
from trainhooks.weights.receivers import is_expanded

# For each changed tensor, the record that docs/format.md describes; None for a buffer that is gone.
Changes = Mapping[str, Mapping[str, Any] | None]


class _Form(NamedTuple):
    """``tie`` is the first name that has this very tensor, if that is another."""

    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...] | None
    tie: str | None
    is_parameter: bool


# A plain tuple is several times quicker to make.
_Fields = tuple[torch.dtype, torch.Size, tuple[int, ...] | None, str | None, bool]


class Blueprint:
    """The tensors that a module has as a launch builds it."""

    def __init__(self, state: Mapping[str, Any], anatomy: Anatomy) -> None:
        self._forms, root = _forms(state, anatomy), unwrap(anatomy.model)
        self._buffers = {name: weakref.ref(value) for name, value in anatomy.buffers.items()}
        self._hooks = {prefix: forward_hook_count(part) for prefix, part in anatomy.modules}
        # Such a module may make its own tensors fit what it is given.
        self._loaders = {prefix for prefix, part in anatomy.modules if has_own_loading(part, part is root)}

    def changes(self, state: Mapping[str, Any], anatomy: Anatomy) -> tuple[Changes, list[str]]:
        """What a resume can make again; and, in words, what it cannot."""
        now, built = _forms(state, anatomy), self._buffers
        replaced = {name for name, value in anatomy.buffers.items() if name not in built or built[name]() is not value}
        if now == self._forms and not replaced:
            return {}, []
        remade: dict[str, Mapping[str, Any] | None] = {}
        lost, owners = [], dict(anatomy.modules)
        for name in {**self._forms, **now}:
            before, after = self._forms.get(name), now.get(name)
            if (before == after and name not in replaced) or (name in self._forms and before is None):
                continue
            old, new = (_Form(*form) if form else None for form in (before, after))
            if (problem := self._obstacle(name, old, new, owners)) is not None:
                lost += [] if _owner(name) in self._loaders else [f"{name} {problem}"]
            elif new is None:
                remade[name] = None
            elif new.strides is not None:
                remade[name] = {
                    "new_dtype": old is None or old.dtype != new.dtype,
                    "strides": order_in_memory(state[name]),
                    "tie": new.tie,
                    "replaced": name in replaced,
                    "on_cpu": state[name].is_cpu,
                }
        return remade, lost

    def _obstacle(self, name: str, old: _Form | None, new: _Form | None, owners: Mapping[str, Module]) -> str | None:
        """A parameter is known to optimizers, hooks and its layer's settings, none of which a file can rebuild."""
        if old is None or new is None:
            owner = owners.get(_owner(name))
            is_same_layer = owner is not None and self._hooks.get(_owner(name)) == forward_hook_count(owner)
            is_buffer = not any(form.is_parameter for form in (old, new) if form)
            return None if is_buffer and is_same_layer else "is new" if old is None else "is gone"
        if old.is_parameter != new.is_parameter:
            return f"has become a {'parameter' if new.is_parameter else 'buffer'}"
        if new.is_parameter or new.strides is None:
            if old.shape != new.shape:
                return f"has gone from shape {tuple(old.shape)} to {tuple(new.shape)}"
            if old.tie != new.tie:
                return f"is now tied to {new.tie}" if new.tie else f"is no longer tied to {old.tie}"
        return f"has become {new.dtype}" if new.strides is None and old.dtype != new.dtype else None


def _forms(state: Mapping[str, Any], anatomy: Anatomy) -> dict[str, _Fields | None]:
    """None stands for a lazy tensor, which takes any form."""
    forms: dict[str, _Fields | None] = {}
    ties, others = Ties(), dict[int, str]()
    for tensors, is_parameter in ((anatomy.parameters, True), (anatomy.buffers, False)):
        for name, held in tensors.items():
            if not isinstance(value := state.get(name), torch.Tensor):
                continue
            if is_dense(value):
                forms[name] = value.dtype, value.shape, value.stride(), ties.earlier(name, value), is_parameter
            elif is_lazy(value):
                forms[name] = None
            else:
                forms[name] = value.dtype, value.shape, None, others.get(id(held)), is_parameter
                others.setdefault(id(held), name)
    return forms


def _owner(name: str) -> str:
    return name[: name.rfind(".") + 1]


def rebuild(module: Module, values: Mapping[str, Any], changes: Changes, undo: contextlib.ExitStack) -> None:
    """Give the module's tensors the forms that can take ``values``. What they hold is left for the load to fill."""
    owners = dict(walk(module))
    changes = {**_evident_changes(owners, values), **changes}
    parameters = unwrapped_parameters(module) if changes else {}
    device = next((value.device for value in parameters.values()), torch.device("cpu"))
    tensors = {**unwrapped_buffers(module), **parameters} if changes else {}
    for name, change in changes.items():
        owner, leaf, value = owners.get(_owner(name)), name.rpartition(".")[2], values.get(name)
        if owner is None or (change is not None and not (isinstance(value, torch.Tensor) and is_dense(value))):
            continue
        old = parameters.get(name, buffer_table(owner).get(leaf))
        if change is None:
            if leaf in buffer_table(owner):
                _set_buffer(owner, leaf, None, undo)
            continue
        assert value is not None
        if (old is not None and not is_dense(old)) or (name in parameters and parameters[name].shape != value.shape):
            continue
        dtype = value.dtype if old is None or change["new_dtype"] else old.dtype
        place = old.device if old is not None else "cpu" if change["on_cpu"] else device
        tied = tensors.get(change["tie"])
        if name not in parameters and tied is not None and (tied.shape, tied.dtype) == (value.shape, dtype):
            new = tied.detach() if isinstance(tied, torch.nn.Parameter) else tied
        else:
            new = torch.empty_strided(value.shape, change["strides"], dtype=dtype, device=place).copy_(value)
        if old is None or (change["replaced"] and name not in parameters):
            _set_buffer(owner, leaf, new, undo)
            tensors[name] = new
        else:
            undo.callback(setattr, old, "data", old.data)
            old.data = new


def _evident_changes(owners: Mapping[str, Module], values: Mapping[str, Any]) -> Changes:
    """The buffers that could take their values in no other way, for a checkpoint that has no record of changes."""
    found = {}
    first: dict[Hashable, torch.Tensor] = {}
    for prefix, owner in owners.items():
        for leaf, buffer in buffer_table(owner).items():
            value = values.get(prefix + leaf)
            if not isinstance(value, torch.Tensor) or leaf in unsaved_buffers(owner) or not is_dense(value):
                continue
            if buffer is not None and (not is_dense(buffer) or buffer.is_meta):
                continue
            is_blank = buffer is None or (not buffer.numel() and buffer.shape != value.shape)
            is_integer = buffer is not None and not (buffer.is_floating_point() or buffer.is_complex())
            truncates = is_integer and value.is_floating_point() and not torch.equal(value, value.round())
            is_split = buffer is not None and not same_bits(first.setdefault(identity(buffer), value), value)
            fits = buffer is not None and buffer.shape == value.shape
            if is_blank or (fits and (truncates or is_split or (buffer is not None and is_expanded(buffer)))):
                found[prefix + leaf] = as_stored(value, new_dtype=truncates)
    return found


def as_stored(value: torch.Tensor, *, new_dtype: bool) -> Mapping[str, Any]:
    """The change that gives a buffer a tensor of its own, in the form of ``value``."""
    return {"new_dtype": new_dtype, "strides": order_in_memory(value), "tie": None, "replaced": True, "on_cpu": False}


def _set_buffer(owner: Module, leaf: str, tensor: torch.Tensor | None, undo: contextlib.ExitStack) -> None:
    table: Any = buffer_table(owner)
    if leaf in table:
        undo.callback(table.__setitem__, leaf, table[leaf])
    else:
        undo.callback(table.pop, leaf)
        # An attribute that stood in for the buffer, such as None, would hide it.
        if leaf in vars(owner):
            undo.callback(vars(owner).__setitem__, leaf, vars(owner).pop(leaf))
    table[leaf] = tensor
