"""The layout in which every rank writes its shards, into two ``torch.distributed.checkpoint`` folders.

torch's planner says which chunks a rank holds, and the layout is torch's, so its own tools read the result.
The files go through ``storage`` to be hashed, synced and sent to object stores like any other.
"""

from __future__ import annotations

import io
import itertools
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

import torch

from trainhooks.errors import UsageError
from trainhooks.folder.catalogue import Record
from trainhooks.formats import plain, torch_writer, trainer_state
from trainhooks.formats.manifest import COPY, MODEL, TRAINER_STATE, StoredFile
from trainhooks.formats.trainer_state import Stage
from trainhooks.layouts import stages
from trainhooks.layouts.chunks import Chunk, Placed, own_share, pickled_metadata, remembered
from trainhooks.layouts.codec import has_own_format, refuse_half_a_format
from trainhooks.layouts.layout import Layout, Written, write_file
from trainhooks.layouts.side_by_side import side_by_side
from trainhooks.layouts.snapshot import Snapshot
from trainhooks.ranks import Ranks
from trainhooks.tensors.health import is_finite
from trainhooks.tensors.identity import identity, is_dtensor, mesh_ranks
from trainhooks.tensors.names import metadata_of
from trainhooks.tensors.subclasses import is_wrapper

FOLDERS = {MODEL: ".distcp", TRAINER_STATE: "_trainer_state.distcp"}
# The trainer state's tree, with a placeholder for each sharded tensor.
REST = FOLDERS[TRAINER_STATE] + "/rest.pth"
PLACEHOLDER = "__sharded__"
# torch looks for the hidden name, which many copying tools leave out. Format 1 has only that one.
METADATA, TORCH_METADATA = "metadata.pkl", ".metadata"


def is_sharded(record: Record) -> bool:
    return any(file.suffix == REST for file in record.manifest.files)


class ShardedLayout(Layout):
    is_sharded = True

    def check(self, weights: Mapping[str, Any]) -> None:
        super().check(weights)
        refuse_half_a_format(self.codec)
        for name, value in weights.items():
            if is_wrapper(value):
                raise UsageError(
                    f"{type(self.codec).__name__} cannot hold {name!r}, which is a {type(value).__name__} and not a "
                    "plain tensor. Use CheckpointProcessor."
                )

    def arrange(self, snapshot: Snapshot) -> Snapshot:
        if (tree := stages.stage_tree(snapshot)) is None:
            return snapshot
        return replace(snapshot, own=replace(snapshot.own, stage=_split(tree, snapshot.trainer.stages)[0]))

    def suffixes(self, ranks: Ranks) -> list[str]:
        names = [METADATA, TORCH_METADATA, *map(_part_name, range(ranks.world_size))]
        return [REST, *(f"{folder}/{name}" for folder in FOLDERS.values() for name in names)]

    def write_shared(self, snapshot: Snapshot, prefix: str) -> Written:
        codec, weights = self.codec, snapshot.model
        snapshot.ranks.together(lambda: self.check(weights))
        versions, ties = metadata_of(weights), _ties(weights)
        if snapshot.trainer.stages:
            parts = snapshot.ranks.gather((dict(versions or {}), ties) if stages.leads_stage(snapshot) else ({}, {}))
            versions, ties = (stages.merged(part[index] for part in parts) for index in range(2))
        stored = replace(snapshot.trainer, module_versions=versions, ties=ties)
        rest, sharded = _split(trainer_state.encode(stored), stored.stages)
        model, trainer = _Folder(snapshot, prefix, MODEL, weights), _Folder(snapshot, prefix, TRAINER_STATE, sharded)

        def write_model() -> StoredFile:
            return model.write_part(codec.save_model_state if has_own_format(codec, MODEL) else None)

        def write_trainer_state() -> list[StoredFile]:
            files = [trainer.write_part(codec.save_trainer_state if has_own_format(codec, TRAINER_STATE) else None)]
            if snapshot.ranks.is_leader:
                files.append(write_file(snapshot, prefix, REST, TRAINER_STATE, partial(codec.save_trainer_state, rest)))
            return files

        first, second = snapshot.ranks.together(
            lambda: side_by_side(write_model, write_trainer_state, snapshot.cancelled)
        )
        return Written([first, *second, *model.finish(), *trainer.finish()], is_finite(weights, snapshot.buffers))


