"""Checkpoints of ranks that hold different state, as pipeline stages do.

A *stage* is a set of ranks that hold one state between them, as replicas or as shards. The model's file has the weights
of all stages. The trainer state is that of the leader's stage, and each other stage's first rank stores its own.
"""

from __future__ import annotations

import functools
import re
from collections import OrderedDict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from trainhooks.errors import MismatchError
from trainhooks.formats import plain, trainer_state
from trainhooks.formats.trainer_state import Stage, StoredState
from trainhooks.layouts.snapshot import Snapshot
from trainhooks.tensors.identity import identity
from trainhooks.tensors.names import metadata_of, set_metadata

_RENAMED = re.compile(r"rank_\d+\.")


def renamed(name: str, rank: int) -> str:
    """The key for a tensor whose name an earlier stage has for other values."""
    return f"rank_{rank}.{name}"


def has_renamed(keys: Iterable[str]) -> bool:
    return any(map(_RENAMED.match, keys))


def is_split(stages: Sequence[Stage]) -> bool:
    """Whether the stages are different models, and not replicas of one that have drifted apart."""
    return any(stage["keys"] != stages[0]["keys"] for stage in stages)


def stage_of(stages: Sequence[Stage], rank: int) -> Stage:
    return next(stage for stage in stages if rank in stage["ranks"])


def leads_stage(snapshot: Snapshot) -> bool:
    """Whether this rank stores what its stage shares."""
    return snapshot.ranks.is_leader or any(
        stage["ranks"][0] == snapshot.ranks.rank for stage in snapshot.trainer.stages
    )


def written_keys(snapshot: Snapshot) -> Collection[str]:
    """The keys of the model whose values come from this rank, unless they are sharded."""
    if not snapshot.trainer.stages:
        return snapshot.model.keys() if snapshot.ranks.is_leader else ()
    writers = {key: stage["ranks"][0] for stage in snapshot.trainer.stages[::-1] for key in stage["keys"].values()}
    return {key for key in snapshot.model if writers[key] == snapshot.ranks.rank}


def all_keys(snapshot: Snapshot) -> list[str]:
    """Of the whole model, stage by stage."""
    stages = sorted(snapshot.trainer.stages, key=lambda stage: min(stage["ranks"]))
    return list(dict.fromkeys([*(key for stage in stages for key in stage["keys"].values()), *snapshot.model]))


def stage_tree(snapshot: Snapshot) -> dict[str, Any] | None:
    """The trainer state that goes into this rank's own, if it leads another stage than the leader's."""
    if snapshot.ranks.is_leader or not leads_stage(snapshot):
        return None
    return trainer_state.encode(replace(snapshot.trainer, stages=(), config=None))


def with_all_weights(snapshot: Snapshot) -> Snapshot:
    """Send each stage's weights, none of which are sharded any more, to the leader. A collective."""
    if not snapshot.trainer.stages:
        return snapshot
    copies: dict[Hashable, torch.Tensor] = {}

    def for_sending(tensor: torch.Tensor) -> torch.Tensor:
        # A pickled tensor would land on the sender's device, and a view would bring its whole storage.
        if (key := identity(tensor)) not in copies:
            copies[key] = tensor if snapshot.ranks.is_leader else tensor.to("cpu", copy=True)
        return copies[key]

    own = plain.map_tensors({key: snapshot.model[key] for key in written_keys(snapshot)}, for_sending)
    parts = snapshot.ranks.gather((own, dict(metadata_of(snapshot.model) or {}), snapshot.buffers))
    if not parts:
        return snapshot
    weights, versions, buffers = zip(*parts, strict=True)
    values = merged(weights)
    model = set_metadata(OrderedDict((key, values[key]) for key in all_keys(snapshot)), merged(versions))
    return replace(snapshot, model=model, buffers=frozenset().union(*buffers))


def merged(parts: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """The earliest part's value stands."""
    return functools.reduce(lambda whole, part: {**whole, **part, **whole}, parts, dict[str, Any]())


def to_resume(stored: StoredState, world_size: int, path: str) -> Sequence[Stage]:
    """The stages that these ranks take up. On other ranks, replicas that had drifted all carry on as the leader."""
    if len(stored.ranks) == world_size:
        return stored.stages
    if is_split(stored.stages):
        raise MismatchError(
            f"{path} holds the different models of {len(stored.ranks)} ranks, and cannot be resumed on {world_size}. "
            "Use as many ranks as before, or start a new folder with resume_from and load_all_state=False."
        )
    return ()
