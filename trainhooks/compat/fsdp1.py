"""``FullyShardedDataParallel`` (FSDP1), made to look like FSDP2: state dicts of DTensors under the model's own names.

Its state dicts come through its public calls. Only what it does with its flat parameters in between is private.
"""

from __future__ import annotations

import contextlib
import re
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn import Module

from trainhooks.compat.training import with_local_part

_MESHES: weakref.WeakKeyDictionary[Module, dict[Any, Any]] = weakref.WeakKeyDictionary()
# What torch says of the calls made here, about which the user can do nothing.
_NOISE = re.compile(
    "FSDP.state_dict_type|Please use DTensor|When using ``NO_SHARD``|`_get_pg_default_device`|Multiple backends are"
)


def is_wrapper_class(kind: type) -> bool:
    """Without the slow import where nobody uses it."""
    return issubclass(kind, getattr(sys.modules.get("torch.distributed.fsdp"), "FullyShardedDataParallel", ()))


def is_wrapper(module: Module) -> bool:
    return is_wrapper_class(type(module))


def wrappers(model: Module) -> list[Any]:
    may_have_any = "torch.distributed.fsdp" in sys.modules and torch.distributed.is_initialized()
    return list(filter(is_wrapper, model.modules())) if may_have_any else []


def is_flattened(parameter: torch.Tensor) -> bool:
    """Whether this is a flat parameter, or with ``use_orig_params`` a stretch of one."""
    return is_flat(parameter) or bool(getattr(parameter, "_fsdp_flattened", False))


def is_flat(parameter: torch.Tensor) -> bool:
    """Whether this stands for many tensors, which state dicts have under their own names."""
    return bool(getattr(parameter, "_is_flat_param", False))


def holds_unreduced_gradients(module: Any) -> bool:
    """Under ``no_sync`` the gradient is whole, where the parameter is a shard."""
    flat = module._flat_param if is_wrapper(module) else None
    return flat is not None and flat.grad is not None and flat.grad.shape != flat._sharded_size


def working_tensors(model: Module) -> list[torch.Tensor]:
    """The flat parameters, and their views that stand in the layers. No state dict shares their memory."""
    found = []
    for flat in [wrapper._flat_param for wrapper in wrappers(model) if wrapper._flat_param is not None]:
        places = (*flat._param_infos, *flat._shared_param_infos)
        found += [flat, *(getattr(place.module, place.param_name, None) for place in places)]
    return [tensor for tensor in found if tensor is not None]


def state_dict(model: Module) -> dict[str, Any]:
    """``model.state_dict()``, in which FSDP1 gives this rank's shards. Under FSDP1 it is a collective."""
    with sharded(model) as found:
        state = model.state_dict()
        if found:
            state.update({name: _as_dtensor(value, found[0]) for name, value in state.items()})
    return state


def for_loading(model: Module, values: Mapping[str, Any], like: Callable[[Any, Any], Any]) -> dict[str, Any]:
    """``values``, whole or DTensors, as FSDP1 loads them within ``sharded``. ``like`` shards a whole tensor."""
    found, result = wrappers(model), dict(values)
    for name, held in (model.state_dict() if found else {}).items():
        if not isinstance(value := values.get(name), torch.Tensor) or not isinstance(held, torch.Tensor):
            continue
        if value.shape != held.shape:
            raise ValueError(f"{name} has shape {tuple(value.shape)} in the weights, and {tuple(held.shape)} here")
        result[name] = like(value, dtensor := _as_dtensor(held, found[0]))
        if dtensor is not held:
            dtensor.to_local().copy_(result[name].to_local())
            result[name] = held
    return result


def optimizer_state(model: Module, optimizer: Any, local: dict[str, Any]) -> dict[str, Any]:
    """The optimizer's ``local`` state dict with an entry for each parameter of the model, by name. A collective."""

    def own(value: Any) -> Any:
        # One step count would serve all the parameters of a flat one.
        return value.clone() if type(value) is torch.Tensor and not value.ndim else _as_dtensor(value, found[0])

    with sharded(model) as found:
        state: dict[str, Any] = found[0].optim_state_dict(model, optimizer, local)
        states = {name: {key: own(item) for key, item in items.items()} for name, items in state["state"].items()}
    return {**state, "state": states}


def local_optimizer_state(model: Module, optimizer: Any, by_name: dict[str, Any]) -> dict[str, Any]:
    """The reverse of ``optimizer_state``. A collective."""
    with sharded(model) as found:
        local: dict[str, Any] = found[0].optim_state_dict_to_load(model, optimizer, by_name)
    return local


@contextlib.contextmanager
def sharded(model: Module) -> Iterator[list[Any]]:
    """Have the wrappers, which this yields, give and take shards, whatever the user has set for their own calls."""
    if not (found := wrappers(model)):
        yield found
        return
    from torch.distributed import fsdp

    to_cpu = any(wrapper.cpu_offload.offload_params for wrapper in found)
    settings: tuple[Any, Any, Any] = (
        fsdp.StateDictType.SHARDED_STATE_DICT,
        fsdp.ShardedStateDictConfig(offload_to_cpu=to_cpu),
        fsdp.ShardedOptimStateDictConfig(offload_to_cpu=to_cpu),
    )
    if any(wrapper.sharding_strategy == fsdp.ShardingStrategy.NO_SHARD for wrapper in found):
        # Offloaded from a CPU, all of a parameter's moments would come back as views of one buffer.
        whole = {"offload_to_cpu": False, "rank0_only": False}
        settings = (
            fsdp.StateDictType.FULL_STATE_DICT,
            fsdp.FullStateDictConfig(**whole),
            fsdp.FullOptimStateDictConfig(**whole),
        )
    with _quiet():
        # torch's successor to these calls steps an optimizer that has no state yet, which would change the run.
        before = found[0].set_state_dict_type(model, *settings)
        try:
            yield found
        finally:
            found[0].set_state_dict_type(model, *vars(before).values())


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """``catch_warnings`` would make Python forget which warnings it has shown, and repeat them all after each save."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", _NOISE, Warning, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(entry)


def _as_dtensor(value: Any, root: Any) -> Any:
    """Without a mesh FSDP1 gives a ``ShardedTensor``, whose rows are dealt out as those of a DTensor are."""
    if not hasattr(type(value), "local_shards"):
        return value
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor, Shard

    meshes, group = _MESHES.setdefault(root, {}), value._process_group
    if group not in meshes:
        meshes[group] = DeviceMesh.from_group(group, root.compute_device.type)
    form = torch.empty(value.size(), dtype=value.dtype, device="meta")
    device = "cpu" if root.cpu_offload.offload_params else root.compute_device
    local = next((shard.tensor.detach() for shard in value.local_shards()), torch.empty_like(form[:0], device=device))
    # Given the shard itself, from_local would move it to the mesh's device.
    outline = DTensor.from_local(local.to("meta"), meshes[group], [Shard(0)], shape=form.shape, stride=form.stride())
    return with_local_part(outline, local)
