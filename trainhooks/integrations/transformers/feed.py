"""Feed the trainer's epoch from ``run.batches``."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from transformers.trainer_utils import has_length

from trainhooks import Run


class Feed:
    """Stands in for the loader during one epoch.

    ``count`` is the number of its batches that the trainer has had, and ``dropped`` of those that rollbacks left out.
    """

    def __init__(self, loader: Any, run: Run, dropped: int, restore_saved_random: Callable[[], None]) -> None:
        self._loader, self._run, self._restore_saved_random = loader, run, restore_saved_random
        self._batches: Any = run.batches(loader)
        self.length = len(loader) if has_length(loader) else None
        self.count, self.dropped = run.progress.batch - dropped, dropped
        self.is_over = False
        # Batches that the run does not know to be finished. They go once the trainer has set the loader's epoch.
        self.to_skip = 0

    @property
    def is_complete(self) -> bool:
        return self.is_over or (self.length is not None and self.count + self.dropped >= self.length)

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
        for batch in self._batches:
            number = self._run.progress.batch + 1
            if number > self.to_skip:
                self.count, self.dropped = self.count + 1, number - self.count - 1
                yield batch
            elif number == self.to_skip:
                self._restore_saved_random()
        self.is_over, self.dropped = True, max(self._run.progress.batch - self.count, 0)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
