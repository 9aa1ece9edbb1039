"""What a launch tells the journal. Only the leader has one; the other ranks only pass news on to a supervisor."""

from __future__ import annotations

import contextlib
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from trainhooks.folder.catalogue import Record
from trainhooks.folder.ownership import latest_origin
from trainhooks.folder.rollback import Decision
from trainhooks.formats.manifest import Origin
from trainhooks.hooks.context import HookContext
from trainhooks.hooks.requests import is_abort
from trainhooks.journal.followers import Follower, Followers
from trainhooks.journal.history import Place, history_at, history_of_parent, launch_that_made, place_of
from trainhooks.journal.launches import LaunchLog, is_news
from trainhooks.journal.lines import Ending, Launched, Row, Saved
from trainhooks.journal.writer import JournalWriter
from trainhooks.run.readings import Readings
from trainhooks.run.resume import Start, origin_of_launch
from trainhooks.run.supervision import Supervision
from trainhooks.saving.store import Store
from trainhooks.state.secrets import without_secrets
from trainhooks.state.training import live_state

_MAX_CAUSE = 2000


@dataclass(frozen=True)
class Past:
    """What the leader finds in the folder at a launch."""

    store: Store
    launches: Sequence[LaunchLog]
    decision: Decision | None


class Recorder:
    def __init__(self) -> None:
        self._began = time.time()
        self._journal: JournalWriter | None = None
        self._readings = Readings(lambda step, epoch, metrics: None)
        self._followers = Followers(())
        self._is_saving = False
        self.stopped_by: str | None = None
        self.supervision = Supervision()

    def open(self, context: HookContext, past: Past, started: Start, followers: Sequence[Follower]) -> Origin:
        """On the leader, once the launch has loaded what it starts from."""
        origin, records = origin_of_launch(past.store, started, past.launches, past.decision), past.store.records
        if context.mirror is not None:
            # The mirror may hold checkpoints of format 1 that this disk never had.
            origin = replace(origin, adopted=latest_origin(records).adopted or origin.adopted)
        own = next((record for record in records if record.name == origin.resumed_from), None)
        before = launch_that_made(own, past.launches) if own else None
        rows: list[Row] = []
        if own is not None and (before is None or followers):
            rows = history_at(own, past.launches, records)
        elif started.parent is not None:
            rows = history_of_parent(started.parent)
        self._followers = Followers(followers)
        self._followers.begin_with(rows)
        launched = self._launched(context, past, origin, (context.progress.step, context.progress.epoch), before)
        # Running a finished job again is no launch, unless it then does something.
        ended = [(item.last.ending, item.last.step, item.last.epoch) for item in past.launches[-1:]]
        is_idle = (
            before is not None and not launched.rollback and ended == [("finished", launched.step, launched.epoch)]
        )
        self._journal = JournalWriter(
            context.directory, launched, () if before else rows, self._followers.tell, is_idle=is_idle
        )
        self._readings = Readings(self._journal.add)
        return origin

    def open_for_error(self, context: HookContext, past: Past) -> None:
        """On the leader, for a launch that could not load. The history stands, but for what a rollback has undone."""
        origin, latest = (
            origin_of_launch(past.store, Start(None, False), past.launches, past.decision),
            past.launches[-1],
        )
        if origin.run != latest.first.run:
            return
        own = next((record for record in reversed(past.store.records) if not record.is_inherited), None)
        before: LaunchLog | None = latest
        place = latest.last.step, latest.last.epoch
        if is_news(past.decision, past.launches):
            # By this place, a mirror or another disk tells which of its checkpoints were gone back on.
            before, place = (launch_that_made(own, past.launches), place_of(own)) if own else (None, (0, 0))
        origin = replace(origin, resumed_from=own.name if own else None)
        launched = self._launched(context, past, origin, place, before)
        self._journal = JournalWriter(context.directory, launched, (), self._followers.tell)

    def _launched(
        self, context: HookContext, past: Past, origin: Origin, place: Place, before: LaunchLog | None
    ) -> Launched:
        return Launched(
            self._began,
            *place,
            str(origin.run),
            origin.launch,
            continues=None if before is None else before.first.launch,
            resumed_from=origin.resumed_from,
            parent=origin.parent,
            rollback=past.decision.cause if past.decision and is_news(past.decision, past.launches) else None,
            host=socket.gethostname(),
            world_size=context.world_size,
            config=live_state(context.state).config,
        )

    def add(self, step: int, epoch: int, metrics: Mapping[str, Any]) -> None:
        if self._journal is not None:
            self._readings.add(step, epoch, metrics)

    def note_replayed(self) -> None:
        self.supervision.note_work()
        if self._journal is not None:
            self._journal.resuming_seconds = time.time() - self._began - self._journal.saving_seconds

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Counts the time for which saving holds up the training thread."""
        is_outermost, self._is_saving, began = not self._is_saving, True, time.monotonic()
        try:
            with self.supervision.awaiting_files():
                yield
        finally:
            self._is_saving = not is_outermost
            if is_outermost and self._journal is not None:
                self._journal.saving_seconds += time.monotonic() - began

    def before_capture(self) -> None:
        self._readings.wait()

    def before_commit(self) -> None:
        """A launch that resumes from the checkpoint relies on the rows up to it."""
        if self._journal is not None:
            self._journal.write(durable=True)

    def after_commit(self, record: Record) -> None:
        self.supervision.note_saved(record)
        if self._journal is not None:
            progress = record.manifest.progress
            self._journal.add_save(
                Saved(time.time(), progress.step, progress.epoch, record.name, record.manifest.reasons)
            )

    def close(self, error: BaseException | None) -> None:
        if self._journal is None:
            return
        # The device may be what has failed.
        with contextlib.suppress(RuntimeError):
            self._readings.wait()
        wait = not is_abort(error)
        self._journal.close(*self._ending(error), wait=wait)
        self._followers.close(wait=wait)

    def _ending(self, error: BaseException | None) -> tuple[Ending, str | None]:
        if isinstance(error, SystemExit) and self.stopped_by is not None:
            return "preempted", self.stopped_by
        if error is None or (isinstance(error, SystemExit) and not error.code):
            return "finished", None
        return "failed", without_secrets(f"{type(error).__name__}: {error}".removesuffix(": ")[:_MAX_CAUSE])
