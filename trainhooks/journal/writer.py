"""Write one launch's journal, off the training thread."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from trainhooks import storage
from trainhooks.errors import StorageError
from trainhooks.journal import lines
from trainhooks.journal.lines import Beat, Ending, Event, Launched, Row, Saved

log = logging.getLogger(__name__)

LONGEST_PAUSE = 20.0
# A write to an object store is a request that sends the whole part again, so it is both rarer and bounded.
_SHORTEST_PAUSE = {"local": 0.1, "remote": 5.0}
_PART_BYTES = 1 << 20


class JournalWriter:
    """``add`` and the two counts of seconds belong to the training thread. The other methods run on any.

    A write that fails only warns: its lines go with the next one. ``on_rows`` is given each row once, in order.
    With ``is_idle``, nothing is written unless the launch trains, saves or ends badly.
    """

    def __init__(
        self,
        directory: str,
        launched: Launched,
        inherited: Iterable[Row],
        on_rows: Callable[[list[Row]], None],
        *,
        is_idle: bool = False,
    ) -> None:
        self.resuming_seconds, self.saving_seconds = time.time() - launched.time, 0.0
        self._directory, self._launched, self._on_rows = directory, launched, on_rows
        self._reached = launched.step, launched.epoch
        self._queue: deque[tuple[int, int, Mapping[str, float]] | Saved] = deque()
        self._saves, self._is_failing, self._is_idle = 0, False, is_idle
        self._part, self._written, self._is_named = 0, 0, False
        self._content = bytearray(lines.encode(launched, *inherited))
        self._lock, self._closed = threading.Lock(), threading.Event()
        if not is_idle:
            self.write(durable=True)
        self._heart = threading.Thread(target=self._keep_beating, name="trainhooks-journal", daemon=True)
        self._heart.start()

    def add(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        if metrics:
            self._queue.append((step, epoch, metrics))
        self._reached = step, epoch

    def add_save(self, saved: Saved) -> None:
        self._saves += 1
        self._queue.append(saved)

    def write(self, *, durable: bool, ending: Ending | None = None, cause: str | None = None) -> None:
        with self._lock:
            self._is_idle = False
            # The counters are read first, so that they never vouch for a row that is still to come.
            beat = Beat(time.time(), *self._reached, self.resuming_seconds, self.saving_seconds, self._saves)
            queued = [self._queue.popleft() for _ in range(len(self._queue))]
            new: list[Row | Event] = [item if isinstance(item, Saved) else lines.row_of(*item) for item in queued]
            self._content += lines.encode(*new, replace(beat, ending=ending, cause=cause))
            try:
                self._store(durable)
            except StorageError as error:
                if not self._is_failing:
                    log.warning("The journal is not up to date. %s", error)
                self._is_failing = True
            else:
                self._is_failing = False
            self._on_rows([item for item in new if isinstance(item, dict)])

    def close(self, ending: Ending, cause: str | None, *, wait: bool) -> None:
        """Without ``wait``, nothing is done that could hang on an object store."""
        self._closed.set()
        if wait or storage.is_local(self._directory):
            self._heart.join()
            if self._has_worked or ending != "finished":
                self.write(durable=True, ending=ending, cause=cause)

    @property
    def _has_worked(self) -> bool:
        return not self._is_idle or self._reached != (self._launched.step, self._launched.epoch)

    def _keep_beating(self) -> None:
        shortest = _SHORTEST_PAUSE["local" if storage.is_local(self._directory) else "remote"]
        # A kill then hides a hundredth of the launch at most, and a long launch does not fill the file with beats.
        while not self._closed.wait(min(max((time.time() - self._launched.time) / 100, shortest), LONGEST_PAUSE)):
            if self._has_worked:
                self.write(durable=False)

    def _store(self, durable: bool) -> None:
        path = lines.path_of(self._directory, self._launched.launch, self._part)
        is_full = len(self._content) >= _PART_BYTES
        if not self._is_named:
            storage.make_folder(storage.parent(path))
        storage.extend(path, bytes(self._content), self._written, durable=durable or is_full)
        self._written = len(self._content)
        if not self._is_named and (durable or is_full):
            storage.sync(storage.parent(path))
            self._is_named = True
        if is_full:
            self._part, self._written, self._is_named, self._content = self._part + 1, 0, False, bytearray()
