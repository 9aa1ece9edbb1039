"""Complete weights from a checkpoint that is partial or sharded."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from trainhooks.folder.catalogue import Checkpoint
from trainhooks.formats import plain
from trainhooks.processors.loading import Contents, Readers
from trainhooks.ranks import Ranks
from trainhooks.state.capture import gathered
from trainhooks.state.frozen_base import base_values
from trainhooks.state.training import TrainingState
from trainhooks.tensors.identity import identity
from trainhooks.tensors.names import metadata_of, set_metadata, unwrapped_state_dict
from trainhooks.weights.loading import plan_load


def whole_weights(readers: Readers, checkpoint: Checkpoint, state: TrainingState, ranks: Ranks) -> Mapping[str, Any]:
    """The checkpoint's weights with the frozen base put back: on the leader, and empty elsewhere. A collective."""
    with contextlib.ExitStack() as stack:
        contents = ranks.together(
            lambda: Contents(readers, checkpoint, Ranks(), stack, all_state=False) if ranks.is_leader else None
        )
        skipped = ranks.on_leader(lambda: dict(contents.skipped()) if contents else {})
        base = gathered(
            ranks.together(lambda: base_values(state.model, skipped, state._run.base, checkpoint.path)), ranks
        )
        stored = ranks.together(lambda: contents.weights(None) if contents else {})
    live = unwrapped_state_dict(state.model)
    if not ranks.is_leader:
        return {}
    values = {**stored, **base}
    tied: dict[Hashable, Any] = {}
    whole = OrderedDict(
        (name, tied.setdefault(identity(value), values[name]) if isinstance(value, torch.Tensor) else values[name])
        for name, value in live.items()
        if name in values
    )
    whole.update({name: value for name, value in values.items() if name not in whole})
    encoded: Mapping[str, Any] = plain.encode(set_metadata(whole, metadata_of(stored)), "model")
    return encoded


def put_back_base(readers: Readers, checkpoint: Checkpoint, state: TrainingState, ranks: Ranks) -> None:
    """Return the tensors that an older checkpoint left out to what they were then, so that it can be loaded."""
    if not checkpoint._manifest.skipped:
        return
    with contextlib.ExitStack() as stack:
        skipped = ranks.together(Contents(readers, checkpoint, ranks, stack, all_state=False).skipped)
    base = ranks.together(lambda: base_values(state.model, skipped, state._run.base, checkpoint.path))
    ranks.together(lambda: plan_load(state.model, base, strict=False).apply())
