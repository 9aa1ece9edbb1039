"""Follow one call of ``engine.run`` from a ``Run``: its steps, its epochs and its passes over the data."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ignite.engine import Engine, Events
from torch.utils.data import IterableDataset

from trainhooks import MismatchError, Run, TrainhooksError, UsageError
from trainhooks.compat.ignite_engine import carry_on, intercepted
from trainhooks.integrations.toolkit import Attributes, scalars

log = logging.getLogger(__name__)

# The first three are settings of this launch, the next two are in Place, and the others start afresh.
_NOT_STORED = ("max_epochs", "max_iters", "epoch_length", "epoch", "iteration", "dataloader", "batch", "times")
_END = object()


@dataclass
class Place:
    """Where the engine is, the same on all ranks."""

    iteration: int = 0
    epoch_length: int | None = None
    # The batches that the open pass has given or a rollback has left out of it, or None between passes.
    fetched: int | None = None
    # The batches that were left out in this epoch. The run counts them, and Ignite does not.
    skipped: int = 0
    # Ignite cannot enter an epoch that has no iteration left. So the last step ends after the epoch's handlers.
    epoch_is_over: bool = False
    terminated: bool = False
    unreported: dict[str, Any] = field(default_factory=dict)


class Training:
    """``new_run`` takes the components for the place and for ``engine.state``."""

    def __init__(
        self, engine: Engine, evaluator: Engine | None, new_run: Callable[..., Run], *, rolls_back: bool
    ) -> None:
        self._engine, self._evaluator, self._new_run = engine, evaluator, new_run
        self._rolls_back = rolls_back
        self._output: dict[str, Any] = {}
        self._place, self._open = Place(), contextlib.ExitStack()
        self._run: Run
        self._pass: Generator[Any, None, None] | None = None
        self._is_resuming = self._step_is_open = self._has_warned = False
        self._error: BaseException | None = None

    def around(self, plain_run: Callable[[], Any]) -> Any:
        with self._open, intercepted(self._engine, self._fire, self._begin_pass):
            if self._evaluator is not None:
                self._open.enter_context(self._evaluator.add_event_handler(Events.COMPLETED, self._note_validation))
            state = plain_run()
            if self._error is not None:
                # If a handler swallowed the error that ended the engine's run, the half-done step must not be saved.
                self._open.__exit__(type(self._error), self._error, None)
            return state

    def _fire(self, handlers: Callable[[], None], event: Any, *args: Any) -> None:
        if event == Events.EPOCH_STARTED:
            self._start_epoch(handlers)
            return
        if event in (Events.TERMINATE, Events.COMPLETED):
            # The run closes first, because these handlers may change the model, and may want the last checkpoint.
            self._finish()
        elif event == Events.EXCEPTION_RAISED:
            self._error = args[0]
            if isinstance(self._error, SystemExit | TrainhooksError):
                raise self._error
        handlers()
        if event == Events.STARTED:
            # These handlers reset metrics and the like, so the stored state is loaded after them.
            self._enter()
        elif event == Events.ITERATION_COMPLETED:
            is_last = self._done_in_epoch() + 1 == self._engine.state.epoch_length
            output = self._engine.state.output
            self._step_is_open, self._output = (
                True,
                scalars(output if isinstance(output, Mapping) else {"loss": output}, ""),
            )
            self._place.epoch_is_over = is_last or bool(self._engine.should_terminate_single_epoch)
            if not self._place.epoch_is_over:
                self._end_step()
        elif event == Events.EPOCH_COMPLETED:
            self._end_epoch()

    def _enter(self) -> None:
        state, place = self._engine.state, self._place
        run = self._run = self._new_run(Attributes(place), Attributes(state, left_out=_NOT_STORED))
        self._open.enter_context(run)
        self._is_resuming = bool(place.iteration)
        if not self._is_resuming and (state.iteration or run.progress.step):
            raise UsageError(
                "This engine starts from a checkpoint that attach did not write, whose place in the data is unknown. "
                "Take only its weights, with LoadCheckpointHook(resume_from=..., load_all_state=False)."
            )
        if len({state.epoch_length, place.epoch_length} - {None}) > 1:
            raise MismatchError(
                f"{run.resumed_from} has epochs of {place.epoch_length} iterations, and they now have "
                f"{state.epoch_length}, so Ignite would miss their ends. Pass epoch_length={place.epoch_length}."
            )
        state.iteration, state.epoch_length = place.iteration, state.epoch_length or place.epoch_length
        if state.epoch_length is None and (self._rolls_back or run.batches_to_skip):
            raise UsageError(
                "A rollback cannot skip batches here: Ignite takes the length of every epoch from its first pass over "
                "this data, which a skip would shorten. Pass epoch_length to engine.run."
            )
        # What ended the run in resume_from does not end this one.
        place.terminated &= run.resumed_own
        if run.in_epoch and place.epoch_is_over and not place.terminated:
            self._report_epoch()
        state.epoch = run.progress.epoch
        if place.terminated or run.should_stop or (run.in_epoch and state.iteration == state.max_iters):
            state.epoch += run.in_epoch
            self._engine.terminate()

    def _start_epoch(self, handlers: Callable[[], None]) -> None:
        if self._is_resuming and not self._run.in_epoch:
            self._rejoin()
        self._run.epoch_start(self._engine.state.max_epochs)
        handlers()
        if self._is_resuming:
            self._rejoin()

    def _rejoin(self) -> None:
        self._is_resuming = False
        batches = iter(()) if self._place.fetched is None else self._open_pass(self._place.fetched)
        carry_on(self._engine, batches, self._done_in_epoch())

    def _done_in_epoch(self) -> int:
        return self._run.progress.batch - self._place.skipped

    def _begin_pass(self) -> Iterator[Any]:
        if self._pass is not None:
            self._pass.close()
        batches = self._open_pass(0)
        if self._engine.should_terminate_single_epoch == "skip_epoch_completed":
            self._end_epoch()
        return batches

    def _open_pass(self, fetched: int) -> Iterator[Any]:
        state, place = self._engine.state, self._place
        batches = self._pass = self._run.iterator(
            [None] * state.epoch_length if state.dataloader is None else state.dataloader
        )
        place.fetched = fetched

        def counted() -> Iterator[Any]:
            count = fetched
            while True:
                before = self._run.batches_to_skip
                batch = next(batches, _END)
                dropped = before - self._run.batches_to_skip
                place.skipped += dropped
                if batch is _END:
                    break
                place.fetched = count = count + dropped + 1
                yield batch
            place.fetched = None
            if dropped and not count:
                # Ignite would take a pass that is skipped whole for the end of the data.
                yield from self._open_pass(0)

        return counted()

    def _end_step(self) -> None:
        self._step_is_open = False
        self._note_place()
        self._run.step_end(self._output | ({} if self._place.epoch_is_over else self._take_metrics()))
        if self._run.should_stop:
            self._engine.terminate()

    def _end_epoch(self) -> None:
        state, place = self._engine.state, self._place
        if self._pass is not None and _may_end_early(state.dataloader) and place.fetched == len(state.dataloader):
            # Ignite finds a pass's end only in the next epoch, so a resume from here would load the whole pass again.
            next(self._pass, None)
            place.fetched = None
        place.epoch_is_over = True
        place.unreported |= scalars(state.metrics, "train/")
        if self._step_is_open:
            self._end_step()
        self._note_place()
        self._report_epoch()
        if self._run.should_stop:
            self._engine.terminate()

    def _report_epoch(self) -> None:
        self._place.epoch_is_over, self._place.skipped = False, 0
        self._run.epoch_end(self._take_metrics())

    def _finish(self) -> None:
        if self._step_is_open:
            self._end_step()
        self._note_place()
        self._open.close()

    def _note_place(self) -> None:
        state, place = self._engine.state, self._place
        place.iteration, place.epoch_length = state.iteration, state.epoch_length
        # Ignite terminates at max_iters too, but a later launch may raise that.
        place.terminated |= bool(self._engine.should_terminate) and state.iteration != state.max_iters

    def _note_validation(self, evaluator: Engine) -> None:
        self._place.unreported |= scalars(evaluator.state.metrics, "val/")
        loader = evaluator.state.dataloader
        if not self._has_warned and (getattr(loader, "persistent_workers", False) or _has_generator(loader)):
            self._has_warned = True
            log.warning(
                "A resume may not be exact: the evaluator's loader keeps random state from one pass to the next. "
                "Give it persistent_workers=False and no generator."
            )

    def _take_metrics(self) -> dict[str, Any]:
        metrics, self._place.unreported = self._place.unreported, {}
        return metrics


def _may_end_early(data: Any) -> bool:
    """Whether the data's length is exact, and finding its end draws from no generator that a handler might seed."""
    is_stream = isinstance(getattr(data, "dataset", data), IterableDataset) or not hasattr(data, "__len__")
    return not is_stream and not _has_generator(data)


def _has_generator(data: Any) -> bool:
    return any(getattr(part, "generator", None) is not None for part in (data, getattr(data, "sampler", None)))
