"""Where the oldest torch that we support differs from the newest."""

from __future__ import annotations

import inspect
import re
from dataclasses import replace
from typing import Any, TypeVar

import torch

from trainhooks.errors import UsageError

T = TypeVar("T")

# None before torch 2.8, and so equal to no tensor's dtype.
FLOAT4: torch.dtype | None = getattr(torch, "float4_e2m1fn_x2", None)
DTYPE_NAME = re.compile(r"(?:b?float|u?int|bits)\d\w*")


def newer_torch_needed(dtype_name: str) -> str:
    return f"has the dtype {dtype_name}, which torch {torch.__version__} lacks. Read it with a newer torch."


def with_version(metadata: T, version: str | None) -> T:
    """A distributed checkpoint's ``Metadata``, which has a version only in later releases of torch."""
    return replace(metadata, version=version) if hasattr(metadata, "version") else metadata  # type: ignore[type-var]


def sliced_like(whole: torch.Tensor, receiver: Any) -> torch.Tensor:
    """This rank's slice of a tensor that every rank holds, laid out as the DTensor ``receiver`` is. No collective."""
    from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

    mesh, placements = receiver.device_mesh, receiver.placements
    if "src_data_rank" in inspect.signature(distribute_tensor).parameters:
        return distribute_tensor(whole, mesh, placements, src_data_rank=None)
    if not all(type(placement) in (Shard, Replicate) for placement in placements):
        raise UsageError(f"Loading a whole tensor into the placements {placements} needs torch 2.7 or later.")
    return DTensor.from_local(whole, mesh, [Replicate()] * mesh.ndim, run_check=False).redistribute(mesh, placements)
