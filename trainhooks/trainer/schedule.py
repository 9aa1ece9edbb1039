"""When the learning rate's scheduler steps, and how many steps the run has for it."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch.optim.lr_scheduler import CosineAnnealingLR, ReduceLROnPlateau

from trainhooks import UsageError
from trainhooks.trainer.arguments import choice

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Length:
    """How long a run is. One of ``epochs`` and ``steps`` is set, and a loader may not know its length."""

    epochs: int | None
    steps: int | None
    steps_per_epoch: int | None

    def counted_in(self, interval: str) -> int | None:
        if (given := self.steps if interval == "step" else self.epochs) is not None or not self.steps_per_epoch:
            return given
        if self.epochs is not None:
            return self.epochs * self.steps_per_epoch
        return math.ceil((self.steps or 0) / self.steps_per_epoch)


class Schedule:
    """``given`` is a scheduler, a function that builds one from the number of its steps, or None."""

    def __init__(self, given: Any, interval: object, metric: str, length: Length) -> None:
        self._interval, self._metric = choice("scheduler_interval", interval, "epoch", "step"), metric
        self._length = length.counted_in(self._interval)
        is_function = callable(given) and not hasattr(given, "state_dict")
        if is_function and self._length is None:
            raise UsageError(
                f"The scheduler is sized from the run's number of {self._interval}s, which is unknown, because "
                "train_loader has no length. Set max_steps with scheduler_interval='step', or max_epochs with 'epoch'."
            )
        self.scheduler = given(self._length) if is_function else given
        if isinstance(self.scheduler, ReduceLROnPlateau) and self._interval == "step":
            raise UsageError("ReduceLROnPlateau watches an epoch's metric, so scheduler_interval must be 'epoch'.")

    def check_length(self) -> None:
        """Call after the resume, which gives the scheduler its stored settings."""
        if isinstance(self.scheduler, CosineAnnealingLR) and self.scheduler.T_max < (self._length or 0):
            log.warning(
                "The cosine schedule ends after %d of the run's %d %ss, and the learning rate then rises again. A "
                "resumed scheduler keeps its first T_max, unless LoadCheckpointHook has override='lr_scheduler'.",
                self.scheduler.T_max,
                self._length,
                self._interval,
            )

    def after_step(self) -> None:
        if self.scheduler is not None and self._interval == "step":
            self.scheduler.step()

    def after_validation_by_steps(self, metrics: Mapping[str, float | None]) -> None:
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self._watch(metrics)

    def after_epoch(self, metrics: Mapping[str, float | None], *, validates_by_steps: bool) -> None:
        if not isinstance(self.scheduler, ReduceLROnPlateau):
            if self.scheduler is not None and self._interval == "epoch":
                self.scheduler.step()
        elif not validates_by_steps:
            self._watch(metrics)

    def _watch(self, metrics: Mapping[str, float | None]) -> None:
        if self._metric not in metrics:
            raise UsageError(f"scheduler_metric is {self._metric!r}. Choose from: {', '.join(metrics)}.")
        if (score := metrics[self._metric]) is not None:
            self.scheduler.step(score)
