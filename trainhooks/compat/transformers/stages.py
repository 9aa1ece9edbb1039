"""Hand the stages of one ``Trainer.train`` to a driver, by replacing methods of that one trainer for a while."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

from trainhooks.compat.patches import replaced
from trainhooks.compat.transformers.state import Sums
from trainhooks.errors import UsageError

# It takes the epoch's number, its loader, and how many of its batches were finished before a resume.
TrainEpoch = Callable[[int, Iterable[Any], int], None]
# The log's loss is a mean over its steps, without those that were not finite.
_LOGGED = {"loss": "train/loss", "learning_rate": "learning_rate"}


class Driver(Protocol):
    """What the trainer's stages are handed to."""

    sums: Sums

    @property
    def earlier_seconds(self) -> float:
        """How long the launches before this one have trained."""

    def begin(self, on_train_begin: Callable[[], None]) -> bool:
        """The model, the optimizer and the scheduler are ready. Return whether the training was resumed."""

    def epochs(self, loader: Any, on_epoch_begin: Callable[[], None], train_epoch: TrainEpoch) -> None:
        """Train all the epochs that are left."""

    def after_stage(self, metrics: dict[str, Any], *, wants_save: bool) -> None:
        """The trainer has logged and evaluated, at the end of a step or an epoch."""

    def finish(self) -> str | None:
        """The epochs are over. Return the folder of the best model, if the driver has one."""


@contextlib.contextmanager
def driven(trainer: Any, driver: Driver) -> Iterator[None]:
    stages, handler = _Stages(trainer, driver), trainer.callback_handler
    with contextlib.ExitStack() as stack:
        for holder, name, wrapper in (
            (handler, "on_train_begin", stages.on_train_begin),
            (handler, "on_epoch_begin", stages.put_off_epoch_begin),
            (handler, "on_train_end", stages.on_train_end),
            (trainer, "_run_epoch", stages.run_epochs),
            (trainer, "_maybe_log_save_evaluate", stages.log_and_evaluate),
            (trainer, "_evaluate", stages.evaluate),
            (trainer, "_save_checkpoint", stages.note_save),
            (trainer, "_finalize_training", stages.finalize),
        ):
            stack.enter_context(replaced(holder, name, partial(wrapper, getattr(holder, name))))
        yield


def _skipping_nothing(trainer: Any) -> contextlib.AbstractContextManager[None]:
    if hasattr(trainer, "get_resumed_dataloader"):
        return replaced(trainer, "get_resumed_dataloader", lambda loader, _: loader)
    # Older releases call Accelerate's function directly.
    return replaced(importlib.import_module("transformers.trainer"), "skip_first_batches", lambda loader, _: loader)


class _Stages:
    """Each public method takes the place of one of the trainer's, which it gets as its first argument."""

    def __init__(self, trainer: Any, driver: Driver) -> None:
        self._trainer, self._driver = trainer, driver
        self._on_epoch_begin: Callable[..., Any] = trainer.callback_handler.on_epoch_begin
        self._resumed = self._in_epochs = self._wants_save = False
        self._evaluated: dict[str, Any] = {}
        self._best: str | None = None

    def on_train_begin(self, original: Callable[..., Any], *_: Any) -> Any:
        if not hasattr(self._trainer, "_tr_loss"):
            raise self._has_own_loop()
        self._resumed = self._driver.begin(partial(self._announce, original))
        return self._trainer.control

    def put_off_epoch_begin(self, *_: Any) -> Any:
        """The trainer's loop always starts at epoch 0, so ``run_epochs`` announces the epochs that really begin."""
        return self._trainer.control

    def run_epochs(self, original: Callable[..., None], **call: Any) -> None:
        """The first call runs every epoch, and then ends the trainer's own loop."""
        trainer = self._trainer
        call["start_time"] -= self._driver.earlier_seconds

        def train_epoch(epoch: int, loader: Iterable[Any], finished: int) -> None:
            place = {"epoch": epoch, "epochs_trained": epoch, "steps_trained_in_current_epoch": finished}
            # With any path at all, the trainer counts on from the finished batches. The run has restored the rest.
            with _skipping_nothing(trainer), replaced(trainer, "_load_rng_state", lambda _: None):
                original(**{**call, **place, "train_dataloader": loader, "resume_from_checkpoint": "trainhooks"})

        self._in_epochs = True
        self._driver.epochs(call["train_dataloader"], partial(self._announce, self._on_epoch_begin), train_epoch)
        trainer.control.should_training_stop = True

    def log_and_evaluate(
        self, original: Callable[..., None], loss: Any, grad_norm: Any, *rest: Any, learning_rate: Any = None
    ) -> None:
        if not self._in_epochs:
            raise self._has_own_loop()
        sums, history = self._driver.sums, self._trainer.state.log_history
        # An epoch's end logs these two of its last step, which may have been in an earlier launch.
        if learning_rate is not None:
            sums.grad_norm, sums.learning_rate = grad_norm, learning_rate
        self._wants_save, self._evaluated, known = False, {}, len(history)
        original(loss, sums.grad_norm, *rest, learning_rate=sums.learning_rate)
        logged = {name: entry[key] for entry in history[known:] for key, name in _LOGGED.items() if key in entry}
        self._driver.after_stage({**logged, **self._evaluated}, wants_save=self._wants_save)

    def evaluate(self, original: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        # Before the epochs this is eval_on_start, which the first launch has done.
        if self._in_epochs or not self._resumed:
            self._evaluated = original(*arguments, **options)
        return self._evaluated

    def note_save(self, *_: Any, **__: Any) -> None:
        self._trainer.store_flos()
        self._wants_save = True

    def finalize(self, original: Callable[..., Any], trial: Any, samples: int, start_time: float) -> Any:
        self._best = self._driver.finish()
        return original(trial, samples, start_time - self._driver.earlier_seconds)

    def on_train_end(self, original: Callable[..., Any], *arguments: Any) -> Any:
        # Any earlier, the trainer would load this folder itself, and might remove checkpoints of its own for it.
        state = self._trainer.state
        state.best_model_checkpoint = state.best_model_checkpoint or self._best
        return original(*arguments)

    def _announce(self, event: Callable[..., Any]) -> None:
        trainer = self._trainer
        trainer.control = event(trainer.args, trainer.state, trainer.control)

    def _has_own_loop(self) -> UsageError:
        return UsageError(
            f"{type(self._trainer).__name__} has a training loop of its own, which attach cannot resume. "
            "Leave out attach, or put a trainhooks.Run in that loop."
        )
