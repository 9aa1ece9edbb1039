"""Tell Lightning of the batches that a rollback leaves out. It finds an epoch's end and its validations by counting."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

from trainhooks.compat.lightning.packages import module_for
from trainhooks.compat.patches import replaced
from trainhooks.errors import UsageError

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_END = object()


class Skips:
    """``to_skip`` gives ``run.batches_to_skip``. A skip is over by the next safe point, so none of this is stored."""

    def __init__(self, trainer: Trainer, to_skip: Callable[[], int]) -> None:
        self._trainer, self._to_skip = trainer, to_skip
        self._loop: Any = trainer.fit_loop
        self._epoch_loop = loop = self._loop.epoch_loop
        self._advance, self._end_batch, self._is_val_batch = (
            loop.advance,
            loop.on_advance_end,
            loop._should_check_val_fx,
        )
        self._owes_validation = self._ended_epoch = False

    @contextlib.contextmanager
    def heeded(self) -> Iterator[None]:
        with (
            replaced(self._epoch_loop, "advance", self._advance_or_end),
            replaced(self._epoch_loop, "_should_check_val_fx", self._validates),
        ):
            yield

    def check_possible(self) -> None:
        fetcher = self._loop._data_fetcher
        if not isinstance(fetcher, module_for(self._trainer, "pytorch.loops.fetchers")._PrefetchDataFetcher):
            reason = "training_step takes dataloader_iter, and so fetches them itself. Have it take a batch"
        elif fetcher.length is None:
            reason = "Lightning reads ahead in a training loader that has no length. Give the data a __len__"
        else:
            return
        raise UsageError(
            f"A rollback cannot skip batches here: {reason}, or do without RollbackHook and --skip-batches. "
            "To cancel a skip, repeat `trainhooks rollback` without that flag."
        )

    def counted(self, batches: Any) -> Generator[Any, None, None]:
        self._owes_validation = self._ended_epoch = False
        with contextlib.closing(batches):
            while True:
                before = self._to_skip()
                batch = next(batches, _END)
                if dropped := before - self._to_skip():
                    self._count(dropped, has_batch=batch is not _END)
                if batch is _END:
                    return
                yield batch

    def _count(self, dropped: int, *, has_batch: bool) -> None:
        progress, fetcher = self._epoch_loop.batch_progress, self._loop._data_fetcher
        left = self._trainer.num_training_batches - progress.current.ready
        # A skip may pass limit_train_batches. The batch that follows it is then the epoch's last.
        for _ in range(int(min(dropped, left - has_batch))):
            progress.increment_by(1)
            fetcher.fetched += 1
            self._owes_validation |= self._is_val_batch(fetcher)
        self._ended_epoch = not has_batch and dropped >= left

    def _validates(self, fetcher: Any) -> bool:
        """A validation that falls on a skipped batch comes after the next step."""
        if self._owes_validation and not self._epoch_loop._should_accumulate():
            self._owes_validation = False
            return True
        return bool(self._is_val_batch(fetcher))

    def _advance_or_end(self, fetcher: Any) -> None:
        try:
            self._advance(fetcher)
        except StopIteration:
            if self._ended_epoch:
                self._after_last_batch(fetcher)
            raise

    def _after_last_batch(self, fetcher: Any) -> None:
        """What an epoch's last batch brings about, but for the step."""
        loop = self._epoch_loop
        loop.batch_progress.is_last_batch = True
        loop.update_lr_schedulers("epoch", update_plateau_schedulers=False)
        with (
            replaced(loop, "update_lr_schedulers", lambda *_, **__: None),
            replaced(loop, "_batches_that_stepped", loop._batches_that_stepped),
        ):
            self._end_batch(fetcher)
