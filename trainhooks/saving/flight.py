"""A save on its way to the disk, and the waits for it. None of them outlasts the ranks that it needs."""

from __future__ import annotations

import threading
import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field

from trainhooks.errors import TrainhooksError
from trainhooks.folder.catalogue import Record
from trainhooks.ranks import Ranks, RanksError

# A save that ends within this is not slow enough to be worth losing.
_BEFORE_ABANDONING = 2.0
# A write that is cancelled needs this long to stop and to clear up.
_TO_STOP = 5.0
_GLANCE = 0.25


@dataclass(frozen=True)
class Outcome:
    """The folder's records after a save. It has both ``saved`` and an ``error`` if the tidying failed."""

    records: list[Record]
    saved: Record | None
    error: Exception | None = None


@dataclass
class Flight:
    """``draft`` is the checkpoint as it will be listed, and ``ranks`` are the writer's."""

    draft: Record
    outcome: Future[Outcome]
    cancelled: threading.Event
    ranks: Ranks
    tolerated: int
    is_abandoned: bool = field(default=False, init=False)
    _is_stuck: bool = field(default=False, init=False)

    @property
    def is_busy(self) -> bool:
        return not self.outcome.done() and self.ranks.lost is None

    def ends(self, patience: float) -> bool:
        """Wait. It is cancelled if the ranks are lost, or no file moves for ``patience``. False if it is stuck."""
        began = time.monotonic()
        while self.is_busy and not self._is_stuck and min(time.monotonic() - began, self.ranks.idle_seconds) < patience:
            wait([self.outcome], _GLANCE)
        return self.outcome.done() or self.stops()

    def stops(self) -> bool:
        """Cancel it. False if it is stuck, which is waited for only once."""
        self.cancelled.set()
        self._is_stuck = bool(wait([self.outcome], 0 if self._is_stuck else _TO_STOP).not_done)
        return not self._is_stuck

    def failure(self) -> Exception:
        """Why it did not end by itself."""
        if self.ranks.lost is not None:
            return RanksError(self.ranks.lost)
        return TrainhooksError(
            f"The save of {self.draft.path} was given up: nothing has been written for "
            f"{self.ranks.idle_seconds:.0f} s. Check that its storage answers."
        )

    def abandon_if_slow(self) -> None:
        self.is_abandoned = True
        if wait([self.outcome], _BEFORE_ABANDONING).not_done:
            self.cancelled.set()
