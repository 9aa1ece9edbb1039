"""Write one launch's journal, off the training thread."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace

from trainhooks import storage
from trainhooks.errors import StorageError
from trainhooks.journal import lines
from trainhooks.journal.lines import Beat, Ending, Event, Launched, Row, Saved
from trainhooks.storage.lock import FolderInUseError

log = logging.getLogger(__name__)

LONGEST_PAUSE = 20.0
# A write to an object store is a request that sends the whole part again, so it is both rarer and bounded.
_SHORTEST_PAUSE = {"local": 0.1, "remote": 5.0}
_PART_BYTES = 1 << 20
# How long a save waits for an earlier write to an object store, before it goes ahead of that one.
_PATIENCE = 1.0


@dataclass
class _Part:
    """One file. Its content stays as it is while it is being sent, so it does not matter how late that write lands."""

    number: int
    content: bytearray = field(default_factory=bytearray)
    written: int = 0
    is_named: bool = False
    is_being_sent: bool = False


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
        self._queue: deque[Row | Saved] = deque()
        self._saves, self._is_failing, self._is_idle = 0, False, is_idle
        self._is_local = storage.is_local(directory)
        # The last part takes the new lines. Any before it are yet to be stored whole.
        self._parts = [_Part(0, bytearray(lines.encode(launched, *inherited)))]
        self._turn, self._closed = threading.Condition(), threading.Event()
        if not is_idle:
            self.write(durable=True)
        self._heart = threading.Thread(target=self._keep_beating, name="trainhooks-journal", daemon=True)
        self._heart.start()

    def add(self, step: int, epoch: int, metrics: Mapping[str, float]) -> None:
        if metrics:
            # A dict of numbers is nothing to the garbage collector. Waiting tuples would set off full collections.
            self._queue.append(lines.row_of(step, epoch, metrics))
        self._reached = step, epoch

    def add_save(self, saved: Saved) -> None:
        self._saves += 1
        self._queue.append(saved)

    def write(self, *, durable: bool, ending: Ending | None = None, cause: str | None = None) -> None:
        with self._turn:
            patience = _PATIENCE if durable and not self._is_local else None
            self._turn.wait_for(lambda: not self._parts[-1].is_being_sent, patience)
            if self._closed.is_set() and ending is None:
                return
            last = self._open_part()
            last.content += self._new_lines(ending, cause)
            last.is_being_sent, self._is_idle = True, False
            due = list(self._parts)
        try:
            for part in due:
                self._store(part, durable)
        # A job that was taken over is stopped by its next save, where all ranks learn of it.
        except (StorageError, FolderInUseError) as error:
            if not self._is_failing:
                log.warning("The journal is not up to date. %s", error)
            self._is_failing = True
        else:
            self._is_failing = False
        finally:
            with self._turn:
                last.is_being_sent = False
                self._turn.notify_all()

    def close(self, ending: Ending, cause: str | None, *, wait: bool) -> None:
        """Without ``wait``, nothing is done that could hang on an object store."""
        self._closed.set()
        if wait or self._is_local:
            self._heart.join(None if self._is_local else _PATIENCE)
            if self._has_worked or ending != "finished":
                self.write(durable=True, ending=ending, cause=cause)

    @property
    def _has_worked(self) -> bool:
        return not self._is_idle or self._reached != (self._launched.step, self._launched.epoch)

    def _keep_beating(self) -> None:
        shortest = _SHORTEST_PAUSE["local" if self._is_local else "remote"]
        # A kill then hides a hundredth of the launch at most, and a long launch does not fill the file with beats.
        while not self._closed.wait(min(max((time.time() - self._launched.time) / 100, shortest), LONGEST_PAUSE)):
            if self._has_worked:
                self.write(durable=False)

    def _open_part(self) -> _Part:
        last = self._parts[-1]
        if last.is_being_sent or len(last.content) >= _PART_BYTES:
            last = _Part(last.number + 1)
        self._parts = [*(part for part in self._parts if part is not last and part.written < len(part.content)), last]
        return last

    def _new_lines(self, ending: Ending | None, cause: str | None) -> bytes:
        # The counters are read first, so that they never vouch for a row that is still to come.
        beat = Beat(time.time(), *self._reached, self.resuming_seconds, self.saving_seconds, self._saves)
        new: list[Row | Event] = [self._queue.popleft() for _ in range(len(self._queue))]
        self._on_rows([item for item in new if isinstance(item, dict)])
        return lines.encode(*new, replace(beat, ending=ending, cause=cause))

    def _store(self, part: _Part, durable: bool) -> None:
        path = lines.path_of(self._directory, self._launched.launch, part.number)
        durable = durable or len(part.content) >= _PART_BYTES
        if not part.is_named:
            storage.make_folder(storage.parent(path))
        storage.extend(path, bytes(part.content), part.written, durable=durable)
        if durable and not part.is_named:
            storage.sync(storage.parent(path))
            part.is_named = True
        part.written = len(part.content)
