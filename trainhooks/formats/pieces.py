"""Tensors that are flattened and cut into one piece for each rank, and putting any stretch of one together again."""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainhooks.errors import DamageError
from trainhooks.formats.lazy import Deferred, LazyWeights
from trainhooks.tensors.names import metadata_of, set_metadata


@dataclass(frozen=True)
class Cut:
    """Rank ``(offset + i) // chunk`` has element ``i``. Three numbers say this for any number of ranks."""

    shape: tuple[int, ...]
    offset: int
    chunk: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def of_rank(self, rank: int) -> range:
        start, stop = (min(max(edge * self.chunk - self.offset, 0), self.size) for edge in (rank, rank + 1))
        return range(start, stop)

    def over(self, wanted: range) -> Iterator[tuple[int, range]]:
        """Each rank that has some of these elements, with the ones that it has."""
        start = wanted.start
        while start < wanted.stop:
            rank = (self.offset + start) // self.chunk
            stop = min((rank + 1) * self.chunk - self.offset, wanted.stop)
            yield rank, range(start, stop)
            start = stop

    def within(self, flat: torch.Tensor, base: int, elements: range) -> torch.Tensor:
        """Some of a rank's elements, in a flat tensor that has that rank's chunk at ``base``."""
        start = base + (self.offset + elements.start) % self.chunk if elements else 0
        if flat.ndim != 1 or start + len(elements) > len(flat):
            raise DamageError(f"A partition of shape {tuple(flat.shape)} is too small for the tensors that it lists.")
        return flat.detach()[start : start + len(elements)]


@dataclass(frozen=True, eq=False)
class Pieces:
    """A stored tensor. ``read(rank, elements, into)`` copies from one rank's piece."""

    cut: Cut
    dtype: torch.dtype
    read: Callable[[int, range, torch.Tensor], object]

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.cut.shape)

    def copy_into(self, flat: torch.Tensor, first: int = 0) -> None:
        for rank, elements in self.cut.over(range(first, first + len(flat))):
            self.read(rank, elements, flat[elements.start - first : elements.stop - first])

    def whole(self) -> torch.Tensor:
        tensor = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        self.copy_into(tensor.view(-1))
        return tensor


def lazily(weights: Mapping[str, Any]) -> LazyWeights:
    """A state dict that puts each tensor together when it is asked for. Names that share their ``Pieces`` are tied."""
    deferred, outlines = Deferred(), dict[Pieces, torch.Tensor]()
    for value in weights.values():
        if isinstance(value, Pieces) and value not in outlines:
            outlines[value] = deferred.add(torch.empty(value.shape, dtype=value.dtype, device="meta"), value.whole)
    outline = OrderedDict(
        (name, outlines[item] if isinstance(item, Pieces) else item) for name, item in weights.items()
    )
    return set_metadata(LazyWeights(outline, deferred.fetch), metadata_of(weights))
