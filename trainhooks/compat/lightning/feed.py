"""Feed Lightning's training loop from ``run.batches``."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import TYPE_CHECKING, Any

from torch.utils._pytree import tree_unflatten

from trainhooks.compat.lightning.packages import module_for
from trainhooks.compat.patches import replaced
from trainhooks.errors import MismatchError

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

log = logging.getLogger(__name__)

# This is ``run.batches``.
StartPass = Callable[[Any], Iterable[Any]]


@dataclass(frozen=True)
class _LengthOf:
    """Stands in for a loader while Lightning makes an iterator, which would start workers and draw random numbers."""

    loader: Any

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Any]:
        return iter(())


@dataclass(frozen=True)
class _Zipped:
    """A CombinedLoader is its own iterator, and starts again whenever a ``for`` takes it up."""

    combined: Any

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self.combined)


def lengths_only(combined: Any) -> contextlib.AbstractContextManager[None]:
    return replaced(combined, "_flattened", [_LengthOf(loader) for loader in combined.flattened])


def hold_back_loaders(trainer: Trainer) -> contextlib.AbstractContextManager[None]:
    """Have Lightning build and measure the training loaders without starting them."""
    loop = trainer.fit_loop
    original = loop.setup_data

    def setup_data() -> None:
        # The one call that comes after the loaders are built and before their iterator is.
        def when_built() -> None:
            stack.enter_context(lengths_only(loop._combined_loader))

        with contextlib.ExitStack() as stack, replaced(loop, "_load_combined_loader_states", when_built):
            original()

    return replaced(loop, "setup_data", setup_data)


class Feed:
    """One rank's place in Lightning's fetcher. The place in the loader itself is the run's to keep."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._loop: Any = trainer.fit_loop
        self._batches: Any = None
        self._stored: Mapping[str, Any] = {}
        self._warned = False

    def state_dict(self) -> dict[str, Any]:
        if self._batches is None:
            return dict(self._stored)
        fetcher = self._loop._data_fetcher
        return {
            "length": self._trainer.num_training_batches,
            "fetched": fetcher.fetched,
            # From a loader without a length Lightning reads one batch ahead, to know which is the last.
            "next_batch": [batch for batch, _, _ in getattr(fetcher, "batches", ())],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stored = state

    def begin_epoch(self, start_pass: StartPass) -> None:
        fetcher = self._connect(start_pass, 0)
        reads_ahead = isinstance(fetcher, module_for(self._trainer, "pytorch.loops.fetchers")._PrefetchDataFetcher)
        if fetcher.length is None and reads_ahead:
            fetcher.batches = list(islice(fetcher.iterator or (), 1))
            fetcher.done = not fetcher.batches

    def resume_epoch(self, start_pass: StartPass, checkpoint: str | None) -> None:
        stored, length, epoch_loop = self._stored, self._trainer.num_training_batches, self._loop.epoch_loop
        # The ranks decide together, because one that the saved run did not have has no stored length.
        if self._trainer.strategy.reduce_boolean_decision(
            stored.get("length", length) != length and not epoch_loop.batch_progress.is_last_batch, all=False
        ):
            raise MismatchError(
                f"{checkpoint} was saved within an epoch of {stored.get('length', 'another number of')} batches, "
                f"and an epoch now has {length}, so Lightning would miss its end. Undo the change to the data, the "
                "batch size or the number of ranks until a checkpoint at an epoch's end."
            )
        fetcher = self._connect(start_pass, stored.get("fetched", epoch_loop.batch_progress.current.ready))
        fetcher.batches = [(batch, fetcher.fetched, 0) for batch in stored.get("next_batch", ())]
        if epoch_loop.done:
            # Lightning will ask for nothing, but the run must meet this pass again to restore the loader.
            next(self._batches, None)

    def end_pass(self) -> None:
        """Lightning stops at the last batch that it wants, so the pass does not end by itself."""
        self._batches.close()

    def end_epoch(self) -> None:
        self.end_pass()
        self._batches, self._stored = None, {}

    def _connect(self, start_pass: StartPass, fetched: int) -> Any:
        fetcher, combined = self._loop._data_fetcher, self._loop._combined_loader
        several = len(combined.flattened) > 1
        if several and not self._warned and self._trainer.is_global_zero:
            self._warned = True
            log.warning(
                "With several training loaders, a resume within an epoch loads and discards the finished batches. "
                "It is not exact if a loader has a generator of its own, or is a DataLoader with persistent workers."
            )
        batches = self._batches = start_pass(_Zipped(combined) if several else combined.flattened[0])

        def numbered() -> Generator[tuple[Any, int, int], None, None]:
            for index, batch in enumerate(batches, fetched):
                yield batch if several else tree_unflatten([batch], combined._spec), index, 0

        fetcher.reset()
        fetcher.iterator, fetcher.fetched = numbered(), fetched
        return fetcher
