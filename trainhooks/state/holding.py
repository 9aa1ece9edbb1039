"""Keep restored state as it is while code that ran before the save runs again."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch

from trainhooks.formats import plain
from trainhooks.state.training import Stateful, TrainingState
from trainhooks.tensors.fingerprints import local_fingerprint


def hold(state: TrainingState) -> Callable[[], None]:
    """Return a function that undoes any later change to components, schedulers and the optimizers' settings."""
    objects = [*state._components.values(), *state._per_rank_components.values(), *state._schedulers.values()]
    before = [copy_of_state(item) for item in objects]
    groups = [group for optimizer in state._optimizers.values() for group in getattr(optimizer, "param_groups", ())]
    settings = [plain.map_tensors({**group, "params": None}, torch.clone) for group in groups]

    def put_back() -> None:
        for item, value in zip(objects, before, strict=True):
            if local_fingerprint(plain.encode(item.state_dict(), "state")) != local_fingerprint(value):
                item.load_state_dict(plain.decode(value))
        for group, values in zip(groups, settings, strict=True):
            group.update({**values, "params": group["params"]})

    return put_back


def copy_of_state(item: Stateful) -> Any:
    """Encoded, and sharing nothing with the object."""
    return copy.deepcopy(plain.encode(item.state_dict(), "state"))
