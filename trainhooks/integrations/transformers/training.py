"""One call of ``trainer.train``, inside a ``Run``."""

from __future__ import annotations

import contextlib
import logging
import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from transformers.trainer_utils import has_length

from trainhooks import MismatchError, Progress, Run
from trainhooks.compat.patches import replaced
from trainhooks.compat.transformers.stages import TrainEpoch, driven
from trainhooks.compat.transformers.state import Sums, kept_evaluation_loaders, known_to_the_audit, load_own_checkpoint
from trainhooks.integrations.accelerate import AcceleratorState
from trainhooks.integrations.toolkit import scalars
from trainhooks.integrations.transformers.feed import Feed
from trainhooks.integrations.transformers.inherited import newest_whole
from trainhooks.integrations.transformers.repeats import random_state, undone
from trainhooks.integrations.transformers.saves import Saves
from trainhooks.integrations.transformers.state import CARRIED, Callbacks, Counters, for_the_audit

log = logging.getLogger(__name__)


class Training:
    """The trainer calls ``begin``, ``epochs`` and ``finish`` in turn, and ``after_stage`` from within its epochs."""

    _run: Run
    _feed: Feed

    def __init__(
        self,
        trainer: Any,
        new_run: Callable[..., Run],
        saves: Saves,
        components: Iterable[Any],
    ) -> None:
        self._trainer, self._new_run, self._saves = trainer, new_run, saves
        self.sums, self._counters, self._callbacks = Sums(trainer), Counters(trainer), Callbacks(trainer)
        self._components = [*components, self._counters, self.sums, self._callbacks]
        self._open = contextlib.ExitStack()
        self._restore_random: Callable[[], None] = lambda: None
        self.earlier_seconds = self._started = 0.0
        # What the trainer has reported since the last safe point.
        self._scores: dict[str, float] = {}
        self._losses: list[Any] = []
        self._wants_save = False

    @contextlib.contextmanager
    def in_charge(self) -> Iterator[None]:
        trainer, handler = self._trainer, self._trainer.callback_handler
        with (
            self._open,
            known_to_the_audit(trainer),
            driven(trainer, self),
            replaced(trainer, "training_step", partial(self._training_step, trainer.training_step)),
            replaced(handler, "on_epoch_end", partial(self._on_epoch_end, handler.on_epoch_end)),
        ):
            yield

    def begin(self, on_train_begin: Callable[[], None]) -> bool:
        trainer = self._trainer
        as_launched = random_state(trainer.args.device)
        run = self._run = self._open.enter_context(self._build_run())
        if run.progress == Progress():
            self._inherit()
        self._restore_random = random_state(trainer.args.device)
        self.earlier_seconds, self._started = self._counters.seconds, time.monotonic()
        if resumed := run.progress != Progress():
            trainer.state.global_step = run.progress.step
            if not run.resumed_own:
                # What ended the run in resume_from does not end this one.
                self._counters.place.was_stopped = False
            as_launched()
            with undone(trainer, "on_train_begin", self._components):
                on_train_begin()
            self._start_persistent_workers()
            self._restore_random()
        else:
            on_train_begin()
        self._callbacks.start(resumed=resumed)
        return resumed

    def epochs(self, loader: Any, on_epoch_begin: Callable[[], None], train_epoch: TrainEpoch) -> None:
        trainer, run = self._trainer, self._run
        if self._counters.place.was_stopped and trainer.is_world_process_zero():
            log.warning(
                "A callback has ended this run at step %d. To train on, use a new folder and resume_from.",
                run.progress.step,
            )
        self._check_batching(loader)
        has_work = self._counters.place.epoch_is_over or not self._is_finished()
        # The schedule, the last evaluation and the last save all wait for max_steps, so skipped steps are made up for.
        skips = run.batches_to_skip or self._counters.place.has_dropped
        for epoch in run.epochs((sys.maxsize if skips else trainer.state.num_train_epochs) if has_work else 0):
            place = self._counters.place
            self._feed = feed = Feed(loader, run, place.dropped if run.progress.batch else 0, self._restore_random)
            if place.epoch_is_over:
                feed.pass_by()
            else:
                self._begin_epoch(on_epoch_begin)
                train_epoch(epoch, feed, feed.count)
                if not self._close_epoch():
                    return
            place = self._counters.place
            if place.epoch_is_over:
                self._scores, self._wants_save = place.unreported, place.wants_save
                place.epoch_is_over, place.unreported, place.wants_save = False, {}, False
            self._reach(run.epoch_end)
            if self._is_finished():
                return

    def after_stage(self, metrics: dict[str, Any], *, wants_save: bool) -> None:
        trainer, run = self._trainer, self._run
        self._scores |= self._saves.scores(metrics, wants_save=wants_save)
        self._wants_save |= wants_save
        # A step that cuts its epoch short ends only after on_epoch_end, so that a resume has nothing left to do there.
        is_cut = trainer.control.should_training_stop or trainer.control.should_epoch_stop
        if trainer.state.global_step == run.progress.step or is_cut:
            return
        if self._feed.is_complete:
            self._feed.close()
        self._reach(self._step_end)
        trainer.control.should_training_stop = run.should_stop

    def finish(self) -> str | None:
        self._open.close()
        return self._saves.best_folder()

    def _training_step(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        loss = original(*arguments, **options)
        self._losses.append(loss.detach())
        return loss

    def _on_epoch_end(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        if self._feed.dropped and not self._feed.count:
            # The trainer takes an epoch that is skipped whole for the end of its data.
            self._trainer.control.should_training_stop = False
        return original(*arguments, **options)

    def _step_end(self, scores: Mapping[str, Any]) -> None:
        # Each batch's loss is scaled for the accumulation already.
        self._run.step_end({**scalars({"loss": sum(self._losses), "grad_norm": self.sums.grad_norm}, ""), **scores})

    def _build_run(self) -> Run:
        trainer = self._trainer
        shared = {"state": self._counters, "accelerator": AcceleratorState(trainer.accelerator)}
        if getattr(trainer.args, "sync_ref_model", False):
            # With this option of TRL's, the reference model follows the one that trains.
            shared["ref_model"] = trainer.accelerator.unwrap_model(trainer.ref_model)
        return self._new_run(
            shared,
            {"sums": self.sums, "callbacks": self._callbacks, "attributes": for_the_audit(trainer)},
            model=trainer.model_wrapped,
            optimizer=trainer.optimizer,
            lr_scheduler=trainer.lr_scheduler,
            hooks=self._saves.hooks,
        )

    def _inherit(self) -> None:
        """Carry on from a checkpoint-N, if the plain trainer has left one."""
        trainer, place = self._trainer, self._counters.place
        if (found := newest_whole(self._run.directory, trainer.args)) is None:
            return
        folder, stored = found
        load_own_checkpoint(trainer, folder, stored)
        vars(trainer.state).update({name: getattr(stored, name) for name in (*CARRIED, "log_history")})
        self._callbacks.take_exported(vars(stored)["stateful_callbacks"])
        loader, accumulation = trainer.callback_handler.train_dataloader, trainer.args.gradient_accumulation_steps
        if has_length(loader):
            epoch, steps = divmod(stored.global_step, math.ceil(len(loader) / accumulation))
            place.batches_to_skip = steps * accumulation
        else:
            # For a stream, the fraction of state.epoch counts this pass's batches among those of the whole training.
            epoch = max(math.ceil(stored.epoch) - 1, 0)
            place.batches_to_skip = round((stored.epoch - epoch) * stored.max_steps * accumulation)
        place.epoch_start = (epoch, stored.global_step - math.ceil(place.batches_to_skip / accumulation))
        self._run.take_over(epoch=epoch, step=stored.global_step)
        if trainer.is_world_process_zero():
            log.info("Carrying on from the Trainer's own %s.", folder)

    def _start_persistent_workers(self) -> None:
        """A loader with such workers draws a seed only at its first pass in a process, which the job has behind it."""
        trainer, names = self._trainer, self._counters.place.evaluation_loaders
        loaders = [trainer.get_eval_dataloader(None if name == "eval" else name) for name in names]
        if self._run.progress.epoch:
            loaders.append(trainer.callback_handler.train_dataloader)
        for loader in loaders:
            if getattr(loader, "persistent_workers", False):
                iter(getattr(loader, "base_dataloader", loader))

    def _is_finished(self) -> bool:
        state = self._trainer.state
        return bool(self._counters.place.was_stopped or state.global_step >= state.max_steps)

    def _check_batching(self, loader: Any) -> None:
        trainer, place, run = self._trainer, self._counters.place, self._run
        batching = {
            "batch size": trainer.args.train_batch_size,
            "gradient_accumulation_steps": trainer.args.gradient_accumulation_steps,
            "number of ranks": trainer.args.world_size,
            "number of batches": len(loader) if has_length(loader) else None,
        }
        earlier, place.batching = place.batching or batching, batching
        changes = " and ".join(
            f"the {name} from {earlier[name]} to {now}" for name, now in batching.items() if earlier[name] != now
        )
        if changes and run.in_epoch and not (place.epoch_is_over or self._is_finished()):
            raise MismatchError(
                f"{run.resumed_from} was saved within an epoch, and this launch changes {changes}. "
                "Undo that until a checkpoint at an epoch's end."
            )
        if changes and trainer.is_world_process_zero():
            log.warning(
                "This launch changes %s. The Trainer plans its steps and epochs as if that had always been so, "
                "and may end earlier or later than you expect.",
                changes,
            )

    def _begin_epoch(self, on_epoch_begin: Callable[[], None]) -> None:
        trainer, place, feed = self._trainer, self._counters.place, self._feed
        if not (feed.count or place.batches_to_skip):
            place.epoch_start = (trainer.state.epoch, trainer.state.global_step)
            on_epoch_begin()
            return
        with (
            undone(trainer, "on_epoch_begin", self._components),
            replaced(trainer.state, "epoch", place.epoch_start[0]),
            replaced(trainer.state, "global_step", place.epoch_start[1]),
        ):
            on_epoch_begin()
        trainer.control.should_training_stop |= self._run.should_stop
        place = self._counters.place
        if place.pass_is_over and feed.count:
            feed.pass_by()
        elif place.batches_to_skip:
            feed.count = feed.to_skip = place.batches_to_skip
            place.batches_to_skip = 0

    def _close_epoch(self) -> bool:
        """End a step that cut the epoch short. Return whether the epoch is over, so that ``epoch_end`` is due."""
        trainer, run, place = self._trainer, self._run, self._counters.place
        if trainer.state.global_step == run.progress.step:
            self._feed.close()
            return True
        if trainer.control.should_training_stop and not (self._feed.is_complete or trainer.control.should_epoch_stop):
            # The last checkpoint stays within the epoch, so that a higher max_steps carries on from the next batch.
            self._reach(self._step_end)
            return False
        self._feed.close()
        place.epoch_is_over, place.unreported, place.wants_save = True, self._scores, self._wants_save
        self._scores, self._wants_save = {}, False
        self._reach(self._step_end)
        return True

    def _reach(self, safe_point: Callable[[Mapping[str, Any]], None]) -> None:
        trainer, place = self._trainer, self._counters.place
        place.was_stopped |= trainer.control.should_training_stop and not (self._is_finished() or self._run.should_stop)
        place.pass_is_over, place.dropped = self._feed.is_over, self._feed.dropped
        place.has_dropped |= bool(place.dropped)
        place.evaluation_loaders = tuple(kept_evaluation_loaders(trainer))
        self._counters.seconds = self.earlier_seconds + time.monotonic() - self._started
        if self._wants_save:
            self._saves.request()
        scores, self._scores, self._wants_save = self._scores, {}, False
        safe_point(scores)
        self._losses.clear()
