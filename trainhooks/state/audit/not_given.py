"""Notice a scheduler or an optimizer that ``Run`` was not given. The walk cannot reach it, but it leaves a trace."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook

from trainhooks.compat.bookkeeping import is_schedulers_patch
from trainhooks.state.audit.limits import own_dict
from trainhooks.state.live import LiveState, label
from trainhooks.state.parts.optimizers import plain_optimizer


def scheduled_rates(live: LiveState) -> dict[str, list[float]]:
    """The learning rates of each optimizer that one of torch's schedulers was built for, unless the run has any."""
    optimizers = {} if live.schedulers else live.optimizers
    return {
        label("optimizer", name): [float(group["lr"]) for group in optimizer.param_groups]
        for name, optimizer in optimizers.items()
        if is_schedulers_patch(own_dict(plain_optimizer(optimizer)).get("step"))
    }


def left_out(live: LiveState, first_seen: dict[str, list[float]], reached: Iterable[Any]) -> Iterator[str]:
    """The optimizers whose rates have moved, where no scheduler is among the ``reached`` objects."""
    now = scheduled_rates(live)
    if now and not any(issubclass(type(item), LRScheduler) for item in reached):
        yield from (name for name, rates in now.items() if rates != first_seen.setdefault(name, rates))


class SteppedOptimizers:
    """All of the process's optimizers that take a step until ``close``."""

    def __init__(self) -> None:
        self._seen = weakref.WeakSet[torch.optim.Optimizer]()
        self._handle = register_optimizer_step_post_hook(self._note)

    def close(self) -> None:
        self._handle.remove()

    def left_out(self, live: LiveState, reached: Iterable[Any]) -> list[str]:
        """The classes of those that keep state for the model's parameters, which no optimizer of the run's trains."""
        if not self._seen:
            return []
        known = [
            *live.optimizers.values(),
            *(item for item in reached if issubclass(type(item), torch.optim.Optimizer)),
        ]
        groups = [group for item in known for group in getattr(item, "param_groups", ())]
        theirs = {id(value) for group in groups for value in group["params"]}
        others = {id(value) for value in live.model.parameters()} - theirs
        stray = [item for item in self._seen if any(own and id(key) in others for key, own in item.state.items())]
        self._seen.clear()
        return sorted(type(item).__name__ for item in stray)

    def _note(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        if not torch.compiler.is_compiling():
            self._seen.add(optimizer)
