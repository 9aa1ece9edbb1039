"""The one reader of our own checkpoints, in any layout and format version. It reads only what it has verified."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import Any

import torch

from trainhooks import storage
from trainhooks.errors import DamageError, FormatError, StorageError
from trainhooks.folder.catalogue import Record
from trainhooks.formats import detect, pieces, plain, trainer_state
from trainhooks.formats.lazy import LazyWeights
from trainhooks.formats.manifest import COPY, MODEL, RANK, TRAINER_STATE, StoredFile
from trainhooks.formats.trainer_state import StoredState
from trainhooks.layouts import codec as codecs
from trainhooks.layouts import parts, stages
from trainhooks.layouts.access import Files
from trainhooks.layouts.codec import Codec
from trainhooks.layouts.sharded import FOLDERS, METADATA, PLACEHOLDER, REST, TORCH_METADATA, is_sharded
from trainhooks.ranks import Ranks
from trainhooks.tensors.identity import is_dtensor
from trainhooks.tensors.names import metadata_of, set_metadata

log = logging.getLogger(__name__)


class Reader:
    """Its files stay open until ``stack`` closes. Methods that take ``ranks`` are collectives.

    Without a ``codec``, files are read as the library's own processors write them, and ``mapped`` says whether their
    tensors may be views of the files.
    """

    def __init__(
        self,
        record: Record,
        stack: contextlib.ExitStack,
        codec: Codec | None = None,
        *,
        trusted: bool = False,
        mapped: bool = True,
    ) -> None:
        self.record = record
        self._files = Files(record, stack)
        self._sharded = is_sharded(record)
        self._read = functools.partial(_read, self._files, codec, trusted=trusted, mapped=mapped)
        self._trainer_suffix = trainer_state_suffix(record)
        # For a rank that holds a part of the model: the keys that it takes, each with its own name for it.
        self._names: dict[str, str] | None = None
        self._weights: Mapping[str, Any] | None = None
        self.parts = parts.PartsReader(self._files, self._read) if parts.is_in_parts(record) else None

    def open_everywhere(self, ranks: Ranks, *, all_state: bool) -> None:
        """Verify all that the ranks are about to read, and so raise any damage on all of them."""
        # The trainer state also holds the skipped tensors' fingerprints, and a sharded model's module versions.
        needs_trainer_state = all_state or self._sharded or self.record.manifest.skipped
        wanted = [
            file
            for file in self.record.files(MODEL, TRAINER_STATE, COPY)
            if all_state or file.role == MODEL or (needs_trainer_state and file.suffix == self._trainer_suffix)
        ]

        spread = is_spread(self.record)

        def wanted_by(rank: int) -> list[StoredFile]:
            return [file for file in wanted if not spread or (file.rank or 0) % ranks.world_size == rank]

        self._files.check_everywhere(wanted_by, ranks, send=not spread)

    def enter_stage(self, ranks: Ranks) -> None:
        """From now on, give the weights and the trainer state of this rank's stage, if the checkpoint has stages."""
        stored = ranks.together(self.trainer_state)
        if not (among := stages.to_resume(stored, ranks.world_size, self.record.path)):
            return
        self._model_facts, firsts = stored, {rank: stage["ranks"][0] for stage in among for rank in stage["ranks"]}
        self._names = {key: name for name, key in stages.stage_of(among, ranks.rank)["keys"].items()}
        first = self.with_ranks(stored, ranks, lambda rank: [firsts[rank]]).ranks[firsts[ranks.rank]]
        if first is not None and (tree := first.stage) is not None:
            meta = {**tree["meta"], "metrics": stored.metrics, "config": stored.config}
            self.trainer_tree = {**tree, "ranks": self.trainer_tree["ranks"], "meta": meta}

    def take_own_weights(self, ranks: Ranks, of_others: Collection[str]) -> None:
        """From now on, leave out the weights that are for other ranks: by stage if their names clash, else by name."""
        if self.parts is not None:
            return
        self._weights = None if self._sharded else ranks.together(self.weights)
        keys = ranks.together(lambda: self.shards(MODEL).keys) if self._weights is None else list(self._weights)
        if of_others:
            self._names = {key: key for key in keys if key not in of_others}
        if stages.has_renamed(keys) and ranks.world_size == self.record.manifest.world_size:
            self.open_everywhere(ranks, all_state=True)
            self.enter_stage(ranks)

    def weights(self, receivers: Mapping[str, Any] | None = None) -> Mapping[str, Any]:
        """The model's state dict. A sharded checkpoint gives each sharded tensor in ``receivers`` only its shard."""
        if self.parts is not None:
            return self.lazy_weights().whole()
        if not self._sharded:
            stored: Mapping[str, Any] = self._weights or plain.decode(
                self._read(self.record.files(MODEL)[0].suffix, MODEL)
            )
            if self._names is None:
                return stored
            return set_metadata(
                OrderedDict((name, stored[key]) for key, name in self._names.items()), metadata_of(stored)
            )
        if receivers is None:
            return self.lazy_weights().whole()
        shards = self.shards(MODEL)
        names = {key: key for key in shards.keys} if self._names is None else self._names
        values = OrderedDict(
            (name, plain.decode(shards.value(key, receivers.get(name)))) for key, name in names.items()
        )
        shards.fill()
        return set_metadata(values, self._versions)

    def lazy_weights(self) -> LazyWeights:
        """A sharded model's state dict, whose tensors are put together only when they are asked for."""
        self._files.check(self.record.files(MODEL))
        if self.parts is not None:
            return pieces.lazily(self.parts.weights())
        outline, fetch = self.shards(MODEL).outline()
        outline.update({alias: outline[owner] for alias, owner in self._model_facts.ties.items()})
        return set_metadata(LazyWeights(outline, fetch), self._versions)

    def skipped(self) -> Mapping[str, str]:
        """The fingerprint of each tensor that the checkpoint left out."""
        return self.trainer_state().skipped if self.record.manifest.skipped else {}

    @functools.cached_property
    def trainer_tree(self) -> Any:
        """The trainer-state file as it is stored. A sharded checkpoint's has placeholders for its sharded tensors."""
        return self._read(self._trainer_suffix, TRAINER_STATE)

    def trainer_state(self, shards: Shards | None = None) -> StoredState:
        """With ``shards``, each placeholder becomes a stand-in that they can turn into its tensor."""
        tree = self.trainer_tree if shards is None else shards.with_stand_ins(self.trainer_tree)
        return trainer_state.parse(tree, self.record.path)

    def with_ranks(self, stored: StoredState, ranks: Ranks, wanted_by: Callable[[int], Collection[int]]) -> StoredState:
        """``stored`` with the state of those ranks that this one wants, from the files that they wrote."""
        by_rank = {file.rank: file for file in self.record.files(RANK)}
        if not by_rank:
            return stored

        def files_of(rank: int) -> list[StoredFile]:
            return [by_rank[wanted] for wanted in wanted_by(rank) if wanted in by_rank]

        def read() -> StoredState:
            found = {
                file.rank: trainer_state.parse_rank(self._read(file.suffix, RANK), self.record.path + file.suffix)
                for file in files_of(ranks.rank)
            }
            return replace(stored, ranks=tuple(found.get(rank, own) for rank, own in enumerate(stored.ranks)))

        self._files.check_everywhere(files_of, ranks, send=True)
        return ranks.together(read)

    def shards(self, role: str) -> Shards:
        return Shards(self._files, role, self._read)

    @property
    def _versions(self) -> Mapping[str, Any] | None:
        return self._model_facts.module_versions

    @functools.cached_property
    def _model_facts(self) -> StoredState:
        try:
            return self.trainer_state()
        except DamageError as error:
            log.warning("The weights of %s are read without ties and module versions: %s", self.record.path, error)
            return StoredState()


