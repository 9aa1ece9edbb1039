"""``CheckpointHook``: when to save, and what to keep."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Sequence

from trainhooks.errors import UsageError
from trainhooks.folder.catalogue import Checkpoint
from trainhooks.hooks import arguments
from trainhooks.hooks.context import HookContext
from trainhooks.hooks.hook import Hook
from trainhooks.hooks.overhead import OverheadBudget

log = logging.getLogger(__name__)


class CheckpointHook(Hook):
    """Saves on any of its triggers. ``None`` turns a trigger or a limit off.

    ``every_minutes`` counts from the last save of any kind. ``max_overhead`` saves as often as that share of the
    training time pays for. ``keep_last`` counts saves of every kind, and each step once. ``at_epochs`` are kept
    whatever the other rules say, and so are the ends of every ``keep_every_epochs``. ``save_last`` saves when training
    ends. ``max_failed_saves`` periodic saves in a row may fail on storage errors, with a warning, before one
    ends the run.

    ``retention`` is a rule of your own: it gets the run's checkpoints, oldest first, and returns those to keep. A
    checkpoint stays if any rule keeps it, and the newest always does.
    """

    priority = 90
    """It runs after your own hooks, which have 50 unless you set another."""

    def __init__(
        self,
        every_epochs: int | None = 1,
        every_steps: int | None = None,
        every_minutes: float | None = None,
        at_epochs: Iterable[int] = (),
        keep_last: int | None = None,
        keep_every_epochs: int | None = None,
        save_last: bool = True,
        save_optimizers: bool = True,
        *,
        max_overhead: float | None = None,
        max_failed_saves: int = 0,
        retention: Callable[[Sequence[Checkpoint]], Iterable[Checkpoint]] | None = None,
    ) -> None:
        self.every_epochs = arguments.optional_whole(every_epochs, "every_epochs")
        self.every_steps = arguments.optional_whole(every_steps, "every_steps")
        self.every_minutes = arguments.optional_positive(every_minutes, "every_minutes")
        self.at_epochs = frozenset(arguments.whole(item, "Each of at_epochs") for item in arguments.several(at_epochs))
        self.keep_last = arguments.optional_whole(keep_last, "keep_last")
        self.keep_every_epochs = arguments.optional_whole(keep_every_epochs, "keep_every_epochs")
        self.save_last = arguments.flag(save_last, "save_last")
        self.save_optimizers = arguments.flag(save_optimizers, "save_optimizers")
        self.max_overhead = arguments.optional_positive(max_overhead, "max_overhead")
        self.max_failed_saves = arguments.whole(max_failed_saves, "max_failed_saves", least=0)
        self.retention = arguments.optional_function(retention, "retention")
        if self.max_overhead is not None and self.max_overhead >= 1:
            raise UsageError(f"max_overhead is a share of the training time, such as 0.01 for 1%, not {max_overhead}.")
        self._budget: OverheadBudget | None = None
        self._clock = 0.0

    def before_run(self, context: HookContext) -> None:
        """Set the run's retention rules, and start the clock."""
        context.retain(keep_last=self.keep_last, keep_every_epochs=self.keep_every_epochs, policy=self.retention)
        self._budget = None if self.max_overhead is None else OverheadBudget(self.max_overhead)
        self._clock = time.monotonic()
        if not self.save_optimizers and context.state.optimizer and context.is_leader:
            log.warning("With save_optimizers=False only a preemption's checkpoint resumes exactly.")

    def after_step(self, context: HookContext) -> None:
        """Ask for a save if one is due by steps or by time."""
        if self.every_steps and context.step % self.every_steps == 0:
            self._request(context, "every_steps")
        self._check_clocks(context)

    def after_epoch(self, context: HookContext) -> None:
        """Ask for a save if one is due by epochs or by time, or if this was the last epoch."""
        epoch = context.progress.epoch
        if self.every_epochs and epoch % self.every_epochs == 0:
            self._request(context, "every_epochs")
        if self.keep_every_epochs and epoch % self.keep_every_epochs == 0:
            self._request(context, "keep_every_epochs")
        if epoch in self.at_epochs:
            self._request(context, "at_epochs", periodic=False, pinned=True)
        # Not left to after_run: by then the user's code may have changed the model, to test or to export it.
        if self.save_last and epoch == context.total_epochs:
            self._request(context, "last", periodic=False)
        self._check_clocks(context)

    def after_run(self, context: HookContext) -> None:
        """With ``save_last``, ask for a save of any work that is not saved yet."""
        if self.save_last and context.has_unsaved_work:
            self._request(context, "last", periodic=False)

    def _check_clocks(self, context: HookContext) -> None:
        # One rank's clock decides for all.
        if not (self.every_minutes or self._budget) or not context.is_leader:
            return
        if self._budget is not None and self._budget.is_due(context.last_save):
            self._request(context, "max_overhead")
        # A save only ever moves the clock on, so most steps need not ask for the last one.
        if self.every_minutes and (now := time.monotonic()) - self._clock >= self.every_minutes * 60:
            if last := context.last_save:
                self._clock = last.started_at
            if now - self._clock >= self.every_minutes * 60 and not (last and last.is_busy):
                self._request(context, "every_minutes")

    def _request(self, context: HookContext, reason: str, *, periodic: bool = True, pinned: bool = False) -> None:
        tolerated = self.max_failed_saves if periodic else 0
        context.request_save(reason, keep=pinned, optimizers=self.save_optimizers, max_failed_saves=tolerated)
