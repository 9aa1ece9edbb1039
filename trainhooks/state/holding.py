"""Keep restored state as it is while code that ran before the save runs again."""

from __future__ import annotations

from collections.abc import Callable

import torch

from trainhooks.formats import plain
from trainhooks.state.live import LiveState
from trainhooks.state.parts.objects import copy_of_state
from trainhooks.tensors.fingerprints import local_fingerprint


def hold(live: LiveState) -> Callable[[], None]:
    """Return a function that undoes any later change to components, schedulers and the optimizers' settings."""
    objects = [*live.components.values(), *live.per_rank_components.values(), *live.schedulers.values()]
    before = [copy_of_state(item) for item in objects]
    groups = [group for optimizer in live.optimizers.values() for group in getattr(optimizer, "param_groups", ())]
    settings = [plain.map_tensors({**group, "params": None}, torch.clone) for group in groups]
    put_back_found = live.run.audit.hold() if live.run.audit else lambda: None

    def put_back() -> None:
        for item, value in zip(objects, before, strict=True):
            if local_fingerprint(plain.encode(item.state_dict(), "state")) != local_fingerprint(value):
                item.load_state_dict(plain.decode(value))
        for group, values in zip(groups, settings, strict=True):
            group.update({**values, "params": group["params"]})
        put_back_found()

    return put_back
