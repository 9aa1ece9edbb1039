"""Which rank writes which chunk of a sharded checkpoint, and the metadata that says where each one lies.

Both take the leader some time for every chunk of every rank, and come out the same at each save of an ordinary job. So
the ranks remember what they last told it, and it works them out again only when one of them has something else to say.
torch's global planner is not used: it compares a tensor's chunks in pairs, and its plans would all go to every rank.
"""

from __future__ import annotations

import functools
import itertools
import math
import pickle
import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch

from trainhooks.compat.versions import with_version
from trainhooks.errors import UsageError
from trainhooks.ranks import Ranks

if TYPE_CHECKING:
    from torch.distributed.checkpoint.planner import WriteItem

T = TypeVar("T")
R = TypeVar("R")
_Shape = tuple[int, ...]


class Chunk(NamedTuple):
    """A part of the tensor at ``key``. A value that is no tensor has only its key."""

    key: str
    offsets: _Shape = ()
    sizes: _Shape = ()
    whole: _Shape = ()
    dtype: torch.dtype | None = None

    @classmethod
    def of(cls, item: WriteItem) -> Chunk:
        if (data := item.tensor_data) is None:
            return cls(item.index.fqn)
        shapes = map(tuple, (data.chunk.offsets, data.chunk.sizes, data.size))
        return cls(item.index.fqn, next(shapes), next(shapes), next(shapes), data.properties.dtype)


# A chunk, with its first byte and its length in its rank's file.
Placed = tuple[Chunk, int, int]

_REMEMBERED: weakref.WeakKeyDictionary[Ranks, dict[Hashable, tuple[Any, Any]]] = weakref.WeakKeyDictionary()


def remembered(ranks: Ranks, topic: Hashable, own: T, combine: Callable[[list[T]], R]) -> R:
    """A collective. ``combine`` gets every rank's value on the leader, and an empty list elsewhere.

    It is not called while each rank's value is what it was the last time.
    """
    known = _REMEMBERED.setdefault(ranks, {})
    if ranks.maximum([topic not in known or known[topic][0] != own])[0]:
        known.pop(topic, None)
        known[topic] = own, ranks.together(lambda: combine(ranks.gather(own)))
    result: R = known[topic][1]
    return result


def own_share(ranks: Ranks, topic: str, held: list[Chunk]) -> list[bool]:
    """A collective. For each chunk that this rank holds, whether it is the one to write it."""

    def share(everyones: list[list[Chunk]]) -> int:
        return ranks.on_leader(lambda: assign(everyones))[ranks.rank]

    mask = remembered(ranks, (topic, "share"), held, share)
    return [bool(mask >> position & 1) for position in range(len(held))]


def assign(everyones: Sequence[Sequence[Chunk]]) -> list[int]:
    """For each rank, a bit for each of its chunks. One that several hold goes to whichever has the least to write."""
    holders: defaultdict[Chunk, list[tuple[int, int]]] = defaultdict(list)
    for rank, held in enumerate(everyones):
        for position, chunk in enumerate(held):
            holders[chunk].append((rank, position))
    masks, loads = [0] * len(everyones), [0] * len(everyones)
    by_key: defaultdict[str, list[Chunk]] = defaultdict(list)
    for chunk, places in sorted(holders.items(), key=lambda item: len(item[1]) > 1):
        count = math.prod(chunk.sizes)
        # An empty shard may have the offsets of another, by which torch looks chunks up.
        if count or (not math.prod(chunk.whole) and chunk.key not in by_key):
            rank, position = min(places, key=lambda place: loads[place[0]])
            masks[rank] |= 1 << position
            loads[rank] += count * (chunk.dtype.itemsize if chunk.dtype else 1)
            by_key[chunk.key].append(chunk)
    for key in dict.fromkeys(chunk.key for chunk in holders):
        if not _tile(by_key[key]):
            raise UsageError(f"The ranks' shards of {key!r} do not make up one tensor. Shard it alike on all ranks.")
    return masks


def _tile(chunks: Collection[Chunk]) -> bool:
    """Whether these distinct chunks are all the cells of a grid that covers one tensor."""
    if len(kinds := {(chunk.whole, chunk.dtype) for chunk in chunks}) != 1:
        return False
    (whole, _), cells = kinds.pop(), 1
    for axis, length in enumerate(whole if math.prod(whole) else ()):
        spans = sorted({(chunk.offsets[axis], chunk.sizes[axis]) for chunk in chunks})
        if [0, *itertools.accumulate(size for _, size in spans)] != [*(start for start, _ in spans), length]:
            return False
        cells *= len(spans)
    return cells == len(chunks)


def pickled_metadata(keys: Sequence[str], files: Sequence[tuple[str, Sequence[Placed]]]) -> bytes:
    """torch's ``.metadata`` for these values, in this order, from the name and the contents of each file."""
    # Imported here: it takes most of a second, which other processors should not pay.
    from torch.distributed.checkpoint import metadata as meta

    from trainhooks.compat.torch_dcp import StorageInfo

    # Tensors of one shape share these, and so the pickle holds each once.
    @functools.cache
    def extent(offsets: _Shape, sizes: _Shape) -> meta.ChunkStorageMetadata:
        return meta.ChunkStorageMetadata(torch.Size(offsets), torch.Size(sizes))

    items: dict[str, Any] = {}
    places = {}
    for name, contents in files:
        for (key, offsets, sizes, whole, dtype), start, length in contents:
            if dtype is None:
                items[key], index = meta.BytesStorageMetadata(), meta.MetadataIndex(key)
            else:
                if key not in items:
                    items[key] = meta.TensorStorageMetadata(meta.TensorProperties(dtype), torch.Size(whole), [])
                index = meta.MetadataIndex(key, offsets, len(items[key].chunks))
                items[key].chunks.append(extent(offsets, sizes))
            places[index] = StorageInfo(name, start, length)
    ordered = {key: items[key] for key in keys} | items
    return pickle.dumps(with_version(meta.Metadata(ordered, storage_data=places), "1.0.0"))
