"""From live objects to the contents of a checkpoint's two files. docs/format.md specifies the layout."""

from __future__ import annotations

import logging
import threading
import zlib
from collections.abc import Callable, Hashable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from trainhooks.data import random_state
from trainhooks.errors import UsageError
from trainhooks.formats import plain
from trainhooks.formats.manifest import FORMAT_VERSION, Manifest
from trainhooks.ranks import Ranks
from trainhooks.state.gradients import Gradients, sort_gradients
from trainhooks.state.training import (
    SOLE,
    Stateful,
    TrainingState,
    kinds,
    label,
    loose_parameters,
    numeric_metrics,
    optimized_parameters,
    plain_optimizer,
)
from trainhooks.tensors.fingerprints import local_fingerprint
from trainhooks.tensors.health import model_sample
from trainhooks.tensors.identity import identity, is_dtensor
from trainhooks.tensors.names import unwrapped_buffers, unwrapped_parameters, unwrapped_state_dict, walk

log = logging.getLogger(__name__)

# The parts of the trainer state that belong to objects which may keep the tensors that they are given.
OBJECT_SECTIONS = ("lr_scheduler", "components", "hooks")


@dataclass(frozen=True)
class Snapshot:
    """A checkpoint that is yet to be written. Its tensors are the live ones until they are copied."""

    model: dict[str, Any]
    trainer: dict[str, Any]
    manifest: Manifest
    buffers: frozenset[str]
    ranks: Ranks
    cancelled: threading.Event = field(default_factory=threading.Event)


def check_savable(state: TrainingState, ranks: Ranks, check_model: Callable[[Mapping[str, Any]], None]) -> None:
    """Raise now what a save would raise later."""

    def check() -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        weights = unwrapped_state_dict(state.model)
        check_model(plain.encode({name: value for name, value in weights.items() if not is_lazy(value)}, "model"))
        _own(state, Gradients())
        _refuse_unreduced_gradients(state.model)
        return weights, _shared(state, ranks, {}, Gradients(), optimizers=True)

    _check_same_layout(*ranks.together(check), ranks)


def capture(state: TrainingState, ranks: Ranks, *, optimizers: bool) -> Snapshot:
    """A collective. It changes nothing, the random state included."""

    def collect() -> tuple[dict[str, Any], dict[str, Any], dict[str, Any], dict[str, float]]:
        # This goes first: it has FSDP2 put back the sharded parameters, which are the ones that optimizers hold.
        model = plain.encode(unwrapped_state_dict(state.model), "model")
        parameters = optimized_parameters(state)
        if optimizers:
            _refuse_unreduced_gradients(state.model)
        gradients = sort_gradients(state, parameters, ranks) if optimizers else Gradients()
        shared = _shared(state, ranks, parameters, gradients, optimizers)
        return model, shared, _own(state, gradients), numeric_metrics(state.metrics)

    model, trainer, own, metrics = ranks.together(collect)
    if ranks.world_size > 1:
        _check_same_layout(model, trainer, ranks)
        _check_replicas(state.model, ranks)
        model, trainer = plain.map_tensors((model, trainer), _summed)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # Other threads read these tensors, on other streams.
    skipped = state._run.base.unchanged(model, ranks) if state._run.base else {}
    for name in skipped:
        del model[name]
    buffers = frozenset(unwrapped_buffers(state.model))
    own["buffers"] = _differing_buffers(model, buffers, ranks)
    # Tensors travel between ranks by pickle, which would put each back on the sender's device, and would send
    # the whole of a view's storage, such as a DDP bucket.
    sent = own if ranks.is_leader else plain.map_tensors(own, lambda tensor: tensor.to("cpu", copy=True))
    trainer["ranks"] = ranks.gather(sent)
    trainer["skipped"] = skipped
    trainer["meta"] |= {**asdict(state.progress), "metrics": metrics}
    manifest = Manifest(state.progress, metrics=metrics, skipped=len(skipped), world_size=ranks.world_size)
    return Snapshot(model, trainer, manifest, buffers, ranks)


def gathered(tree: Any, ranks: Ranks) -> Any:
    """The tree with each sharded tensor whole on the leader's CPU, and None in its place elsewhere. A collective."""
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return tree
    done: dict[Hashable, torch.Tensor | None] = {}

    def gather(tensor: torch.Tensor) -> torch.Tensor | None:
        if not is_dtensor(tensor):
            return tensor
        if (key := identity(tensor)) not in done:
            whole = tensor.full_tensor()
            done[key] = whole.cpu() if ranks.is_leader else None
        return done[key]

    with torch.no_grad():
        return plain.map_tensors(tree, gather)


def ddp_wrappers(model: Module) -> list[DistributedDataParallel]:
    return [module for _, module in walk(model) if isinstance(module, DistributedDataParallel)]


def zero_redundancy(optimizer: Any) -> Any:
    """The ZeroRedundancyOptimizer that this is or wraps, if any. Importing the class would take too long."""
    inner = plain_optimizer(optimizer)
    return inner if hasattr(inner, "consolidate_state_dict") else None


def _check_same_layout(model: Mapping[str, Any], trainer: Mapping[str, Any], ranks: Ranks) -> None:
    """Otherwise a save would drop what the leader lacks, or hang in gathering it."""
    if ranks.world_size == 1:
        return
    leaves = plain.leaves({"model": dict(model), **trainer})
    layout = [*model, *(f"{plain.describe(path)} (sharded)" for path, value in leaves if is_dtensor(value))]
    if _is_same("\n".join(layout), ranks):
        return
    layouts = [set(names) for names in ranks.gather_all(layout)]
    odd = sorted(set.union(*layouts) - set.intersection(*layouts))
    raise UsageError(
        f"The ranks hold different state: {f'only some have {odd[0]}' if odd else 'its order differs'}. The model "
        "and components must be built alike on all; pass a part that is one rank's own in per_rank_components."
    )