def is_spread(record: Record) -> bool:
    """Whether every rank wrote some of the weights."""
    return is_sharded(record) or parts.is_in_parts(record)


def trainer_state_suffix(record: Record) -> str:
    if parts.is_in_parts(record):
        return parts.REST
    return REST if is_sharded(record) else record.files(TRAINER_STATE)[0].suffix


def _read(files: Files, codec: Codec | None, suffix: str, role: str, *, trusted: bool, mapped: bool) -> Any:
    name, readers = files.record.path + suffix, files.record.manifest.readers
    if role == RANK:
        # A rank's file is in the trainer state's own format if there is one, and in torch's otherwise.
        role, codec = TRAINER_STATE, codec if TRAINER_STATE in readers else None
    writer = readers.get(role)
    if codec is not None and writer is None and _is_from_before(files.record, codec, role, suffix):
        codec = None
    return codecs.read(files[suffix], name, role, codec, writer, trusted=trusted, mapped=mapped)


def _is_from_before(record: Record, codec: Codec, role: str, suffix: str) -> bool:
    """Whether a file that records no format of its own was written before the user's processor came into use."""
    own_suffix = codec.model_suffix if role == MODEL else codec.trainer_state_suffix
    is_other = is_spread(record) or suffix != own_suffix
    return record.manifest.version > 1 and codecs.has_own_format(codec, role) and is_other


