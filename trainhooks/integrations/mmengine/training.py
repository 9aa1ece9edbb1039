"""Run mmengine's epoch loop or iteration loop inside a ``Run``.

No hook is a safe point: the loops count and validate after the last of them. So the loops' own stages are called from
here, in their order, with ``step_end`` and ``epoch_end`` after them.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from mmengine.hooks import IterTimerHook
from mmengine.runner import IterBasedTrainLoop, Runner
from torch.random import fork_rng

from trainhooks import Run, UsageError
from trainhooks.compat.mmengine_runner import FirstPass, set_counters, update_val_interval
from trainhooks.integrations.toolkit import Attributes, scalars

log = logging.getLogger(__name__)


@dataclass
class Place:
    """What the run's own progress does not say of the loop."""

    seed: int
    stop_training: bool = False
    has_validated: bool = False
    # The passes over the data that the iteration loop has finished.
    passes: int = 0


class Training:
    """``take_outputs`` gives the numbers that the last ``train_step`` returned."""

    def __init__(self, runner: Runner, take_outputs: Callable[[], dict[str, Any]]) -> None:
        self._take_outputs = take_outputs
        self._runner, self._loop, self._place = runner, runner.train_loop, Place(runner.seed)

    def train(self, new_run: Callable[[Any], Run]) -> None:
        """Takes the place of the loop's ``run``. ``new_run`` takes the component for the place."""
        runner = self._runner
        first_pass = FirstPass(self._loop) if isinstance(self._loop, IterBasedTrainLoop) else None
        # These set up a fresh start, so the stored state is loaded after them.
        runner.call_hook("before_train")
        if first_pass is not None:
            runner.call_hook("before_train_epoch")
        with new_run(Attributes(self._place)) as run:
            self._resume(run)
            if first_pass is None:
                self._epochs(run)
            else:
                # Kept until the run has closed, so that its last checkpoint has the place in the data.
                batches = self._endless_batches(run, first_pass)
                self._iterations(run, batches)
        # The run closes first, because these hooks may change the model, and may want the last checkpoint.
        if first_pass is not None:
            runner.call_hook("after_train_epoch")
        runner.call_hook("after_train")

    def _resume(self, run: Run) -> None:
        runner, place = self._runner, self._place
        set_counters(self._loop, run.progress.epoch, run.progress.step)
        runner.message_hub.update_info_dict({"epoch": runner.epoch, "iter": runner.iter})
        if place.seed != runner.seed and runner.rank == 0:
            log.warning("The seed was %s and is now %s, so the data comes in another order.", place.seed, runner.seed)
        place.seed = runner.seed
        # What ended the run in resume_from does not end this one.
        self._loop.stop_training |= place.stop_training and run.resumed_own
        for hook in runner.hooks:
            if isinstance(hook, IterTimerHook):
                hook.start_iter = runner.iter
        if place.has_validated and runner.val_loop and getattr(runner.val_dataloader, "persistent_workers", False):
            # Such a loader draws a seed only at its first pass in a process, and the run has had that draw.
            with fork_rng(devices=[]):
                iter(runner.val_dataloader)

    def _epochs(self, run: Run) -> None:
        runner, loop = self._runner, self._loop
        while loop.epoch < loop.max_epochs and (run.in_epoch or not (loop.stop_training or run.should_stop)):
            run.epoch_start(loop.max_epochs)
            runner.call_hook("before_train_epoch")
            runner.model.train()
            for batch in run.batches(loop.dataloader):
                loop.run_iter(run.progress.batch, batch)
                self._place.stop_training = loop.stop_training
                run.step_end(self._take_outputs())
            runner.call_hook("after_train_epoch")
            set_counters(loop, loop.epoch + 1, loop.iter)
            run.epoch_end(self._validate_if_due(loop.epoch, loop.max_epochs))

    def _iterations(self, run: Run, batches: Iterator[Any]) -> None:
        loop = self._loop
        while loop.iter < loop.max_iters and not (loop.stop_training or run.should_stop):
            # The batch comes first: getting back to it puts back the stored mode too, which may be a validation's.
            batch = next(batches)
            self._runner.model.train()
            loop.run_iter(batch)
            run.step_end(self._take_outputs() | self._validate_if_due(loop.iter, loop.max_iters))

    def _endless_batches(self, run: Run, first_pass: FirstPass) -> Iterator[Any]:
        loader, place = self._loop.dataloader, self._place
        # A resumed pass may have had no batch left.
        may_be_empty = run.progress.step > 0
        while True:
            if place.passes:
                first_pass.drop()
                _set_epoch(loader, place.passes)
            with contextlib.nullcontext() if place.passes else first_pass.taken_up():
                batches = run.iterator(loader)
            before = (run.progress.step, run.batches_to_skip)
            yield from batches
            if (run.progress.step, run.batches_to_skip) == before and not may_be_empty:
                raise UsageError("train_dataloader gave no batches. It is empty, or an iterator that is used up.")
            place.passes, may_be_empty = place.passes + 1, False

    def _validate_if_due(self, done: int, total: int) -> dict[str, Any]:
        loop, val_loop, metrics = self._loop, self._runner.val_loop, {}
        update_val_interval(loop)
        if val_loop is not None and done >= loop.val_begin and (done % loop.val_interval == 0 or done == total):
            metrics, self._place.has_validated = scalars(val_loop.run() or {}, "val/"), True
        self._place.stop_training = loop.stop_training
        return metrics


def _set_epoch(loader: Any, epoch: int) -> None:
    for holder in (loader, getattr(loader, "batch_sampler", None)):
        if hasattr(sampler := getattr(holder, "sampler", None), "set_epoch"):
            sampler.set_epoch(epoch)  # type: ignore[union-attr]
            return
