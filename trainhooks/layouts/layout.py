"""What every layout does alike: one commit, within which each rank writes its files."""

from __future__ import annotations

import abc
import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, BinaryIO

import torch

from trainhooks import storage
from trainhooks.errors import UsageError
from trainhooks.folder import commit
from trainhooks.folder.catalogue import Record
from trainhooks.formats import long_lists, plain, trainer_state
from trainhooks.formats.manifest import RANK, TRAINER_STATE, Manifest, StoredFile, is_safe_suffix
from trainhooks.formats.torch_writer import write as write_torch
from trainhooks.formats.trainer_state import RankState
from trainhooks.layouts import relay
from trainhooks.layouts.access import SharedFolders
from trainhooks.layouts.codec import Codec, has_own_format, is_overridden, own_readers
from trainhooks.layouts.snapshot import Snapshot
from trainhooks.ranks import Ranks

RANKS_FOLDER = "_trainer_state.ranks"
# A few ranks with little more than their random state send it to the leader, so that their checkpoint stays a pair.
# All of them together send no more than this.
_MAX_SENT_BYTES = 1 << 20


@dataclass(frozen=True)
class Written:
    """The files that one rank wrote, and whether the weights in them are finite."""

    files: list[StoredFile]
    finite: bool = True


class Layout(abc.ABC):
    """A subclass says which files hold the model and the shared trainer state, and writes them."""

    # Whether every rank writes weights, and so holds a copy of them and must reach the folder.
    is_sharded = False

    def __init__(self, codec: Codec) -> None:
        self.codec = codec

    def check(self, weights: Mapping[str, Any]) -> None:
        """Refuse now what a save would refuse later."""
        suffixes = (self.codec.model_suffix, self.codec.trainer_state_suffix)
        if suffixes[0] == suffixes[1] or not all(is_safe_suffix(suffix) and "/" not in suffix for suffix in suffixes):
            raise UsageError(f"The file suffixes {suffixes} must differ, start with '.' or '_', and not be '.json'.")

    def senders(self, folder: str, folders: SharedFolders, ranks: Ranks) -> list[int]:
        """The ranks that hand their files on to the leader, since they cannot reach its folder. A collective."""
        cut_off = folders.cut_off(folder, ranks) if self.is_sharded else []
        if cut_off and not folders.may_relay:
            raise UsageError(
                f"Ranks {cut_off} do not see the writer's {folder}, and {type(self.codec).__name__} writes "
                "from every rank. Use a shared disk, a bucket or a mirror, or CheckpointProcessor, which needs none."
            )
        return cut_off

    def arrange(self, snapshot: Snapshot) -> Snapshot:
        """Bring each tensor to the rank that will write it. A collective, on the training thread."""
        return snapshot

    def commit(self, snapshot: Snapshot, prefix: str) -> Record:
        """Write the checkpoint, atomically and durably. A collective, on any thread."""
        snapshot = _under_its_name(snapshot, storage.basename(prefix)).transformed(long_lists.packed)
        run = snapshot.occasion.origin if snapshot.occasion.origin.name else None
        ranks, own_files = snapshot.ranks, self._rank_files(snapshot, storage.parent(prefix))
        senders = self.senders(storage.parent(prefix), snapshot.folders, ranks)

        def write(target: str) -> Manifest:
            # The leader's commit decides where the files go, once it has claimed their names.
            target = ranks.broadcast(target)
            with contextlib.ExitStack() as stack:
                if ranks.rank in senders:
                    target = stack.enter_context(relay.stopover(target, ranks.rank, self.suffixes(ranks)))
                own = ranks.together(lambda: self._write_own(snapshot, target, own_files))
                shared = ranks.together(lambda: self.write_shared(_with_sent_ranks(snapshot, own_files), target))
                if senders:
                    relay.hand_on(snapshot, senders, shared.files, target)
            written = ranks.gather(Written([*shared.files, *own], shared.finite))
            files = sorted((file for part in written for file in part.files), key=lambda file: file.suffix)
            return snapshot.manifest(files, all(part.finite for part in written), own_readers(self.codec))

        def take_part() -> Any:
            suffixes = [*self.suffixes(ranks), *own_files.values()]
            return commit.commit(prefix, suffixes, write, run) if ranks.is_leader else write("")

        record: Record = ranks.broadcast(ranks.together(take_part))
        snapshot.committed.append(record)
        return record

    @abc.abstractmethod
    def suffixes(self, ranks: Ranks) -> list[str]:
        """Of all the files that ``write_shared`` writes, on any rank."""

    @abc.abstractmethod
    def write_shared(self, snapshot: Snapshot, prefix: str) -> Written:
        """Write this rank's part of the model and of the shared trainer state. A collective."""

    @property
    def _encodes_ranks(self) -> bool:
        """Under a sharded layout, a processor's own format has to take parts of the trainer state anyway."""
        return self.is_sharded and has_own_format(self.codec, TRAINER_STATE)

    def _write_own(self, snapshot: Snapshot, prefix: str, own_files: Mapping[int, str]) -> list[StoredFile]:
        if (suffix := own_files.get(rank := snapshot.ranks.rank)) is None:
            return []
        tree = trainer_state.encode_rank(snapshot.own)
        save = partial(self.codec.save_trainer_state, tree) if self._encodes_ranks else partial(write_torch, value=tree)
        return [write_file(snapshot, prefix, suffix, RANK, save, rank)]

    def _rank_files(self, snapshot: Snapshot, folder: str) -> dict[int, str]:
        """The ranks that write their own state, with the suffix of each one's file. The others send it."""
        ranks, cut_off = snapshot.ranks, snapshot.folders.cut_off(folder, snapshot.ranks)
        # A processor that writes the trainer state itself expects all of it, and may be there to encrypt it.
        if ranks.world_size == 1 or (is_overridden(self.codec, "save_trainer_state") and not self._encodes_ranks):
            return {}
        is_large = self.is_sharded or _size(snapshot.own) > _MAX_SENT_BYTES // ranks.world_size
        writes = ranks.gather_all(is_large and not ranks.is_leader and ranks.rank not in cut_off)
        return {rank: f"{RANKS_FOLDER}/{rank}.pth" for rank, does in enumerate(writes) if does}


