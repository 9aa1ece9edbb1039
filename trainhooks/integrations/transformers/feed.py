"""Feed the trainer's epoch from ``run.batches``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

from transformers.trainer_utils import has_length


class Feed:
    """Stands in for the loader during one epoch. ``count`` is the number of its batches that the trainer has had."""

    def __init__(self, loader: Any, batches: Any, count: int, restore_saved_random: Callable[[], None]) -> None:
        self._loader, self._batches, self._restore_saved_random = loader, batches, restore_saved_random
        self.length = len(loader) if has_length(loader) else None
        self.count = count
        self.is_over = False
        # Batches that the run does not know to be finished. They go once the trainer has set the loader's epoch.
        self.to_skip = 0

    @property
    def is_complete(self) -> bool:
        return self.is_over or (self.length is not None and self.count >= self.length)

    def pass_by(self) -> None:
        """The pass was over at the save, but the run must meet it again to restore the loader."""
        next(self._batches, None)
        self.is_over = True
        # The run has set the random state of the pass's end, and the last step may have come after that.
        self._restore_saved_random()

    def close(self) -> None:
        """The trainer stops at the last batch that it wants, so the pass does not end by itself."""
        self._batches.close()
        self.is_over = True

    def __iter__(self) -> Iterator[Any]:
        if self.to_skip:
            for _ in islice(self._batches, self.to_skip):
                pass
            self._restore_saved_random()
        for batch in self._batches:
            self.count += 1
            yield batch
        self.is_over = True

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
