"""From a path to restored objects: find the checkpoint, read it, and hand its contents to the restore."""

from __future__ import annotations

import contextlib
import errno
import os
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from trainhooks import storage
from trainhooks.errors import DamageError, MismatchError, MissingFileError
from trainhooks.folder.catalogue import Checkpoint, Record
from trainhooks.folder.locate import locate, locate_one, locate_with_outputs, read_newest_whole
from trainhooks.folder.outputs import derived_names, refuse_component
from trainhooks.formats.foreign_state import read_training_state
from trainhooks.formats.manifest import TRAINER_STATE
from trainhooks.formats.trainer_state import StoredState
from trainhooks.layouts.codec import Codec
from trainhooks.layouts.layout import RANKS_FOLDER
from trainhooks.layouts.loose import CopiedPair
from trainhooks.layouts.reader import Reader
from trainhooks.layouts.sharded import is_sharded
from trainhooks.ranks import Ranks
from trainhooks.state import foreign
from trainhooks.state.collector import collector_paused
from trainhooks.state.fitting import owned_copy
from trainhooks.state.live import LiveState
from trainhooks.state.parts import engine_loading
from trainhooks.state.parts.stages import names_of_others
from trainhooks.state.restore import LoadReport, Restore, needs_every_rank
from trainhooks.state.training import TrainingState, live_state
from trainhooks.tensors.cloning import cloning_on_every_core
from trainhooks.tensors.identity import is_dtensor
from trainhooks.tensors.names import metadata_of, set_metadata, unwrapped_state_dict
from trainhooks.weights.reading import load_weights


@dataclass(frozen=True)
class Load:
    """One call of ``load_checkpoints``, on every rank."""

    codec: Codec
    state: TrainingState
    ranks: Ranks
    all_state: bool
    strict: bool

    def run(self, source: str | os.PathLike[str]) -> LoadReport:
        path = self.ranks.on_leader(lambda: storage.resolve(source))
        records = self.ranks.on_leader(
            lambda: [locate_one(source, folders=False)] if isinstance(source, Checkpoint) else self._find(path)
        )
        if not records:
            return self._without_manifest(path)
        whole = read_newest_whole(path, records, self._checkpoint)
        if whole.record.manifest.finite:
            return whole.result
        finite = next((other.path for other in records if other.manifest.finite), None)
        caveat = "its weights hold NaN or Inf" + (f"; the newest finite checkpoint is {finite}" if finite else "")
        return replace(whole.result, caveats=(*whole.result.caveats, caveat))

    def _find(self, path: str) -> list[Record]:
        """An output folder stands for its checkpoint, unless it holds all that is wanted: the model's state dict."""
        needs_source = self.all_state or (storage.kind(path) == "folder" and derived_names(path))
        if needs_source and not self.all_state:
            refuse_component(path)
        return locate_with_outputs(path) if needs_source else locate(path)

    def _checkpoint(self, record: Record) -> LoadReport:
        live, ranks = live_state(self.state), self.ranks
        restore = Restore(live, ranks, record.path, self.strict)
        with collector_paused(), contextlib.ExitStack() as stack, restore.undo:
            reader = Reader(record, stack, self.codec)
            reader.open_everywhere(ranks, all_state=self.all_state)
            if self.all_state:
                reader.enter_stage(ranks)
            elif ranks.world_size > 1:
                reader.take_own_weights(ranks, names_of_others(live.model, ranks))
            weights = ranks.together(lambda: _weights(reader, live))
            if not self.all_state:
                return restore.weights(weights, ranks.together(reader.skipped))
            try:
                restore.engine = engine_loading.plan(live, reader, ranks)
                stored = ranks.together(lambda: _fitted_trainer_state(reader, restore))
            except MismatchError as error:
                # An optimizer that does not fit is most often the sign of a model that does not.
                restore.check_weights(weights, ranks.together(reader.skipped))
                raise MismatchError(f"Cannot load {record.path}. {error}") from error
            stored = reader.with_ranks(stored, ranks, lambda rank: [rank])
            if ranks.maximum([needs_every_rank(stored, live, ranks)])[0]:
                stored = reader.with_ranks(stored, ranks, lambda rank: range(record.manifest.world_size))
            return self._noting_progress(stored, lambda: restore.everything(weights, stored))

    def _without_manifest(self, path: str) -> LoadReport:
        """Another tool's checkpoint, or a copy of our pair. Every rank reads it, and the zip's CRCs vouch for it."""
        live, ranks = live_state(self.state), self.ranks
        restore, pair = Restore(live, ranks, path, self.strict), ranks.together(lambda: self._pair_at(path))
        if self.all_state and live.engine is not None:
            raise MismatchError(f"Cannot load {path}. {engine_loading.NOT_AN_ENGINES}")
        copied = ranks.together(pair.trainer_state)
        if copied is not None:
            weights = ranks.together(lambda: pair.weights(copied))
            if not self.all_state:
                return restore.weights(self._own(weights), copied.skipped)
            with restore.undo:
                stored = ranks.together(lambda: restore.fitted(_with_all_ranks(pair, copied), owned_copy))
                return self._noting_progress(stored, lambda: restore.everything(weights, stored))
        if not self.all_state:
            return restore.weights(self._own(ranks.together(lambda: load_weights(path, processor=self.codec))), {})
        found = ranks.together(lambda: read_training_state(path))
        stored = ranks.together(lambda: restore.fitted(foreign.as_stored(found, live), owned_copy))
        return self._noting_progress(
            stored, lambda: restore.everything(found.model, stored, foreign=True, lacking=foreign.lacking(found))
        )

    def _own(self, weights: Mapping[str, Any]) -> Mapping[str, Any]:
        """A stage takes its part of a whole model."""
        if not (others := names_of_others(live_state(self.state).model, self.ranks)):
            return weights
        return set_metadata(
            OrderedDict(item for item in weights.items() if item[0] not in others), metadata_of(weights)
        )

    def _pair_at(self, path: str) -> CopiedPair:
        pair = CopiedPair.at(path, self.codec)
        if pair.model_path is None and pair.trainer_path is None and storage.kind(path) is None:
            raise MissingFileError(errno.ENOENT, f"There is no checkpoint at {path}. Check the path.")
        return pair

    def _noting_progress(self, stored: StoredState, restore: Callable[[], LoadReport]) -> LoadReport:
        report = restore()
        self.state.progress, self.state.metrics = stored.progress, dict(stored.metrics)
        return report


