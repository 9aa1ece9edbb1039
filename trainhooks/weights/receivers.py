"""Survey a model for a load: where each value goes, and which modules run code of their own to take it."""

import contextlib
import copy
import sys
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from trainhooks.compat import fsdp1
from trainhooks.compat.torch_modules import (
    NormBase,
    buffer_table,
    child_table,
    has_own_loading,
    has_own_saving,
    parameter_table,
    set_metadata,
    unsaved_buffers,
)
from trainhooks.tensors.equality import same_bits
from trainhooks.tensors.identity import is_dtensor, like, local_part
from trainhooks.tensors.names import (
    children,
    path_unwrapper,
    rename_owner,
    unwrap,
    unwrapped_state_dict,
    walk,
    wrapped_name,
)
from trainhooks.tensors.subclasses import host_copy

EXTRA_STATE = "_extra_state"


@dataclass(frozen=True)
class Receivers:
    """The places in a model that a load fills, by unwrapped name."""

    tensors: dict[str, torch.Tensor] = field(default_factory=dict)
    owners: dict[str, Module] = field(default_factory=dict)  # of every tensor and every extra state
    hooked: dict[str, Module] = field(default_factory=dict)  # the outermost modules with load hooks, by prefix

    def hooked_prefix(self, name: str) -> str | None:
        """The prefix of the module with load hooks that this name lies under, if any."""
        if self.hooked:
            for end in (0, *(index + 1 for index, letter in enumerate(name) if letter == ".")):
                if name[:end] in self.hooked:
                    return name[:end]
        return None

    def current(self, name: str) -> torch.Tensor:
        """The tensor that has this name now: resharding, or `set_extra_state`, may have replaced it."""
        tensor: torch.Tensor = getattr(self.owners[name], name.rpartition(".")[2])
        return tensor


def survey(model: Module) -> Receivers:
    """Find the receivers, without running any of the model's code."""
    found = Receivers()
    root = unwrap(model)
    pending = [("", model, False)]
    while pending:
        prefix, module, covered = pending.pop()
        if not covered and has_own_loading(module, module is root):
            found.hooked[prefix], covered = module, True
        for name, tensor in _own_tensors(module):
            if name not in unsaved_buffers(module):
                found.tensors[prefix + name] = tensor
                found.owners[prefix + name] = module
        if _has_extra_state(module):
            found.owners[prefix + EXTRA_STATE] = module
        pending.extend((path, child, covered) for path, child in reversed(children(module, prefix)))
    return found


def _own_tensors(module: Module) -> list[tuple[str, torch.Tensor]]:
    slots = (*parameter_table(module).items(), *buffer_table(module).items())
    return [(name, tensor) for name, tensor in slots if tensor is not None]


def _has_extra_state(module: Module) -> bool:
    return type(module).set_extra_state is not Module.set_extra_state


def is_optional(name: str, owner: Module, metadata: Mapping[str, Any]) -> bool:
    """Whether torch lets this key be missing: BatchNorm's counter, in weights from before it existed."""
    path, _, leaf = name.rpartition(".")
    if leaf != "num_batches_tracked" or not isinstance(owner, NormBase):
        return False
    return bool((metadata.get(path, {}).get("version") or 1) < 2)


def obstacle(value: object, receiver: torch.Tensor) -> str | None:
    """Why this value cannot fill this tensor whatever its shape, worded to follow the name of the key."""
    if not isinstance(value, torch.Tensor):
        return f"is a {type(value).__name__} in the weights, where the model has a tensor"
    if is_lazy(value):
        return None if is_lazy(receiver) else "was saved before its lazy module had run, so it has no values"
    if receiver.is_meta:
        return "is on the meta device in the model, where it cannot hold values: call model.to_empty(device=...) first"
    if value.is_meta:
        return "was saved from the meta device, so it has no values"
    if value.is_complex() and not receiver.is_complex():
        return "is complex in the weights and real in the model"
    return None


def derived_keys(model: Module, values: Mapping[str, Any], unknown: Iterable[str]) -> list[str]:
    """Those of the ``unknown`` keys that the model saves itself, as a 4-bit layer does its weight's scales."""
    names = [name for name in unknown if isinstance(values[name], torch.Tensor)]
    # Asking for a state dict may be costly or a collective, so only a layer that adds to it is reason to.
    saved = unwrapped_state_dict(model) if names and any(has_own_saving(part) for _, part in walk(model)) else {}
    return [name for name in names if isinstance(saved.get(name), torch.Tensor)]


