"""Cut one epoch's order into the batches of one rank, starting at any position."""

from collections.abc import Iterable, Iterator
from itertools import cycle, islice
from typing import Any, NamedTuple, Protocol

import torch
import xxhash

from trainhooks.data import random_state

# Swapping the global random state costs about as much as drawing a few hundred indices.
_READ_AHEAD = 1024


def derive_seed(*parts: int | str) -> int:
    """Mix the parts into 128 bits. Stored positions rely on this never changing."""
    return xxhash.xxh3_128_intdigest("/".join(map(str, parts)).encode())


class Order(Protocol):
    """The items of one epoch, over all ranks: sample indices, or a batch sampler's batches."""

    def take(self, start: int, count: int) -> list[Any]:
        """Return the items from `start` on, fewer at the end. `start` never goes back."""

    def first(self, count: int) -> list[Any]:
        """Return the epoch's first items, for padding."""


class BuiltInOrder:
    """The indices of a data set, in turn or shuffled. Any position is reached at the same cost."""

    def __init__(self, length: int, shuffle_seed: int | None) -> None:
        self._indices: range | torch.Tensor = range(length)
        if shuffle_seed is not None:
            generator = torch.Generator().manual_seed(shuffle_seed % 2**63)
            self._indices = torch.randperm(length, generator=generator, device="cpu")

    def take(self, start: int, count: int) -> list[Any]:
        part = self._indices[start : start + count]
        return list(part) if isinstance(part, range) else part.tolist()

    def first(self, count: int) -> list[Any]:
        return self.take(0, count)


class SampledOrder:
    """What a user's sampler yields, drawn under a global random state of its own. The sampler may be endless."""

    def __init__(self, sampler: Iterable[Any], seed: int, world_size: int) -> None:
        self._items = self._draw(sampler, seed)
        self._read = 0
        self._head: list[Any] = []
        self._world_size = world_size

    def take(self, start: int, count: int) -> list[Any]:
        items = list(islice(self._items, start - self._read, start - self._read + count))
        self._read = start + len(items)
        return items

    def first(self, count: int) -> list[Any]:
        return self._head[:count]

    def _draw(self, sampler: Iterable[Any], seed: int) -> Iterator[Any]:
        with random_state.preserved():
            random_state.seed_host(seed)
            # A batch sampler may fill the same list again.
            items = (item.copy() if isinstance(item, list) else item for item in sampler)
            chunk = list(islice(items, _READ_AHEAD))
        self._head = chunk[: self._world_size]
        drawn = 0
        while chunk:
            yield from chunk
            drawn += len(chunk)
            with random_state.preserved():
                random_state.seed_host(derive_seed(seed, drawn))
                chunk = list(islice(items, _READ_AHEAD))


class Share(NamedTuple):
    """One rank's part of one step."""

    items: list[Any]
    offset: int  # of its first item, in the epoch's order
    end: int  # the position once every rank has had its part


def shares(order: Order, position: int, size: int, drop_last: bool, rank: int, world_size: int) -> Iterator[Share]:
    """Deal `size` items a step to each rank. The last step is split evenly, padded from the epoch's start."""
    while items := order.take(position, size * world_size):
        if drop_last and len(items) < size * world_size:
            return
        end = position + len(items)
        each = -(-len(items) // world_size)
        if missing := each * world_size - len(items):
            items += islice(cycle(order.first(missing)), missing)
        yield Share(items[rank * each : (rank + 1) * each], position + rank * each, end)
        position = end
