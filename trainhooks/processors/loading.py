"""From a path to restored objects: find the checkpoint, verify it, read it, restore it."""

from __future__ import annotations

import contextlib
import errno
import logging
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import torch

from trainhooks import storage
from trainhooks.errors import DamageError, MismatchError, MissingFileError
from trainhooks.folder.catalogue import Checkpoint
from trainhooks.folder.locate import all_damaged, locate, locate_with_outputs
from trainhooks.formats import detect, plain
from trainhooks.formats.foreign_state import read_training_state
from trainhooks.processors import shards
from trainhooks.processors.opening import OpenFile, open_everywhere
from trainhooks.ranks import Ranks
from trainhooks.state.restore import LoadReport, plan_weights, restore_all, restore_weights
from trainhooks.state.stored import StoredState, fitted, from_foreign, is_ours, owned_copy, parse
from trainhooks.state.training import TrainingState
from trainhooks.tensors.health import model_sample
from trainhooks.tensors.identity import is_dtensor
from trainhooks.tensors.names import set_metadata, unwrapped_state_dict
from trainhooks.weights.reading import load_weights

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Readers:
    """How a processor reads each file of a pair, and what it calls them."""

    model: Callable[[BinaryIO], Mapping[str, Any]]
    trainer_state: Callable[[BinaryIO], Mapping[str, Any]]
    model_suffix: str
    trainer_state_suffix: str


def load(
    readers: Readers,
    source: str | os.PathLike[str],
    state: TrainingState,
    ranks: Ranks,
    *,
    load_all_state: bool,
    strict: bool,
) -> LoadReport:
    if isinstance(source, Checkpoint):
        path, candidates = source.path, [source]
    else:
        # An output folder holds whole weights of its own; only the rest of the state has to come from its source.
        find = locate_with_outputs if load_all_state else locate
        path = ranks.on_leader(lambda: storage.resolve(source))
        candidates = ranks.on_leader(lambda: find(path))
    if not candidates:
        return _load_without_manifest(readers, path, state, ranks, load_all_state, strict)
    problems: list[str] = []
    for checkpoint in candidates:
        try:
            report = _load_checkpoint(readers, checkpoint, state, ranks, load_all_state, strict)
        except DamageError as error:
            if len(candidates) == 1:
                raise
            problems.append(str(error))
            log.warning("Passing over a damaged checkpoint: %s", error)
            continue
        if checkpoint._manifest.finite:
            return report
        finite = next((other.path for other in candidates if other._manifest.finite), None)
        caveat = "its weights hold NaN or Inf" + (f"; the newest finite checkpoint is {finite}" if finite else "")
        return replace(report, caveats=(*report.caveats, caveat))
    raise all_damaged(path, problems)


def _load_checkpoint(
    readers: Readers, checkpoint: Checkpoint, state: TrainingState, ranks: Ranks, load_all_state: bool, strict: bool
) -> LoadReport:
    with contextlib.ExitStack() as stack:
        contents = Contents(readers, checkpoint, ranks, stack, all_state=load_all_state)
        weights = ranks.together(lambda: contents.weights(state))
        if not load_all_state:
            return restore_weights(state, ranks, weights, ranks.together(contents.skipped), checkpoint.path, strict)
        try:
            stored = ranks.together(lambda: contents.trainer_state(state))
        except MismatchError as error:
            # An optimizer that does not fit is most often the sign of a model that does not.
            plan_weights(state, ranks, weights, ranks.together(contents.skipped), checkpoint.path, strict)
            raise MismatchError(f"Cannot load {checkpoint.path}. {error}") from error
        return restore_all(state, ranks, weights, stored, checkpoint.path, strict)