def fill_derived(model: Module, values: Mapping[str, torch.Tensor], undo: contextlib.ExitStack) -> list[str]:
    """Write to the tensors that the state dict shows. Returns the keys for which it showed only a copy."""

    def different() -> dict[str, torch.Tensor]:
        held = unwrapped_state_dict(model) if values else {}
        return {name: held[name] for name, value in values.items() if not same_bits(held[name], value)}

    if not (wrong := different()):
        return []
    for name, tensor in wrong.items():
        if tensor.shape == values[name].shape:
            undo.callback(tensor.detach().copy_, host_copy(tensor))
            tensor.detach().copy_(values[name])
    return [name for name, held in different().items() if not same_bits(held, values[name].to(held.dtype))]


def reshard(model: Module) -> None:
    """Make FSDP2 put its shards back where a forward pass left gathered copies, as it does before torch's load."""
    # Where nobody has imported FSDP, which takes a second, nobody uses it.
    if kind := getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", None):
        for _, module in walk(model):
            if isinstance(module, kind):
                module.reshard()


def copy_into(receiver: torch.Tensor, value: torch.Tensor) -> None:
    """Copy in place, so that ties and the optimizer's references hold. Call it under `no_grad`."""
    if is_lazy(value):
        return
    if is_lazy(receiver):
        receiver.materialize(value.shape)
    receiver.copy_(like(value.reshape(()) if value.ndim and not receiver.ndim else value, receiver))


def private_copy(value: Any) -> Any:
    """A copy that the model's own code may keep or change, while the value may belong to a mapped file."""
    return value.detach().clone() if isinstance(value, torch.Tensor) and not is_lazy(value) else copy.deepcopy(value)


def load_through_hooks(
    module: Module, values: Mapping[str, Any], metadata: Mapping[str, Any], *, is_root: bool
) -> tuple[list[str], list[str]] | None:
    """Load with torch's own machinery. Names, in and out, are unwrapped and relative to `module`.

    Returns the missing and the unexpected names, or None if an overridden `load_state_dict` does not tell.
    """
    rename = path_unwrapper(module)
    state = OrderedDict((wrapped_name(module, name), value) for name, value in values.items())
    # `assign=True` leaves a flag in the metadata that it was given, which would replace parameters here.
    versions = {
        path: {key: item for key, item in metadata[rename(path)].items() if key != "assign_to_params_buffers"}
        for path, _ in module.named_modules(remove_duplicate=False)
        if rename(path) in metadata
    }
    with fsdp1.sharded(module):
        state = set_metadata(OrderedDict(fsdp1.for_loading(module, state, like)), versions)
        result = (
            module.load_state_dict(state, strict=False) if is_root else Module.load_state_dict(module, state, False)
        )
    if not isinstance(result, tuple):
        return None
    missing, unexpected = ([rename_owner(name, rename) for name in names] for names in result)
    return missing, unexpected


class Backup:
    """What some modules hold themselves (tensors, attributes, extra state), to be put back if a load fails."""

    def __init__(self, modules: Iterable[Module]) -> None:
        unique = list({id(module): module for module in modules}.values())
        self._extra = [
            (module, copy.deepcopy(module.get_extra_state()))
            for module in unique
            if _has_extra_state(module) and type(module).get_extra_state is not Module.get_extra_state
        ]
        self._tables: list[tuple[dict[str, Any], dict[str, Any]]] = [
            (table, dict(table))
            for module in unique
            for table in (vars(module), parameter_table(module), buffer_table(module), child_table(module))
            if isinstance(table, dict)
        ]
        tensors = {id(tensor): tensor for module in unique for _, tensor in _own_tensors(module)}
        self._tensors = [
            (tensor, type(tensor), local_part(tensor).data, self._copy(tensor)) for tensor in tensors.values()
        ]

    @staticmethod
    def _copy(tensor: torch.Tensor) -> torch.Tensor | None:
        if is_lazy(tensor) or tensor.is_meta:
            return None
        return host_copy(local_part(tensor).detach())

    def restore(self) -> None:
        """Put everything back, in the same objects and the same memory."""
        try:
            for module, state in self._extra:
                module.set_extra_state(state)
        finally:
            for table, content in self._tables:
                table.clear()
                table.update(content)
            for tensor, kind, data, saved in self._tensors:
                # An expanded tensor cannot be written, so no load has changed it either.
                if saved is not None and not is_expanded(data):
                    data.copy_(saved)
                if not is_dtensor(tensor):
                    tensor.data = data
                    tensor.__class__ = kind  # A lazy parameter changes class when it is filled.


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether several elements share one place in memory, so that torch refuses to write to it."""
    if tensor.layout != torch.strided or tensor.is_contiguous():
        return False
    return any(size > 1 and stride == 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
