"""``ShardedProcessor``: every rank writes its own part."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any

import torch

from trainhooks import storage
from trainhooks.folder import commit
from trainhooks.folder.catalogue import Checkpoint
from trainhooks.formats.manifest import Manifest, StoredFile
from trainhooks.processors import shards
from trainhooks.processors.processor import CheckpointProcessor, completed
from trainhooks.processors.side_by_side import side_by_side
from trainhooks.state.capture import Snapshot
from trainhooks.tensors.health import is_finite
from trainhooks.tensors.identity import identity


class ShardedProcessor(CheckpointProcessor):
    """For FSDP2 and other DTensor models: the pair is two ``torch.distributed.checkpoint`` folders.

    No rank gathers the state, and a checkpoint loads on any number of ranks. All ranks must see the run folder.
    """

    _every_rank_writes = True

    def _commit(self, snapshot: Snapshot, prefix: str) -> Checkpoint:
        ranks = snapshot.ranks

        def write_parts(target: str) -> Manifest:
            return self._write_parts(snapshot, ranks.broadcast(target))

        def take_part() -> Any:
            # The leader's commit decides where the parts go, once it has claimed their names.
            if ranks.is_leader:
                return commit.commit(prefix, shards.suffixes(ranks.world_size), write_parts)
            return write_parts("")

        checkpoint: Checkpoint = ranks.broadcast(ranks.together(take_part))
        return checkpoint

    def _write_parts(self, snapshot: Snapshot, prefix: str) -> Manifest:
        ranks, cancelled = snapshot.ranks, snapshot.cancelled
        rest, sharded = shards.split(snapshot.trainer)
        rest["meta"] |= {
            "model_sample": None,
            "module_versions": getattr(snapshot.model, "_metadata", None),
            "ties": _ties(snapshot.model),
        }
        model = shards.Folder(prefix, "model", shards.MODEL, snapshot.model, ranks)
        trainer = shards.Folder(prefix, "trainer_state", shards.TRAINER_STATE, sharded, ranks)

        def write_trainer_state() -> list[StoredFile]:
            files = [trainer.write_part(cancelled)]
            if ranks.is_leader:
                digest = storage.write(
                    prefix + shards.REST, lambda file: self.save_trainer_state(rest, file), cancelled
                )
                files.append(StoredFile("trainer_state", shards.REST, digest))
            return files

        def write() -> tuple[list[StoredFile], bool]:
            first, second = side_by_side(lambda: model.write_part(cancelled), write_trainer_state, cancelled)
            return [first, *second], is_finite(snapshot.model, snapshot.buffers)

        results = ranks.gather_all(ranks.together(write))
        files = [model.finish(), trainer.finish(), *(file for written, _ in results for file in written)]
        return completed(snapshot.manifest, sorted(files, key=lambda file: file.suffix), all(ok for _, ok in results))


def _ties(weights: Mapping[str, Any]) -> dict[str, str]:
    """Each later name of a tied tensor, with its first. torch's layout stores the tensor under every name."""
    first: dict[Hashable, str] = {}
    tensors = {name: value for name, value in weights.items() if isinstance(value, torch.Tensor)}
    owners = {name: first.setdefault(identity(value), name) for name, value in tensors.items()}
    return {name: owner for name, owner in owners.items() if owner != name}
