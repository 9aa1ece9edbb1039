"""Another tool's training state, under the names of this job's objects."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from trainhooks.data import random_state
from trainhooks.formats import plain
from trainhooks.formats.foreign_state import ForeignState
from trainhooks.formats.manifest import Progress
from trainhooks.formats.trainer_state import SOLE, RankState, StoredState
from trainhooks.state.live import LiveState


def as_stored(found: ForeignState, live: LiveState) -> StoredState:
    def for_one_of(objects: Mapping[str, Any], value: Any, argument: str) -> dict[str, Any]:
        return {} if not value else {next(iter(objects)) if len(objects) == 1 else SOLE: plain.encode(value, argument)}

    scalers = [name for name, value in live.components.items() if isinstance(value, torch.amp.GradScaler)]
    base = live.base.fingerprints if live.base else {}
    return StoredState(
        progress=Progress(found.epoch or 0, found.step or 0),
        optimizer=for_one_of(live.optimizers, found.optimizer, "optimizer"),
        lr_scheduler=for_one_of(live.schedulers, found.lr_scheduler, "lr_scheduler"),
        components={scalers[0] if scalers else "scaler": found.scaler} if found.scaler else {},
        ranks=(RankState(random=random_state.from_native(found.random) if found.random else None),),
        # The file cannot say what its base was, so the tensors that this run skips are taken on trust.
        skipped={name: value for name, value in base.items() if name not in found.model},
    )


def lacking(found: ForeignState) -> list[str]:
    counters = {"the epoch count": found.epoch, "the step count": found.step}
    names = [name for name, value in counters.items() if value is None]
    return [*names, "the data position, so the epoch starts again"] if found.batch else names
