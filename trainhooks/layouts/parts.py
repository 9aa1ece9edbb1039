"""The layout for an engine that partitions its own state: each rank writes its piece of every flattened parameter."""

from __future__ import annotations

import functools
import json
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from trainhooks.errors import DamageError
from trainhooks.folder.catalogue import Record
from trainhooks.formats import bounded_json, plain, safetensors_file, trainer_state
from trainhooks.formats.manifest import MAX_DEPTH, MODEL, TRAINER_STATE, StoredFile
from trainhooks.formats.pieces import Cut, Pieces
from trainhooks.formats.safetensors_stretches import Stretches
from trainhooks.formats.window import window
from trainhooks.layouts.access import Files
from trainhooks.layouts.codec import has_own_format, refuse_half_a_format
from trainhooks.layouts.layout import Layout, Written, write_file
from trainhooks.layouts.side_by_side import side_by_side
from trainhooks.layouts.snapshot import Snapshot
from trainhooks.ranks import Ranks
from trainhooks.tensors.health import is_finite
from trainhooks.tensors.names import metadata_of, set_metadata

FOLDERS = {MODEL: ".parts", TRAINER_STATE: "_trainer_state.parts"}
INDEX = FOLDERS[MODEL] + "/index.json"
# What is not cut: the buffers, and the trainer state that all ranks share.
UNCUT, REST = FOLDERS[MODEL] + "/rest.safetensors", FOLDERS[TRAINER_STATE] + "/rest.pth"


def is_in_parts(record: Record) -> bool:
    return any(file.suffix == INDEX for file in record.manifest.files)


def _part(role: str, rank: int) -> str:
    return f"{FOLDERS[role]}/{rank}{'.safetensors' if role == MODEL else '.pth'}"


class PartsLayout(Layout):
    is_sharded = True

    def check(self, weights: Mapping[str, Any]) -> None:
        super().check(weights)
        refuse_half_a_format(self.codec)
        if not has_own_format(self.codec, MODEL):
            safetensors_file.check(plain.map_tensors(weights, _with_memory))

    def suffixes(self, ranks: Ranks) -> list[str]:
        return [INDEX, UNCUT, REST, *(_part(role, rank) for role in FOLDERS for rank in range(ranks.world_size))]

    def write_shared(self, snapshot: Snapshot, prefix: str) -> Written:
        codec, ranks, weights, parts = self.codec, snapshot.ranks, snapshot.model, snapshot.parts
        assert parts is not None
        write = partial(write_file, snapshot, prefix)

        def write_model() -> list[StoredFile]:
            pieces = {name: weights[name] for name in parts.cuts if weights[name].numel()}
            files = [write(_part(MODEL, ranks.rank), MODEL, partial(codec.save_model_state, pieces), ranks.rank)]
            if ranks.is_leader:
                uncut = {
                    name: value for name, value in weights.items() if name not in parts.cuts and name not in parts.ties
                }
                files.append(write(UNCUT, MODEL, partial(codec.save_model_state, uncut)))
                files.append(write(INDEX, MODEL, lambda file: file.write(_index(snapshot))))
            return files

        def write_trainer_state() -> list[StoredFile]:
            save = partial(codec.save_trainer_state, parts.engine)
            files = [write(_part(TRAINER_STATE, ranks.rank), TRAINER_STATE, save, ranks.rank)]
            if ranks.is_leader:
                save = partial(codec.save_trainer_state, trainer_state.encode(snapshot.trainer))
                files.append(write(REST, TRAINER_STATE, save))
            return files

        first, second = side_by_side(write_model, write_trainer_state, snapshot.cancelled)
        return Written([*first, *second], is_finite(weights, snapshot.buffers))


def _with_memory(tensor: torch.Tensor) -> torch.Tensor:
    """A parameter that no rank holds whole is shown as a meta tensor."""
    return torch.empty(0, dtype=tensor.dtype, device="cpu") if tensor.is_meta else tensor


def _index(snapshot: Snapshot) -> bytes:
    assert snapshot.parts is not None
    weights, cuts = snapshot.model, snapshot.parts.cuts
    tensors = {name: {"dtype": str(weights[name].dtype).removeprefix("torch."), **asdict(cuts[name])} for name in cuts}
    record = {"keys": list(weights), "cuts": tensors, "ties": snapshot.parts.ties, "metadata": metadata_of(weights)}
    return json.dumps(record).encode()


class PartsReader:
    """Opens, and so verifies, a rank's file only when something in it is asked for."""

    def __init__(self, files: Files, read: Callable[[str, str], Any]) -> None:
        self._files, self._read = files, read
        self._model_part = functools.cache(self._open_model_part)
        self.engine_state = functools.cache(lambda rank: plain.decode(read(_part(TRAINER_STATE, rank), TRAINER_STATE)))

    def weights(self) -> OrderedDict[str, Any]:
        """The model's state dict, with ``Pieces`` for each parameter."""
        name = self._files.record.path + INDEX
        with window(self._files[INDEX], name) as view:
            index = bounded_json.parse(view.read(), name, MAX_DEPTH)
        values = dict(plain.decode(self._read(UNCUT, MODEL)))
        try:
            for key, entry in index["cuts"].items():
                cut, dtype = Cut(tuple(entry["shape"]), entry["offset"], entry["chunk"]), vars(torch)[entry["dtype"]]
                if not isinstance(dtype, torch.dtype) or cut.offset + cut.size > cut.chunk * self.world_size:
                    raise ValueError(key)
                values[key] = Pieces(cut, dtype, partial(self._copy, key, cut))
            weights = OrderedDict((key, values[index["ties"].get(key, key)]) for key in index["keys"])
            return set_metadata(weights, index["metadata"])
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise DamageError(f"{name} is not a valid index ({error!r}).") from error

    @property
    def world_size(self) -> int:
        return self._files.record.manifest.world_size

    def _copy(self, key: str, cut: Cut, rank: int, elements: range, into: torch.Tensor) -> None:
        part, start = self._model_part(rank), elements.start - cut.of_rank(rank).start
        if isinstance(part, Stretches):
            part.copy(key, start, into)
        else:
            into.copy_(part[key][start : start + len(into)])

    def _open_model_part(self, rank: int) -> Stretches | Mapping[str, torch.Tensor]:
        suffix, record = _part(MODEL, rank), self._files.record
        if MODEL in record.manifest.readers:
            tensors: Mapping[str, torch.Tensor] = self._read(suffix, MODEL)
            return tensors
        return Stretches(self._files[suffix], record.path + suffix)
