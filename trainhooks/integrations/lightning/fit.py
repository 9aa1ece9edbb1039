"""Run Lightning's fit loop inside a ``Run``.

No callback hook is a safe point: Lightning steps plateau schedulers and counts after the last of them. So the loop's
own stages are called from here, with ``step_end`` and ``epoch_end`` after them. That makes this the one module
outside ``compat`` that uses private names of Lightning; tests/compat/test_lightning.py lists them.
"""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from trainhooks import Progress, Run
from trainhooks.compat.lightning.feed import Feed, lengths_only
from trainhooks.compat.lightning.metrics import LoggedMetrics
from trainhooks.compat.lightning.packages import module_for
from trainhooks.compat.lightning.skips import Skips
from trainhooks.compat.lightning.state import TrainerState
from trainhooks.compat.patches import replaced
from trainhooks.integrations.lightning.step import StepMetrics

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

log = logging.getLogger(__name__)


class Fit:
    """One call of ``trainer.fit``. ``state``, ``metrics`` and ``feed`` are components of the run that it is given."""

    _skips: Skips

    def __init__(self, trainer: Trainer, ranked: Sequence[str], *, rolls_back: bool) -> None:
        self.state, self.metrics, self.feed = TrainerState(trainer), LoggedMetrics(trainer, ranked), Feed(trainer)
        self._trainer, self._rolls_back = trainer, rolls_back
        # A ranked "loss" is one that the module logs, maybe in its validation.
        self._step = StepMetrics(reports_loss="loss" not in ranked)
        self._loop: Any = trainer.fit_loop
        self._epoch_loop = self._loop.epoch_loop
        self._seeds = module_for(trainer, "fabric.utilities.seed")
        self._isolate_rng = module_for(trainer, "pytorch.utilities.seed").isolate_rng
        self._saved_random: dict[str, Any] = {}
        self._has_validated = self._checked_names = self._warned = False

    def train(self, run: Run) -> None:
        """Takes the place of the trainer's ``_run_stage``."""
        trainer, loop = self._trainer, self._loop
        trainer.strategy.barrier("run-stage")
        trainer.lightning_module.zero_grad()
        with contextlib.ExitStack() as stack:
            # Loaders are built and on_train_start runs under the same random state at every launch. run.epoch_start
            # then sets the stored one.
            with self._isolate_rng():
                stack.enter_context(run)
                self._saved_random = self._seeds._collect_rng_states()
                self._resume(run)
            if not self.state.stored:
                with self._isolate_rng():
                    trainer._run_sanity_check()
            self._build_loaders()
            has_work = self.state.in_epoch or not (run.should_stop or loop.skip)
            if not has_work and not self.state.stored:
                return
            self._skips = Skips(trainer, lambda: run.batches_to_skip)
            stack.enter_context(self._skips.heeded())
            for holder, name, wrapper in (
                (self._epoch_loop, "on_run_start", partial(self._start_batches, run)),
                (self._epoch_loop, "on_advance_end", partial(self._end_batch, run)),
                (self._epoch_loop.val_loop, "run", self._validate),
                (self._epoch_loop.automatic_optimization, "run", self._train_batch),
                (self._epoch_loop.manual_optimization, "run", self._train_batch),
            ):
                stack.enter_context(replaced(holder, name, partial(wrapper, getattr(holder, name))))
            stack.enter_context(torch.autograd.set_detect_anomaly(trainer._detect_anomaly))
            loop.reset()
            loop.on_run_start()
            if self.state.stored and not self.state.in_epoch:
                # on_train_start is where scripts reset their best values. Within an epoch, all is restored again later.
                self.state.restore_callbacks()
                self.metrics.restore()
            if has_work:
                # Lightning lets a hook end the fit by raising StopIteration.
                with contextlib.suppress(StopIteration):
                    self._epochs(run)
            else:
                # on_train_end is still due: the job may have been stopped between its last epoch and there.
                self._seeds._set_rng_states(self._saved_random)
        # The run closes first, because on_train_end may change the model, and may want the last checkpoint.
        loop.on_run_end()

    def _resume(self, run: Run) -> None:
        if self.state.stored:
            if not run.resumed_own:
                # What ended the run in resume_from does not end this one.
                self.state.stored["should_stop"] = False
            self.state.restore()
            self.metrics.restore()
        elif run.progress != Progress():
            self.state.restore_counts(run.progress.epoch, run.progress.step)
            self.state.loader_epoch = run.progress.epoch

    def _build_loaders(self) -> None:
        if self.state.has_datamodule_state():
            # A loader that was built for estimated_stepping_batches has not seen that state, so it is built again.
            self._loop._combined_loader = None
        with replaced(self._loop.epoch_progress.current, "completed", self.state.loader_epoch):
            self._loop.setup_data()

    def _epochs(self, run: Run) -> None:
        loop, state = self._loop, self.state
        total = None if loop.max_epochs == -1 else loop.max_epochs
        while total is None or run.progress.epoch < total:
            run.epoch_start(total)
            state.has_begun = True
            loop.on_advance_start()
            loop.advance()
            loop.on_advance_end()
            loop.on_iteration_done()
            self.feed.end_epoch()
            self.metrics.end_epoch()
            state.stored, state.in_epoch, state.loader_epoch = {}, False, loop._last_train_dl_reload_epoch
            if not self._checked_names and (self._has_validated or not self._trainer.enable_validation):
                self._checked_names = True
                self.metrics.check_ranked()
            # A hook may have ended the epoch within a step.
            run.epoch_end(self._step.take() | self.metrics.take_new())
            if loop.done or run.should_stop:
                return

    def _start_batches(self, run: Run, original: Callable[[Any], None], fetcher: Any) -> None:
        with lengths_only(self._loop._combined_loader):
            original(fetcher)
        if self._rolls_back or run.batches_to_skip:
            self._skips.check_possible()

        def start_pass(loader: Any) -> Iterator[Any]:
            return self._skips.counted(run.batches(loader))

        if not self.state.in_epoch:
            self.state.in_epoch = True
            self.feed.begin_epoch(start_pass)
            return
        # Lightning has just reset its counters and sums for a new epoch, but this epoch carries on from a checkpoint.
        with self._isolate_rng():
            self.state.restore()
            self.metrics.restore_epoch()
        self._trainer.should_stop |= run.should_stop
        self.feed.resume_epoch(start_pass, run.resumed_from)
        if self._epoch_loop.done:
            self._seeds._set_rng_states(self._saved_random)

    def _train_batch(self, original: Callable[..., Any], *arguments: Any) -> Any:
        outputs = original(*arguments)
        # Lightning has divided the loss by this.
        self._step.add_loss((outputs or {}).get("loss"), self._trainer.accumulate_grad_batches)
        return outputs

    def _end_batch(self, run: Run, original: Callable[[Any], None], fetcher: Any) -> None:
        self._step.add_logged(self.metrics.take_new())
        if self._epoch_loop._should_accumulate():
            original(fetcher)
            self._step.add_validated(self.metrics.take_new())
            return
        metrics = self._step.take()
        original(fetcher)
        if self._epoch_loop._num_ready_batches_reached():
            self.feed.end_pass()
        # A validation after the epoch's last step scores the epoch's checkpoint, and any other this step's.
        if not self._epoch_loop.done:
            metrics |= self.metrics.take_new()
        run.step_end(metrics)
        self._trainer.should_stop |= run.should_stop

    def _validate(self, original: Callable[[], Any]) -> Any:
        trainer, val_loop = self._trainer, self._epoch_loop.val_loop
        self._has_validated = True
        if self._epoch_loop._should_accumulate() and not self._warned and trainer.is_global_zero:
            self._warned = True
            log.warning(
                "A validation fell between two optimizer steps, so its metrics go to the checkpoint of the next. "
                "Make val_check_interval a multiple of accumulate_grad_batches."
            )
        val_loop.setup_data()
        loaders = val_loop._combined_loader.flattened if val_loop._combined_loader is not None else ()
        # Such a loader draws a seed only at its first pass in a process, which a resumed run would do once more.
        persistent = any(getattr(loader, "persistent_workers", False) for loader in loaders)
        with self._isolate_rng() if persistent else contextlib.nullcontext():
            return original()
