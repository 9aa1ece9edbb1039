"""The thread that keeps the mirror up to date, and the waits for it."""

from __future__ import annotations

import contextlib
import errno
import logging
import threading
import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass, field

from trainhooks import storage
from trainhooks.errors import StorageError, TrainhooksError, UsageError
from trainhooks.folder import outputs, retention, rollback
from trainhooks.folder.catalogue import Record, scan
from trainhooks.folder.output_copies import open_original
from trainhooks.folder.worth import Worth, worth_of
from trainhooks.formats.manifest import Retention
from trainhooks.journal.launches import read_launches
from trainhooks.journal.writer import LONGEST_PAUSE
from trainhooks.ranks import Ranks
from trainhooks.saving.mirror import sides
from trainhooks.saving.mirror.fetching import fetch
from trainhooks.saving.mirror.sending import Round, Sender
from trainhooks.saving.store import Store
from trainhooks.storage import activity
from trainhooks.storage.digest import WriteCancelledError
from trainhooks.storage.lock import FolderInUseError
from trainhooks.threads import in_thread

log = logging.getLogger(__name__)

_RETRY_SECONDS = 15.0
_REMINDER_SECONDS = 600.0
# Longer than a dead object store takes to fail. A mount that hangs never does.
_STUCK_SECONDS = 120.0
_TO_STOP = 5.0
_GLANCE = 0.25


class MirrorAheadError(TrainhooksError):
    """The mirror has come back with news of the run that this launch did not start from."""


@dataclass
class _Waiter:
    """Waits for every checkpoint of at least this worth, and for the newest."""

    least: Worth
    done: threading.Event = field(default_factory=threading.Event)
    error: Exception | None = None