def warn_if_unreadable(record: Record, codec: Codec) -> None:
    """Say at the save, and not at the resume, that a processor writes a format for which it has no reader."""
    for role, method in codecs.written_only(codec).items():
        path = record.path + (record.files(MODEL)[0].suffix if role == MODEL else trainer_state_suffix(record))
        with contextlib.suppress(StorageError), storage.open_file(path) as file:
            try:
                detect.read_file(file, path, foreign=False)
            except FormatError as error:
                log.warning(
                    "This run cannot be resumed until %s overrides load_%s too. %s", type(codec).__name__, method, error
                )


class Shards:
    """One folder of a sharded checkpoint. It gives each tensor whole, or as this rank's shard."""

    def __init__(self, files: Files, role: str, read: Callable[[str, str], Any]) -> None:
        # Importing torch.distributed.checkpoint takes a second, and few reads need it.
        from trainhooks.formats import dcp

        suffix = f"{FOLDERS[role]}/{METADATA if files.record.manifest.version > 1 else TORCH_METADATA}"
        self._dcp, self._metadata = dcp, dcp.read_metadata(files[suffix], files.record.path + suffix)
        self._open_part: dcp.OpenPart = lambda name: files[f"{FOLDERS[role]}/{name}"]
        if role in files.record.manifest.readers:
            self._open_part = functools.cache(lambda name: read(f"{FOLDERS[role]}/{name}", role))
        self.keys = list(self._metadata.state_dict_metadata)
        self._targets: dict[str, torch.Tensor] = {}
        self._stand_ins: dict[int, tuple[torch.Tensor, str]] = {}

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

    def outline(self) -> tuple[OrderedDict[str, Any], Callable[[Any], Any]]:
        tree, fetch = self._dcp.outline(self._metadata, lambda key: plain.decode(self.value(key)))
        return OrderedDict(tree), fetch

    def with_stand_ins(self, tree: Any) -> Any:
        """Put a meta tensor in the place of each placeholder, changing the dicts of ``tree``."""
        if type(tree) in (list, tuple):
            return type(tree)(map(self.with_stand_ins, tree))
        if isinstance(tree, dict) and PLACEHOLDER in tree:
            stand_in = torch.empty(1, device="meta")
            self._stand_ins[id(stand_in)] = stand_in, tree[PLACEHOLDER]
            return stand_in
        if isinstance(tree, dict):
            # Not update(), which on a Counter adds.
            for key, value in list(tree.items()):
                tree[key] = self.with_stand_ins(value)
        return tree

    def key_of(self, tensor: torch.Tensor) -> str | None:
        """The key that a stand-in stands for; None for any other tensor."""
        return self._stand_ins[id(tensor)][1] if id(tensor) in self._stand_ins else None