def _ties(weights: Mapping[str, Any]) -> dict[str, str]:
    """Each later name of a tied tensor, with its first. torch's layout stores the tensor under every name."""
    first: dict[Hashable, str] = {}
    tensors = {name: value for name, value in weights.items() if isinstance(value, torch.Tensor)}
    owners = {name: first.setdefault(identity(value), name) for name, value in tensors.items()}
    return {name: owner for name, owner in owners.items() if owner != name}


def _split(trainer: Mapping[str, Any], among: Sequence[Stage]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The tree with placeholders, and the sharded tensors under keys such as ``optimizer.state.0.exp_avg``."""
    paths = (path for path, value in plain.leaves(trainer) if is_dtensor(value))
    sharded: dict[str, torch.Tensor] = {}
    numbers = {rank: number for number, stage in enumerate(among) for rank in stage["ranks"]}

    def take_out(tensor: torch.Tensor) -> Any:
        if not is_dtensor(tensor):
            return tensor
        key = ".".join(map(str, next(paths)))
        # A mesh may span several stages, whose ranks must all give the tensor one key.
        if numbers and (number := min(numbers[rank] for rank in mesh_ranks(tensor))):
            key = f"stages.{number}.{key}"
        # Names that hold dots can make two paths read the same.
        while key in sharded:
            key += "'"
        sharded[key] = tensor
        return {PLACEHOLDER: key}

    return plain.map_tensors(trainer, take_out), sharded


def _part_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


class _Folder:
    """One folder as it is written. Making it and ``finish`` are collectives; ``write_part`` is local."""

    def __init__(self, snapshot: Snapshot, prefix: str, role: str, values: Mapping[str, Any]) -> None:
        # Imported here: it takes most of a second, which other processors should not pay.
        from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

        self._snapshot, self._prefix, self._role, self._values = snapshot, prefix, role, values
        self._places: list[Placed] = []
        ranks = snapshot.ranks
        # A plain tensor comes from one rank: another's buffers may differ, and are stored with that rank.
        written = stages.written_keys(snapshot) if role == MODEL else ()
        own = {name: value for name, value in values.items() if name in written or is_dtensor(value)}
        self._planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._planner.set_up_planner(own, is_coordinator=ranks.is_leader)
        items = ranks.together(self._planner.create_local_plan).items
        self._items = list(itertools.compress(items, own_share(ranks, role, list(map(Chunk.of, items)))))

    def write_part(self, save: Callable[[Mapping[str, Any], BinaryIO], None] | None) -> StoredFile:
        """``save`` is a processor's own way to write a file. It gets this rank's chunks under their keys."""
        rank = self._snapshot.ranks.rank

        def produce(file: BinaryIO) -> None:
            chunks: OrderedDict[str, Any] = OrderedDict()
            self._places = []
            for item in self._items:
                start, data, key = file.tell(), self._planner.resolve_data(item), item.index.fqn
                if save is not None:
                    chunks[key] = self._values[key] if isinstance(data, io.BytesIO) else _compact(data)
                elif isinstance(data, io.BytesIO):
                    file.write(data.getbuffer())
                else:
                    torch_writer.write(file, _compact(data))
                self._places.append((Chunk.of(item), start, file.tell() - start))
            if save is not None and chunks:
                save(chunks, file)

        return self._write(_part_name(rank), self._role, produce, rank)

    def finish(self) -> list[StoredFile]:
        ranks = self._snapshot.ranks
        keys = (stages.all_keys(self._snapshot) if self._role == MODEL else [*self._values]) if ranks.is_leader else []

        def describe(everyones: list[tuple[list[str], list[Placed]]]) -> bytes:
            return pickled_metadata(keys, [(_part_name(rank), places) for rank, (_, places) in enumerate(everyones)])

        metadata = remembered(ranks, (self._role, METADATA), (keys, self._places), describe)
        if not ranks.is_leader:
            return []

        def produce(file: BinaryIO) -> None:
            file.write(metadata)

        return [self._write(METADATA, self._role, produce), self._write(TORCH_METADATA, COPY, produce)]

    def _write(self, name: str, role: str, produce: Callable[[BinaryIO], None], rank: int | None = None) -> StoredFile:
        return write_file(self._snapshot, self._prefix, f"{FOLDERS[self._role]}/{name}", role, produce, rank)


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """A view would bring the whole of its storage into the file."""
    owns_its_storage = tensor.layout != torch.strided or tensor.untyped_storage().nbytes() == tensor.nbytes
    return tensor.detach() if owns_its_storage else tensor.detach().to("cpu", copy=True)