class Contents:
    """The verified contents of a checkpoint of either layout. Making one is a collective; its methods are local."""

    def __init__(
        self, readers: Readers, checkpoint: Checkpoint, ranks: Ranks, stack: contextlib.ExitStack, *, all_state: bool
    ) -> None:
        self._readers, self._checkpoint = readers, checkpoint
        self._sharded = shards.is_sharded(checkpoint)
        # The trainer state also holds the skipped tensors' fingerprints, and a sharded model's module versions.
        both = all_state or (bool(checkpoint._manifest.skipped) and not self._sharded)
        files = checkpoint._manifest.files
        wanted = [file for file in files if both or file.role == "model" or file.suffix == shards.REST]
        self._open: OpenFile = open_everywhere(checkpoint, wanted, ranks, stack)
        self._suffixes = {file.role: file.suffix for file in checkpoint._manifest.files}
        self._trainer: Any = None

    def weights(self, state: TrainingState | None) -> Mapping[str, Any]:
        """Sharded as the model of ``state`` is, where the checkpoint is sharded; else whole."""
        if not self._sharded:
            weights: Mapping[str, Any] = plain.decode(self._readers.model(self._open(self._suffixes["model"])))
            return weights
        live = unwrapped_state_dict(state.model) if state else {}
        reader = shards.FolderReader(self._checkpoint.path, shards.MODEL, self._open)
        values = OrderedDict((key, plain.decode(reader.value(key, live.get(key)))) for key in reader.keys)
        reader.fill()
        return set_metadata(values, self._raw_trainer_state()["meta"]["module_versions"])

    def skipped(self) -> Mapping[str, str]:
        if not self._checkpoint._manifest.skipped:
            return {}
        return parse(self._raw_trainer_state(), self._checkpoint.path).skipped

    def trainer_state(self, state: TrainingState) -> StoredState:
        if not self._sharded:
            return fitted(parse(self._raw_trainer_state(), self._checkpoint.path), state, owned_copy)
        reader = shards.FolderReader(self._checkpoint.path, shards.TRAINER_STATE, self._open)
        keys: dict[int, str] = {}

        def with_stand_ins(tree: Any) -> Any:
            if type(tree) in (list, tuple):
                return type(tree)(with_stand_ins(item) for item in tree)
            if isinstance(tree, dict) and shards.PLACEHOLDER in tree:
                stand_in = torch.empty(1, device="meta")
                keys[id(stand_in)] = tree[shards.PLACEHOLDER]
                return stand_in
            if isinstance(tree, dict):
                # Not update(), which on a Counter adds.
                for key, value in list(tree.items()):
                    tree[key] = with_stand_ins(value)
            return tree

        def fit(tensor: torch.Tensor, receiver: torch.Tensor | None) -> torch.Tensor:
            if id(tensor) not in keys:
                return owned_copy(tensor, receiver)
            value: torch.Tensor = reader.value(keys[id(tensor)], receiver)
            return owned_copy(value, receiver) if is_dtensor(receiver) and not is_dtensor(value) else value

        stored = fitted(parse(with_stand_ins(self._raw_trainer_state()), self._checkpoint.path), state, fit)
        reader.fill()
        return stored

    def _raw_trainer_state(self) -> Any:
        if self._trainer is None:
            suffix = shards.REST if self._sharded else self._suffixes["trainer_state"]
            self._trainer = self._readers.trainer_state(self._open(suffix))
        return self._trainer


def _load_without_manifest(
    readers: Readers, path: str, state: TrainingState, ranks: Ranks, load_all_state: bool, strict: bool
) -> LoadReport:
    """Another tool's checkpoint, or a copy of our pair. Every rank reads it, and the zip's CRCs vouch for it."""
    weights, stored = ranks.together(lambda: _read_without_manifest(readers, path, state, load_all_state))
    if stored is None or not load_all_state:
        return restore_weights(state, ranks, weights, stored.skipped if stored else {}, path, strict)
    return restore_all(state, ranks, weights, ranks.together(lambda: fitted(stored, state, owned_copy)), path, strict)


def _read_without_manifest(
    readers: Readers, path: str, state: TrainingState, load_all_state: bool
) -> tuple[Mapping[str, Any], StoredState | None]:
    endings = (readers.trainer_state_suffix, readers.model_suffix, ".pth", ".safetensors")
    prefix = path.removesuffix(next((ending for ending in endings if path.endswith(ending)), ""))
    trainer_path = prefix + readers.trainer_state_suffix
    model_path = next((prefix + ending for ending in endings[1:] if storage.kind(prefix + ending) == "file"), None)
    has_trainer_state = storage.kind(trainer_path) == "file"
    if model_path is None and not has_trainer_state and storage.kind(path) is None:
        raise MissingFileError(errno.ENOENT, f"There is no checkpoint at {path}. Check the path.")
    if has_trainer_state and is_ours(trainer := _read_checked(trainer_path)):
        if model_path is None:
            raise DamageError(f"{trainer_path} has no model file beside it.")
        weights, stored = _read_checked(model_path), parse(trainer, trainer_path)
        if stored.model_sample != model_sample(weights):
            raise MismatchError(f"{model_path} and {trainer_path} come from different saves. Copy the pair again.")
        return plain.decode(weights), stored
    if not load_all_state:
        return load_weights(path), None
    found = read_training_state(path)
    return found.model, from_foreign(found, state)


def _read_checked(path: str) -> Any:
    with storage.open_file(path) as file:
        return detect.read_file(file, path)
