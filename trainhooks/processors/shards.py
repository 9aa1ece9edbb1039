"""A checkpoint's two ``torch.distributed.checkpoint`` folders, written and read through our storage.

torch's planners decide which rank writes which chunk, and the layout is theirs, so torch's own tools read the result.
The files go through ``storage`` to be hashed, synced and sent to object stores like any other.
"""

from __future__ import annotations

import io
import pickle
import threading
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, BinaryIO

import torch

from trainhooks import storage
from trainhooks.folder.catalogue import Checkpoint
from trainhooks.formats import plain, torch_writer
from trainhooks.formats.manifest import StoredFile
from trainhooks.ranks import Ranks
from trainhooks.tensors.identity import is_dtensor

if TYPE_CHECKING:
    from torch.distributed.checkpoint.planner import SavePlan

MODEL = ".distcp"
TRAINER_STATE = "_trainer_state.distcp"
# The trainer state's tree, with a placeholder for each sharded tensor.
REST = TRAINER_STATE + "/rest.pth"
PLACEHOLDER = "__sharded__"
_METADATA = ".metadata"


def is_sharded(checkpoint: Checkpoint) -> bool:
    return any(file.suffix == REST for file in checkpoint._manifest.files)


def suffixes(world_size: int) -> list[str]:
    names = [_METADATA, *(_part_name(rank) for rank in range(world_size))]
    return [REST, *(f"{folder}/{name}" for folder in (MODEL, TRAINER_STATE) for name in names)]


def split(trainer: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """The tree with placeholders, and the sharded tensors under keys such as ``optimizer.state.0.exp_avg``."""
    paths = (path for path, value in plain.leaves(trainer) if is_dtensor(value))
    sharded: dict[str, torch.Tensor] = {}

    def take_out(tensor: torch.Tensor) -> Any:
        if not is_dtensor(tensor):
            return tensor
        key = ".".join(map(str, next(paths)))
        # Names that hold dots can make two paths read the same.
        while key in sharded:
            key += "'"
        sharded[key] = tensor
        return {PLACEHOLDER: key}

    return plain.map_tensors(trainer, take_out), sharded


def writer_of(suffix: str) -> int:
    """The rank that wrote a part; 0 for any other file."""
    number = storage.basename(suffix).removeprefix("__").partition("_")[0]
    return int(number) if number.isdecimal() else 0


def _part_name(rank: int) -> str:
    return f"__{rank}_0.distcp"


class Folder:
    """One folder as it is written. Making it and ``finish`` are collectives; ``write_part`` is local."""

    def __init__(self, prefix: str, role: str, suffix: str, values: Mapping[str, Any], ranks: Ranks) -> None:
        # Imported here: it takes most of a second, which other processors should not pay.
        from torch.distributed.checkpoint.default_planner import DefaultSavePlanner

        self._prefix, self._role, self._suffix, self._ranks = prefix, role, suffix, ranks
        self._places: dict[Any, Any] = {}
        # Plain tensors come from the leader alone: another rank's buffers may differ, and are stored with that rank.
        own = {name: value for name, value in values.items() if ranks.is_leader or is_dtensor(value)}
        self._planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._planner.set_up_planner(own, is_coordinator=ranks.is_leader)
        local_plans = ranks.gather(ranks.together(self._planner.create_local_plan))

        def plan_all() -> list[SavePlan]:
            plans, metadata = self._planner.create_global_plan(local_plans)
            order = {name: metadata.state_dict_metadata[name] for name in values}
            self._metadata = replace(metadata, state_dict_metadata=order, version="1.0.0")
            return plans

        self._plan = ranks.on_leader(plan_all)[ranks.rank]

    def write_part(self, cancelled: threading.Event) -> StoredFile:
        from torch.distributed.checkpoint.filesystem import _StorageInfo

        name = _part_name(self._ranks.rank)

        def produce(file: BinaryIO) -> None:
            for item in self._plan.items:
                start, data = file.tell(), self._planner.resolve_data(item)
                if isinstance(data, io.BytesIO):
                    file.write(data.getbuffer())
                else:
                    # A view would bring along the whole of its storage.
                    compact = data.layout != torch.strided or data.untyped_storage().nbytes() == data.nbytes
                    torch_writer.write(file, data.detach() if compact else data.detach().to("cpu", copy=True))
                self._places[item.index] = _StorageInfo(name, start, file.tell() - start)

        return self._write(name, produce, cancelled)

    def finish(self) -> StoredFile:
        places = self._ranks.gather(self._places)

        def produce(file: BinaryIO) -> None:
            merged = {index: place for part in places for index, place in part.items()}
            pickle.dump(replace(self._metadata, storage_data=merged), file)

        return self._ranks.on_leader(lambda: self._write(_METADATA, produce, None))

    def _write(self, name: str, produce: Callable[[BinaryIO], None], cancelled: threading.Event | None) -> StoredFile:
        suffix = f"{self._suffix}/{name}"
        return StoredFile(self._role, suffix, storage.write(self._prefix + suffix, produce, cancelled))


class FolderReader:
    """Reads tensors from one folder, each whole or as this rank's shard."""

    def __init__(self, prefix: str, suffix: str, open_file: Callable[[str], BinaryIO]) -> None:
        from trainhooks.formats import dcp

        self._dcp = dcp
        self._open_part: dcp.OpenPart = lambda name: open_file(f"{suffix}/{name}")
        self._metadata = dcp.read_metadata(self._open_part(_METADATA), f"{prefix}{suffix}/{_METADATA}")
        self._targets: dict[str, torch.Tensor] = {}

    @property
    def keys(self) -> list[str]:
        return list(self._metadata.state_dict_metadata)

    def value(self, key: str, receiver: object = None) -> Any:
        """The value at ``key``. A shard for a sharded ``receiver`` is empty until ``fill`` is called."""
        item: Any = self._metadata.state_dict_metadata[key]
        if (
            not is_dtensor(receiver)
            or getattr(item, "size", None) != receiver.shape
            or any(placement.is_partial() for placement in receiver.placements)
        ):
            return self._dcp.read_value(self._metadata, self._open_part, key)
        self._targets[key] = torch.empty_like(receiver, dtype=item.properties.dtype, requires_grad=False)
        return self._targets[key]

    def fill(self) -> None:
        self._dcp.read_into(self._metadata, self._open_part, self._targets)