class Mirror:
    """``local`` is the run's store, seen from the leader alone.

    Whoever changes the run's outputs or prunes its folder holds ``lock``, and spares the paths in ``in_use``.
    """

    def __init__(self, directory: str, local: Store, policy: retention.Policy | None) -> None:
        self.directory, self._local, self._policy = directory, local, policy
        self.lock, self.in_use = threading.RLock(), set[str]()
        # How long the latest copy of the newest checkpoint took.
        self.seconds = 0.0
        self._stack = contextlib.ExitStack()
        self._store: Store | None = None
        self._sender: Sender | None = None
        self._rules, self._records = Retention(), list[Record]()
        self._waiter: _Waiter | None = None
        self._due, self._closed, self._cancelled = threading.Event(), threading.Event(), threading.Event()
        self._current: Record | None = None
        self._fatal: Exception | None = None
        self._warned_at: float | None = None
        self._thread: futures.Future[None] | None = None

    def fetch(self, rules: Retention) -> None:
        """Bring the run's folder up to the mirror. One that has checkpoints may start without it."""
        try:
            sides.refuse_another_run(self._local, self.directory, scan(self.directory).records)
            store = self._open()
        except StorageError as error:
            if not self._local.is_used:
                raise StorageError(
                    error.errno,
                    f"{self._local.directory} has no checkpoint, and its mirror cannot be opened, so nobody can tell "
                    f"whether the run has begun. {error}",
                ) from error
            self._warn(error)
        else:
            fetch(self._local.alone(), store, rules)

    def start(self) -> None:
        """Once the launch is in the journal."""
        self._due.set()
        self._thread = in_thread(self._keep_sending, "mirror")
        in_thread(self._keep_beating, "mirror-beat")

    def offer(self, records: Sequence[Record], rules: Retention) -> None:
        """The run's folder now keeps these. Raises if the job must not go on."""
        with self.lock:
            self._records, self._rules = list(records), rules
            self._due.set()
        if self._fatal is not None:
            raise self._fatal

    def wait(self, least: Worth, limit: float = float("inf")) -> None:
        """Return once the mirror has the journal, the outputs, and the checkpoints of this worth. Else raise."""
        began, waiter = time.monotonic(), _Waiter(least)

        def give_up_if_late() -> None:
            waited = time.monotonic() - began
            if waited > limit or min(waited, activity.idle_seconds()) > _STUCK_SECONDS:
                raise self._behind(errno.ETIMEDOUT, f"The wait for it was given up after {waited:.0f} s.")

        # A save that is stuck may hold the lock.
        while not self.lock.acquire(timeout=_GLANCE):
            give_up_if_late()
        try:
            self._waiter = waiter
            if self._current is not None and self._current not in self._wanted(least):
                self._cancelled.set()
            self._due.set()
        finally:
            self.lock.release()
        while not waiter.done.wait(_GLANCE) and self._fatal is None:
            give_up_if_late()
        if self._fatal is not None:
            raise self._fatal
        if waiter.error is not None:
            raise self._behind(getattr(waiter.error, "errno", None), str(waiter.error)) from waiter.error

    def _behind(self, code: int | None, cause: str) -> StorageError:
        return StorageError(
            code,
            f"The run is saved in {self._local.directory}, but its mirror {self.directory} is not up to date. Run the "
            f"same command on this disk again to copy the rest. {cause}",
        )

    def close(self, *, last_words: float) -> None:
        """``last_words`` is how long the journal's last lines, or a last checkpoint, may take."""
        try:
            if self._thread is not None and last_words and self._warned_at is None and self._fatal is None:
                self.wait(Worth.NEEDED, last_words)
        except TrainhooksError as error:
            log.warning("%s", error)
        finally:
            for event in (self._closed, self._cancelled, self._due):
                event.set()
            if self._thread is None:
                self._stack.close()
            else:
                # The thread lets go of the mirror as it ends.
                futures.wait([self._thread], _TO_STOP)

    def _keep_sending(self) -> None:
        with self._stack:
            while self._due.wait() and not self._closed.is_set():
                with self.lock:
                    self._due.clear()
                    waiter, self._waiter, self._cancelled = self._waiter, None, threading.Event()
                try:
                    self._send(waiter)
                except (FolderInUseError, MirrorAheadError) as error:
                    self._fatal = error
                    return
                except WriteCancelledError:
                    continue
                except Exception as error:
                    self._sender = None
                    self._warn(error)
                    if waiter is not None:
                        waiter.error = error
                        waiter.done.set()
                    self._pause()

    def _send(self, waiter: _Waiter | None) -> None:
        # Status 0 says that the mirror has it all, so the run's end does not go by what was once sent.
        if waiter is not None and waiter.least < Worth.NEEDED and self._sender and (lost := self._sender.lost()):
            log.warning("The mirror %s has lost %s. What the run keeps is copied again.", self.directory, lost)
            self._sender = None
        sender = self._sender = self._sender or self._connect()
        with contextlib.ExitStack() as stack:
            with self.lock:
                work = self._plan(sender, waiter, stack)
            began = time.monotonic()
            sender.send(work, self._begin)
        if work.to_send and work.to_send[-1] is work.records[-1]:
            self.seconds = time.monotonic() - began
        if self._warned_at is not None:
            log.warning("The mirror %s is up to date again.", self.directory)
            self._warned_at = None
        if waiter is not None:
            lacking = sender.lacking(self._wanted(waiter.least))
            waiter.error = next(filter(None, (sender.damaged.get(sides.identity(item)) for item in lacking)), None)
            waiter.done.set()
        elif work.to_send:
            self._due.set()

    def _plan(self, sender: Sender, waiter: _Waiter | None, stack: contextlib.ExitStack) -> Round:
        """First what is needed and the newest. Those that were skipped go one at a time, in idle rounds."""

        def lacking(least: Worth) -> list[Record]:
            return [item for item in sender.lacking(self._wanted(least)) if sides.identity(item) not in sender.damaged]

        to_send = lacking(Worth.NEEDED)
        skipped = [item for item in reversed(lacking(waiter.least if waiter else Worth.PASSING)) if item not in to_send]
        to_send = [*to_send, *skipped] if waiter else to_send or skipped[:1]
        self.in_use = {record.path for record in to_send}
        stack.callback(self._end_round)
        folders = {name: storage.join(self._local.directory, name) for name in outputs.output_names(self._rules)}
        originals = {name: open_original(folder, stack) for name, folder in folders.items()}
        return Round(self._records, to_send, {name: it for name, it in originals.items() if it}, self._cancelled)

    def _wanted(self, least: Worth) -> list[Record]:
        with self.lock:
            worth = worth_of(self._records, self._rules, self._policy)
            newest = [record for record in self._records if not record.is_inherited][-1:]
            return [record for record in self._records if worth[record.path] >= least or record in newest]

    def _begin(self, record: Record) -> None:
        with self.lock:
            if self._waiter is not None and record not in self._wanted(self._waiter.least):
                raise WriteCancelledError("A newer checkpoint is waited for.")
            self._current = record

    def _end_round(self) -> None:
        self.in_use, self._current = set(), None

    def _connect(self) -> Sender:
        if (store := self._store) is not None:
            store.look_again()
        else:
            self._refuse_news()
            store = self._open()
        return Sender(self._local, store, self._surplus)

    def _open(self) -> Store:
        """A lock that was taken before the mirror failed is let go, so that it can be tried again."""
        try:
            self._store = Store(self.directory, Ranks(), self._stack)
        except StorageError:
            self._stack.close()
            raise
        return self._store

    def _refuse_news(self) -> None:
        """Asked before the lease is taken, which may be a live job's."""
        try:
            sides.refuse_another_run(self._local, self.directory, scan(self.directory).records)
        except UsageError as error:
            raise MirrorAheadError(str(error)) from error
        own, theirs = read_launches(self._local.directory), read_launches(self.directory)
        was_asked = sides.is_later(rollback.read(self.directory), rollback.read(self._local.directory))
        if was_asked or sides.unknown_to(own, theirs) or sides.parting(own, theirs) is not None:
            raise MirrorAheadError(
                f"The mirror {self.directory} was down at the start, and holds a launch or a rollback that this one "
                "knows nothing of. Run the job again: it carries on from the newest checkpoint of either."
            )

    def _surplus(self, records: list[Record]) -> list[Record]:
        with self.lock:
            return retention.surplus(records, self._rules, self._policy)

    def _pause(self) -> None:
        """A save does not end the pause, but someone who waits does."""
        until = time.monotonic() + _RETRY_SECONDS
        while time.monotonic() < until and self._waiter is None and not self._closed.wait(_GLANCE):
            pass
        self._due.set()

    def _keep_beating(self) -> None:
        """Apart from the copies, one of which may take longer than ``status`` waits for a heartbeat."""
        with activity.unnoticed():
            while not self._closed.wait(LONGEST_PAUSE):
                if (sender := self._sender) is not None:
                    with contextlib.suppress(TrainhooksError, OSError):
                        sender.beat()

    def _warn(self, error: Exception) -> None:
        if self._warned_at is None or time.monotonic() - self._warned_at > _REMINDER_SECONDS:
            self._warned_at = time.monotonic()
            log.warning(
                "The mirror %s is not up to date, so newer checkpoints are only in %s. Training goes on. %s",
                *(self.directory, self._local.directory, error),
            )