def _weights(reader: Reader, live: LiveState) -> Mapping[str, Any]:
    if live.engine is not None and reader.parts is not None:
        return reader.parts.weights()
    return reader.weights(unwrapped_state_dict(live.model) if is_sharded(reader.record) else {})


def _with_all_ranks(pair: CopiedPair, stored: StoredState) -> StoredState:
    if stored.stages:
        raise MismatchError(
            f"The ranks that saved {pair.prefix} held different state, which only its manifest leads to. Copy all its "
            "files and folders, the .json too, or take the weights alone with load_all_state=False."
        )
    stored = pair.with_ranks(stored)
    if None in stored.ranks:
        raise DamageError(
            f"{pair.prefix} was saved on {len(stored.ranks)} ranks, and lacks the state of rank "
            f"{stored.ranks.index(None)}. Copy its folder {storage.basename(pair.prefix)}{RANKS_FOLDER} too, or take "
            "the weights alone with load_all_state=False."
        )
    return stored


def _fitted_trainer_state(reader: Reader, restore: Restore) -> StoredState:
    if not is_sharded(reader.record):
        with cloning_on_every_core() as clone:
            return restore.fitted(reader.trainer_state(), partial(owned_copy, clone=clone))
    shards = reader.shards(TRAINER_STATE)

    def fit(tensor: torch.Tensor, receiver: torch.Tensor | None) -> torch.Tensor:
        if (key := shards.key_of(tensor)) is None:
            return owned_copy(tensor, receiver)
        value: torch.Tensor = shards.value(key, receiver)
        return owned_copy(value, receiver) if is_dtensor(receiver) and not is_dtensor(value) else value

    stored = restore.fitted(reader.trainer_state(shards), fit)
    shards.fill()
    return stored
