"""Read the master weights from a folder that DeepSpeed's ``save_checkpoint`` wrote, without DeepSpeed."""

from __future__ import annotations

import re
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from trainhooks import storage
from trainhooks.errors import DamageError, FormatError
from trainhooks.formats import torch_file
from trainhooks.formats.lazy import LazyWeights
from trainhooks.formats.pieces import Cut, Pieces, lazily
from trainhooks.tensors.names import metadata_of, set_metadata

_LATEST = "latest"
_MODEL = "mp_rank_00_model_states.pt"
_OPTIMIZER = re.compile(r"(?:bf16_)?zero_pp_rank_(\d+)_mp_rank_00_optim_states\.pt")
_PART = re.compile(r"(?:bf16_)?zero_pp_rank_\d+_mp_rank_\d+_(?:model|optim)_states\.pt")
_SPLIT_MODEL = re.compile(r"(?:.*mp_rank_(?!00_)\d+_\w+|layer_\d+.*|.*expert_\d+.*|expp_rank_.*)_states\.pt")


def is_part(path: str) -> bool:
    """Whether this is one rank's file, which alone gives no weights."""
    return _PART.fullmatch(storage.basename(path)) is not None


def find(folder: str, names: Sequence[str]) -> str | None:
    """The folder of one save: this one, or that which its ``latest`` file names."""
    if _MODEL in names or any(map(_PART.fullmatch, names)):
        return folder
    if _LATEST not in names or storage.kind(path := storage.join(folder, _LATEST)) != "file":
        return None
    tag = storage.read_bytes(path, 1024).decode(errors="replace").strip()
    if not storage.is_plain_name(tag) or storage.kind(storage.join(folder, tag)) != "folder":
        raise DamageError(f"{path} names {tag!r:.80}, which is no folder beside it. Give one save's folder.")
    return storage.join(folder, tag)


def read(folder: str, *, trusted: bool) -> LazyWeights:
    names = storage.names(folder)
    if split := next(filter(_SPLIT_MODEL.fullmatch, names), None):
        raise FormatError(
            f"{folder} holds {split}, so the model was split into experts, stages or tensor slices, which only its "
            "own code can join. Load it with DeepSpeed, and save the whole weights."
        )
    try:
        weights = _Save(folder, names, trusted).weights()
    except (KeyError, TypeError, IndexError, AttributeError, ValueError, ZeroDivisionError) as error:
        raise FormatError(f"{folder} is not laid out as DeepSpeed's ZeRO checkpoints are ({error!r}).") from error
    return lazily(weights)


class _Save:
    def __init__(self, folder: str, names: Sequence[str], trusted: bool) -> None:
        self._folder, self._names, self._trusted = folder, names, trusted
        self._is_stage_3 = _MODEL not in names
        self._model = self._read_model(0)

    def weights(self) -> Mapping[str, Any]:
        model, shapes = self._model, self._model.get("param_shapes")
        weights = set_metadata(OrderedDict(model["module"]), metadata_of(model["module"]))
        if shapes is None:
            return weights
        optimizers = self._read_optimizers()
        found = dict((self._by_parameter if self._is_stage_3 else self._by_group)(shapes, optimizers))
        if self._is_stage_3 and (frozen := model.get("frozen_param_shapes")):
            models = [model, *map(self._read_model, range(1, len(optimizers)))]
            for name, shape in frozen.items():
                flats = [item["frozen_param_fragments"][name] for item in models]
                found[name] = _pieces(Cut(tuple(shape), 0, len(flats[0])), flats)
        ties = dict(model.get("shared_params") or {})
        weights.update(found | {alias: found[owner] for alias, owner in ties.items() if owner in found})
        for name in [name for name in weights if self._is_stage_3 and name not in model["buffer_names"]]:
            if isinstance(weights[name], torch.Tensor) and weights[name].shape == (0,):
                # With exclude_frozen_parameters, DeepSpeed drops only the first name of a tied parameter.
                if ties.get(name, name) in weights:
                    raise FormatError(f"{self._folder} lacks the values of {name!r}. It may be from before 0.9.")
                del weights[name]
        return weights

    def _by_group(self, shapes: Any, optimizers: Sequence[Any]) -> Iterator[tuple[str, Pieces]]:
        """ZeRO-1 and 2 cut each group as a whole. Its padding, fewer than two elements a rank, is not always stored."""
        first, count = optimizers[0], len(optimizers)
        for index, group in enumerate(shapes):
            flats = [item["single_partition_of_fp32_groups"][index] for item in optimizers]
            gaps = first["param_alignment_paddings"][index] if "param_alignment_paddings" in first else [0] * len(group)
            chunk, offset = len(flats[0]) + (first["group_paddings"][index] if "zero_stage" in first else 0), 0
            for (name, shape), gap in zip(group.items(), gaps, strict=True):
                yield name, _pieces(cut := Cut(tuple(shape), offset, chunk), flats)
                offset += cut.size + gap
            if not 0 <= chunk * count - offset < 2 * count:
                raise self._mixed()

    def _by_parameter(self, shapes: Any, optimizers: Sequence[Any]) -> Iterator[tuple[str, Pieces]]:
        """ZeRO-3 cuts each parameter, and each rank joins its pieces of a group."""
        for index, group in enumerate(shapes):
            flats, base = [item["fp32_flat_groups"][index] for item in optimizers], 0
            for name, shape in group.items():
                cut = Cut(tuple(shape), 0, -(-torch.Size(shape).numel() // len(optimizers)))
                yield name, _pieces(cut, flats, base)
                base += cut.chunk
            if any(len(flat) != base for flat in flats):
                raise self._mixed()

    def _mixed(self) -> FormatError:
        return FormatError(
            f"The partitions in {self._folder} do not add up to its parameters. Its files come from different saves, "
            "or the values were offloaded to NVMe."
        )

    def _read_optimizers(self) -> list[Any]:
        files = {int(found[1]): found[0] for found in map(_OPTIMIZER.fullmatch, self._names) if found}

        def of_rank(rank: int) -> Any:
            name = files.get(rank, f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
            return self._read(name)["optimizer_state_dict"]

        first = of_rank(0)
        count = max(counts) if isinstance(counts := first["partition_count"], list) else counts
        return [first, *map(of_rank, range(1, count))]

    def _read_model(self, rank: int) -> Any:
        return self._read(f"zero_pp_rank_{rank}_{_MODEL}" if self._is_stage_3 else _MODEL)

    def _read(self, name: str) -> Any:
        if name not in self._names:
            raise DamageError(f"{self._folder} lacks {name}: the save did not finish, or it is on another host's disk.")
        with storage.open_file(path := storage.join(self._folder, name)) as file:
            return torch_file.read(file, path, trusted=self._trusted)


def _pieces(cut: Cut, flats: Sequence[torch.Tensor], base: int = 0) -> Pieces:
    # The shape is only what the file says, and decides how much is allocated later.
    for rank, elements in cut.over(range(cut.size)):
        cut.within(flats[rank], base, elements)
    return Pieces(cut, flats[0].dtype, lambda rank, elements, into: into.copy_(cut.within(flats[rank], base, elements)))
