"""Pass the history on to the functions that hooks have given to ``follow_history``."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from trainhooks.journal.lines import Row

log = logging.getLogger(__name__)

_ROWS_AT_ONCE = 10_000

Follower = Callable[[list[Row]], None]


class Followers:
    """They have a thread of their own, since a slow one must hold up neither a save nor the heartbeat."""

    def __init__(self, followers: Sequence[Follower]) -> None:
        self._followers = list(followers)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="trainhooks-history")

    def begin_with(self, rows: list[Row]) -> None:
        """They are called even if there are no rows: that too tells them where the history stands."""
        for start in range(0, len(rows) or 1, _ROWS_AT_ONCE) if self._followers else ():
            self._thread.submit(self._call, rows[start : start + _ROWS_AT_ONCE])

    def tell(self, rows: list[Row]) -> None:
        if rows and self._followers:
            self._thread.submit(self._call, rows)

    def close(self, *, wait: bool) -> None:
        self._followers = self._followers if wait else []
        self._thread.shutdown(wait, cancel_futures=not wait)
        self._followers = []

    def _call(self, rows: list[Row]) -> None:
        for follower in self._followers:
            try:
                follower([dict(row) for row in rows])
            except Exception:
                log.exception("A follower of the history failed, and gets no more rows. Training goes on.")
                self._followers = [other for other in self._followers if other is not follower]