def _check_replicas(model: Module, ranks: Ranks) -> None:
    if not _is_same(model_sample(unwrapped_parameters(model)), ranks) and ranks.is_leader:
        log.warning(
            "The ranks' parameters differ, and only those of rank %d are saved. Wrap the model in DDP, and change "
            "it alike on all ranks, also in model_weight_initializer.",
            ranks.rank,
        )


def _is_same(text: str, ranks: Ranks) -> bool:
    checksum = zlib.crc32(text.encode())
    highest, lowest = ranks.maximum([checksum, -checksum])
    return highest == -lowest


def _summed(tensor: torch.Tensor) -> torch.Tensor:
    """Tensor parallelism leaves some gradients as a sum over the ranks that is yet to be taken."""
    if not is_dtensor(tensor) or not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    return tensor.redistribute(placements=[Replicate() if part.is_partial() else part for part in tensor.placements])


def _refuse_unreduced_gradients(model: Module) -> None:
    """While its sync is off, FSDP2 keeps gradients to itself, and ``.grad`` shows nothing of them."""
    for _, module in walk(model):
        if not hasattr(type(module), "_get_fsdp_state"):
            continue
        fsdp = module._get_fsdp_state()  # type: ignore[operator]
        for group in filter(None, getattr(fsdp, "_fsdp_param_groups", None) or [fsdp._fsdp_param_group]):
            held = [group._partial_reduce_output]
            for parameter in group.fsdp_params:
                whole = getattr(parameter, "_unsharded_param", None)
                held += [parameter.unsharded_accumulated_grad, getattr(whole, "grad", None)]
            if any(gradient is not None for gradient in held):
                raise UsageError(
                    "FSDP2 holds gradients that it has not reduced, which cannot be saved. Call step_end, epoch_end "
                    "and save only after a backward pass with gradient sync on, or leave the sync on throughout."
                )


def _shared(
    state: TrainingState,
    ranks: Ranks,
    parameters: Mapping[str, Mapping[str, torch.Tensor]],
    gradients: Gradients,
    optimizers: bool,
) -> dict[str, Any]:
    trainer: dict[str, Any] = {
        "optimizer": _optimizer_states(state, ranks) if optimizers else {},
        "lr_scheduler": _states(state._schedulers, "lr_scheduler"),
        "components": _states(state._components, "components"),
        "hooks": _states(state._run.hooks, "hooks"),
        "parameters": _states(loose_parameters(state, parameters), "parameters"),
        "gradients": plain.encode(gradients.sharded, "gradients"),
    }
    trainer["meta"] = {
        "format_version": FORMAT_VERSION,
        "config": state._config,
        "optimizer_names": list(trainer["optimizer"]),
        "lr_scheduler_names": list(trainer["lr_scheduler"]),
        "kinds": kinds(state),
        "optimizer_left_out": not optimizers,
        "optimizer_parameters": {
            owner: {name: list(value.shape) for name, value in named.items()} for owner, named in parameters.items()
        },
        "on_device": _on_device({section: trainer[section] for section in OBJECT_SECTIONS}),
    }
    # A lone optimizer or scheduler is stored bare, ready for its own load_state_dict.
    for section in ("optimizer", "lr_scheduler"):
        trainer[section] = trainer[section].get(SOLE, trainer[section])
    return trainer


def _own(state: TrainingState, gradients: Gradients) -> dict[str, Any]:
    components = _states(state._per_rank_components, "per_rank_components")
    for path, value in plain.leaves(components, ("per_rank_components",)):
        if is_dtensor(value):
            raise UsageError(f"{plain.describe(path)} is sharded across the ranks. Pass it in components.")
    position = state._run.position
    return {
        "random": random_state.capture(),
        "position": plain.encode(position.state_dict(), "the loader's state") if position else None,
        "components": components,
        "on_device": _on_device({"components": components}),
        "gradients": plain.encode(gradients.own, "gradients"),
        "zero_gradients": gradients.zeros,
        # After a pass without sync, DDP's next one leaves each rank's buffers as they are.
        "ddp_syncs_buffers": [bool(wrapper.require_forward_param_sync) for wrapper in ddp_wrappers(state.model)],
    }


def _states(objects: Mapping[str, Stateful], argument: str) -> dict[str, Any]:
    return {name: plain.encode(value.state_dict(), label(argument, name)) for name, value in objects.items()}


def _optimizer_states(state: TrainingState, ranks: Ranks) -> dict[str, Any]:
    states: dict[str, Any] = {}
    for name, optimizer in state._optimizers.items():
        if (zero := zero_redundancy(optimizer)) is None:
            states |= _states({name: optimizer}, "optimizer")
            continue
        # Its state_dict is that of the latest consolidation, however old, and only the receiver has one.
        zero.consolidate_state_dict(to=ranks.leader)
        states |= _states({name: optimizer}, "optimizer") if ranks.is_leader else {name: {}}
    return states


def _on_device(tree: Mapping[str, Any]) -> list[str]:
    return [
        plain.describe(path)
        for path, value in plain.leaves(tree)
        if isinstance(value, torch.Tensor) and not value.is_cpu
    ]


def _differing_buffers(model: Mapping[str, Any], buffers: frozenset[str], ranks: Ranks) -> dict[str, Any]:
    """This rank's buffers that are not the leader's, such as unsynchronised BatchNorm statistics."""
    if ranks.world_size == 1:
        return {}
    own = {name: local_fingerprint(value) for name, value in model.items() if name in buffers and not is_dtensor(value)}
    leaders = ranks.broadcast(own)
    return {name: model[name] for name, value in own.items() if value != leaders.get(name)}
