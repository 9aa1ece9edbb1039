"""The gradients that a ZeRO engine has accumulated since its last step, which its own checkpoints drop."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from trainhooks.compat.deepspeed_engine import BF16, STAGE_3, ZeroEngine

# Sets of the parameters that have had a gradient. ZeRO-3 uses the first also without offload.
_SEEN_BY_STAGE_3 = (
    *("_offload_boundary_param_ids", "_offload_copied_param_ids"),
    *("_offload_grad_set_param_ids", "_offload_grad_written_ids"),
)
_SEEN_BY_OFFLOAD = (
    *("_offload_accumulated_param_ids", "_offload_partition_only_param_ids", "_offload_unpublished_param_ids"),
)


def form(engine: ZeroEngine) -> str:
    """The settings that decide where the gradients are kept."""
    source = engine.engine
    return (
        f"ZeRO-{int(source.zero_optimization_stage())}, accumulating {engine.accumulation} batches in "
        f"{source.get_data_types()[1]}{', with offload' * bool(source.zero_use_cpu_optimizer())}"
    )


def capture(engine: ZeroEngine) -> dict[str, Any] | None:
    """The live tensors. None if the engine has just stepped."""
    zero, parameters = engine.zero, list[Any](engine.module.parameters())
    if engine.kind == STAGE_3:
        if not zero._offload_boundary_param_ids:
            return None
        # The ids count all the models that the process has built.
        numbers = {parameter.ds_id: number for number, parameter in enumerate(parameters)}
        seen = {name: sorted(numbers[key] for key in getattr(zero, name)) for name in _SEEN_BY_STAGE_3}
        return {"buffers": list(zero.grad_partitions_flat_buffers.values()), "seen": seen}
    local = {
        (number, name): gradient
        for number, parameter in enumerate(parameters)
        for name in ("grad", "grad_accum")
        if (gradient := getattr(parameter, name, None)) is not None
    }
    if engine.kind == BF16:
        seen = zero.fp32_groups_has_gradients
        has_any = any(map(any, seen))
        return {"local": local, "buffers": zero.fp32_groups_gradients_flat, "seen": seen} if has_any else None
    flats = {index: getattr(group, "flat_partition", None) for index, group in zero.averaged_gradients.items()}
    found = {
        "local": local,
        "reduced": {index: list(group) for index, group in zero.all_grad_tensors.items() if group is not None},
        "compact": {index: flat for index, flat in flats.items() if flat is not None},
    }
    if zero.cpu_offload and zero._offload_accumulated_param_ids:
        zero._wait_for_offload_copies()
        found["offloaded"] = {
            "sums": zero.accumulated_grads_in_cpu,
            "buffers": [item.master.grad for item in engine.partitions()],
            "seen": {name: sorted(getattr(zero, name)) for name in _SEEN_BY_OFFLOAD},
        }
    return found if any(found.values()) else None


def restore(engine: ZeroEngine, stored: Mapping[str, Any] | None) -> None:
    """Drop what the engine has accumulated, and copy in ``stored``, which comes from an engine of the same ``form``."""
    zero, parameters, device = engine.zero, list[Any](engine.module.parameters()), engine.engine.device
    _drop(engine)
    if stored is None:
        return
    if engine.kind == STAGE_3:
        _fill(zero.grad_partitions_flat_buffers.values(), stored["buffers"])
        for name in _SEEN_BY_STAGE_3:
            setattr(zero, name, {parameters[number].ds_id for number in stored["seen"][name]})
        return
    for (number, name), gradient in stored["local"].items():
        setattr(parameters[number], name, gradient.to(device, copy=True))
    if engine.kind == BF16:
        _fill(zero.fp32_groups_gradients_flat, stored["buffers"])
        zero.fp32_groups_has_gradients[:] = map(list, stored["seen"])
        return
    for index, group in stored["reduced"].items():
        zero.all_grad_tensors[index] = [gradient.to(device, copy=True) for gradient in group]
    for index, flat in stored["compact"].items():
        zero._get_compact_grad_partition_buffer(index).flat_partition.copy_(flat)
    if offloaded := stored.get("offloaded"):
        zero.accumulated_grads_in_cpu[:] = [None if item is None else item.clone() for item in offloaded["sums"]]
        _fill([item.master.grad for item in engine.partitions()], offloaded["buffers"])
        for name in _SEEN_BY_OFFLOAD:
            setattr(zero, name, set(offloaded["seen"][name]))


def _drop(engine: ZeroEngine) -> None:
    zero = engine.zero
    zero.zero_grad()
    if engine.kind not in (BF16, STAGE_3):
        for table in (zero.all_grad_tensors, zero.averaged_gradients):
            table.update(dict.fromkeys(table))
        if zero.cpu_offload:
            zero.reset_cpu_buffers()
            vars(zero).update({name: set() for name in _SEEN_BY_OFFLOAD})


def _fill(buffers: Any, stored: list[torch.Tensor]) -> None:
    for buffer, values in zip(buffers, stored, strict=True):
        buffer.copy_(values)
