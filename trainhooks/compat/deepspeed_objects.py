"""Tell DeepSpeed's engines, optimizers and partitioned parameters from others, without importing it."""

from __future__ import annotations

import sys
from collections.abc import Collection
from typing import Any

import torch

# What ZeRO-3 keeps on each layer, beside the names that start with "ds_".
_ON_LAYERS = frozenset(
    {"_original_parameters", "_external_params", "_ds_child_entered", "all_parameters"}
    | {"applied_pre_backward_ref_cnt", "pre_bwd_fn", "post_bwd_fn"}
)


def is_in_use() -> bool:
    return "deepspeed" in sys.modules


def class_names(value: object) -> list[str]:
    """Of the value's classes, those that are DeepSpeed's, the nearest first."""
    return [base.__name__ for base in type(value).__mro__ if base.__module__.startswith("deepspeed.")]


def is_engine(value: object) -> bool:
    return "DeepSpeedEngine" in class_names(value)


def is_like_ddp(engine: Any) -> bool:
    """Whether the engine only averages gradients, and leaves the whole state to an ordinary optimizer."""
    is_split = engine.mpu is not None or engine.has_moe_layers or class_names(engine)[0] != "DeepSpeedEngine"
    return not (is_split or engine.zero_optimization() or wraps_optimizer(engine.optimizer))


def wraps_optimizer(value: object) -> bool:
    """Whether this is one of the engine's optimizers, which keep master weights around an ordinary one."""
    return "DeepSpeedOptimizer" in class_names(value)


def is_managed(parameter: object) -> bool:
    """Whether ZeRO has taken this parameter over, in any stage."""
    return is_partitioned(parameter) or hasattr(parameter, "_hp_mapping")


def is_partitioned(parameter: object) -> bool:
    """Under ZeRO-3 a parameter is empty, except while it is gathered."""
    return hasattr(parameter, "ds_id") and getattr(parameter, "ds_tensor", None) is not None


def partition_of(parameter: Any) -> torch.Tensor:
    """The values that this rank keeps of a ZeRO-3 parameter. Any other tensor as it is."""
    values: torch.Tensor = parameter.ds_tensor if is_partitioned(parameter) else parameter
    return values


def outline_of(parameter: Any) -> torch.Tensor:
    """A meta tensor with the shape that a ZeRO-3 parameter has when it is gathered."""
    return torch.empty(parameter.ds_shape, dtype=parameter.dtype, device="meta")


def own_attributes(table: Collection[Any]) -> frozenset[str]:
    """The names in a layer's ``__dict__`` that ZeRO-3 has put there."""
    if "_original_parameters" not in table and "ds_id" not in table:
        return frozenset()
    return _ON_LAYERS | {name for name in table if str(name).startswith("ds_")}
