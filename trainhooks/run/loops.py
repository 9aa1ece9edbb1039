"""The iterators over epochs and batches that a ``Run`` hands out, and how far the user's loop has got with them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any, TypeVar

from trainhooks.run.lifecycle import Launch
from trainhooks.run.position import LoopPosition
from trainhooks.run.stages import Stages

T = TypeVar("T")


class Loops:
    """The run's own methods come with each call. Kept here, they would keep its model alive in a cycle."""

    def __init__(self, position: LoopPosition, stages: Stages) -> None:
        self._position, self._stages = position, stages
        self.passes: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self.counts_epochs = self.has_batches = self.after_batches = False
        self.started_epoch: int | None = None

    def begin_epoch(self, run: Launch) -> None:
        position = self._position
        self.counts_epochs, self.started_epoch = True, position.epoch
        if position.in_epoch:
            position.reenter_epoch()
            return
        position.begin_epoch()
        run.context.metrics = {}
        for stage in self._stages.before_epoch:
            stage(run.context)
        position.note_epoch_random()

    def epochs(self, run: Launch, n: int, epoch_end: Callable[[], None]) -> Iterator[int]:
        position = self._position
        position.enter_epochs(n)
        self.counts_epochs = True
        while position.epoch < n and (position.in_epoch or position.finished_by is None):
            epoch = position.epoch
            self.begin_epoch(run)
            yield epoch
            if position.epoch == epoch:
                epoch_end()
            run.pitfalls.check_schedulers()
            run.pitfalls.late.check("epoch_end")

    def new_pass(
        self, run: Launch, loader: Iterable[T], step_start: Callable[[], None], *, lasting: bool
    ) -> Generator[T, None, None]:
        batches = self._batches(run, loader, step_start, lasting)
        self._position.early.make_pass(lasting=lasting)
        self.passes.add(batches)
        self.has_batches = True
        return batches

    def _batches(
        self, run: Launch, loader: Iterable[T], step_start: Callable[[], None], lasting: bool
    ) -> Generator[T, None, None]:
        position, context, before_batch = self._position, run.context, self._stages.before_batch
        if position.finished_by is not None:
            position.skip_passes()
            return
        self.after_batches = False
        epoch = position.epoch if position.in_epoch and not lasting else None
        batches = position.cursor.iterate(loader, epoch, lasting=lasting)
        with position.within_pass(), contextlib.closing(batches):
            if lasting:
                yield next(batches)
            for batch in batches:
                position.close_batch()
                if not position.step_open:
                    step_start()
                position.open_batch()
                for stage in before_batch:
                    stage(context, batch)
                yield batch
                position.close_batch()
                if position.early.between_steps is not None:
                    position.early.fetch_again(in_epoch=position.in_epoch)
                if run.pitfalls.late.watched is not None:
                    run.pitfalls.late.check("step_end")
                if run.pitfalls.noted is not None:
                    run.pitfalls.check_schedulers()
                if position.finished_by is not None:
                    return
        self.after_batches = True
        position.catch_up()
