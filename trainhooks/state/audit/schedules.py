"""Notice a scheduler that was given to no argument of ``Run``. The walk cannot reach it, but it leaves a trace."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch.optim.lr_scheduler import LRScheduler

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


def left_out(live: LiveState, at_start: dict[str, list[float]], reached: Iterable[Any]) -> Iterator[str]:
    """The optimizers whose rates have moved since ``at_start``, where no scheduler is among the ``reached`` objects."""
    if at_start and not any(issubclass(type(item), LRScheduler) for item in reached):
        yield from (name for name, rates in scheduled_rates(live).items() if rates != at_start.get(name, rates))
