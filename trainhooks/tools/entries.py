"""A state dict whose tensors are read or computed only when they are needed, one at a time."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from trainhooks.formats.lazy import LazyWeights
from trainhooks.tensors.identity import identity, is_dense
from trainhooks.tensors.names import metadata_of, set_metadata

_PIECE = 1 << 20


@dataclass(frozen=True, eq=False)
class Dense:
    """An ordinary tensor. Tied names share one of these."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], torch.Tensor]

    @property
    def is_number(self) -> bool:
        """Whether torch can compute with it. Packed 4-bit floats and raw bits are only stored."""
        return not any(mark in str(self.dtype) for mark in ("float4", "bits"))

    def cast(self, dtype: torch.dtype) -> Dense:
        if not (self.dtype.is_floating_point and self.is_number) or dtype == self.dtype:
            return self
        return Dense(dtype, self.shape, lambda: self.read().to(dtype))


@dataclass(frozen=True, eq=False)
class Other:
    """Extra state, a sparse or quantized tensor, or any other value."""

    value: Any

    def read(self) -> Any:
        return self.value


@dataclass(frozen=True)
class Skipped:
    """A tensor that the checkpoint left out."""

    fingerprint: str


Entry = Dense | Other | Skipped


def entries_of(weights: Mapping[str, Any], skipped: Mapping[str, str]) -> OrderedDict[str, Entry]:
    lazy = isinstance(weights, LazyWeights)
    entries: OrderedDict[str, Entry] = OrderedDict((name, Skipped(value)) for name, value in skipped.items())
    tied: dict[Hashable, Dense] = {}
    for name, value in (weights.outline if isinstance(weights, LazyWeights) else weights).items():
        if isinstance(value, torch.Tensor) and is_dense(value) and (lazy or not value.is_meta):
            entry = Dense(value.dtype, tuple(value.shape), partial(_read, weights, name))
            entries[str(name)] = tied.setdefault(identity(value), entry)
        else:
            entries[str(name)] = Other(weights[name])
    return set_metadata(entries, metadata_of(weights))


def _read(weights: Mapping[str, torch.Tensor], name: str) -> torch.Tensor:
    return weights[name].detach()


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def wide_pieces(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """The values in double precision, a few megabytes at a time."""
    for piece in tensor.reshape(-1).split(_PIECE):
        yield piece.to(torch.complex128 if piece.is_complex() else torch.float64)
