"""Cheap facts about a model's weights: whether they are finite, and a sample that tells them from others."""

from __future__ import annotations

import math
from collections.abc import Container, Mapping
from typing import Any

import torch
import xxhash

from trainhooks.compat.threads import on_one_core
from trainhooks.tensors.fingerprints import fingerprint
from trainhooks.tensors.identity import is_dense, local_part

_SAMPLED_TENSORS = 64
_SAMPLED_VALUES = 256
_CAST_AT_ONCE = 1 << 22


@on_one_core()
def is_finite(weights: Mapping[str, Any], buffers: Container[str]) -> bool:
    """No NaN anywhere, and no infinity outside buffers, where masks and observers hold it on purpose."""
    for name, value in weights.items():
        tensor = local_part(value)
        if not isinstance(tensor, torch.Tensor) or not is_dense(tensor) or not tensor.numel():
            continue
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        if not tensor.is_floating_point() or "float4" in str(tensor.dtype):
            continue
        parts = (part.float() for part in tensor.reshape(-1).split(_CAST_AT_ONCE)) if tensor.itemsize == 1 else [tensor]
        for part in parts:
            # A finite sum settles it in one pass. Otherwise the extremes tell an overflow from a bad value.
            if not math.isfinite(part.sum().item()):
                extremes = torch.stack(part.aminmax())
                if extremes.isnan().any() or (name not in buffers and extremes.isinf().any()):
                    return False
    return True


def model_sample(weights: Mapping[str, Any]) -> str:
    """A hash of values from across the model, which pairs the two files where no manifest does."""
    names = sorted(name for name, value in weights.items() if isinstance(value, torch.Tensor) and is_dense(value))
    digest = xxhash.xxh3_128()
    for name in names[:: len(names) // _SAMPLED_TENSORS + 1]:
        values = weights[name]
        while values.dim() > 1 and len(values):
            values = values[len(values) // 2]
        digest.update(fingerprint(values.reshape(-1)[:_SAMPLED_VALUES]).encode())
    return digest.hexdigest()