def write_file(
    snapshot: Snapshot,
    prefix: str,
    suffix: str,
    role: str,
    produce: Callable[[BinaryIO], object],
    rank: int | None = None,
) -> StoredFile:
    return StoredFile(role, suffix, storage.write(prefix + suffix, produce, snapshot.cancelled), rank)


def _under_its_name(snapshot: Snapshot, name: str) -> Snapshot:
    """A processor may give a run's checkpoint another name. If it saves a second one, that is the user's own copy."""
    origin = snapshot.occasion.origin
    if origin.name in (None, name):
        return snapshot
    origin = replace(origin, name=None if snapshot.committed else name)
    return replace(snapshot, occasion=replace(snapshot.occasion, origin=origin))


def _size(own: RankState) -> int:
    """Roughly how many bytes it takes in a file."""
    return sum(
        leaf.numel() * leaf.itemsize if isinstance(leaf, torch.Tensor) else len(leaf) if isinstance(leaf, str) else 8
        for _, leaf in plain.leaves(vars(own))
    )


def _with_sent_ranks(snapshot: Snapshot, own_files: Mapping[int, str]) -> Snapshot:
    """On the leader, the trainer state takes in its own part and that of each rank without a file."""
    ranks, own = snapshot.ranks, snapshot.own
    if len(own_files) == ranks.world_size - 1:
        parts = [own if rank == ranks.leader else None for rank in range(ranks.world_size)]
    else:
        if not ranks.is_leader and ranks.rank not in own_files:
            # A pickled tensor would land on the sender's device, and a view would bring its whole storage.
            own = replace(own, **plain.map_tensors(vars(own), lambda tensor: tensor.to("cpu", copy=True)))
        parts = ranks.gather(None if ranks.rank in own_files else own)
    return replace(snapshot, trainer=replace(snapshot.trainer, ranks=tuple(parts)))
