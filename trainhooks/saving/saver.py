"""One save from top to bottom: capture and stage on the training thread, then commit, publish and prune off it."""

from __future__ import annotations

import contextlib
import logging
import socket
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

from trainhooks import storage
from trainhooks.errors import StorageError, UsageError
from trainhooks.folder.catalogue import Checkpoint, Record
from trainhooks.folder.commit import NameTakenError
from trainhooks.folder.ownership import name_for
from trainhooks.folder.retention import best_scores
from trainhooks.folder.worth import Worth, worth_of
from trainhooks.formats import plain
from trainhooks.formats.manifest import Origin
from trainhooks.formats.trainer_state import StoredState
from trainhooks.layouts.reader import warn_if_unreadable
from trainhooks.layouts.snapshot import Occasion, Snapshot
from trainhooks.processors.processor import layout_of
from trainhooks.ranks import Ranks, RanksError
from trainhooks.saving.deferral import Deferral
from trainhooks.saving.flight import Flight, Outcome
from trainhooks.saving.pending import Pending, TouchedError
from trainhooks.saving.run_folder import RunFolder
from trainhooks.saving.staging import HostBuffers, NoRoomError
from trainhooks.saving.tidying import settled
from trainhooks.state.capture import capture
from trainhooks.state.collector import collector_paused
from trainhooks.state.training import TrainingState, live_state
from trainhooks.storage.digest import WriteCancelledError
from trainhooks.tensors.identity import local_part
from trainhooks.threads import in_thread

log = logging.getLogger(__name__)

_MAX_VARIANTS = 100
# How long a job that has an error of its own waits for a save whose files have stopped moving.
_LAST_PATIENCE = 45.0


@dataclass(frozen=True)
class SaveOrder:
    """``tolerated`` is how many saves in a row may have failed, this one included, without ending the run."""

    reasons: tuple[str, ...]
    epoch_end: bool
    pinned: bool = False
    optimizers: bool = True
    tolerated: int = 0
    urgent: bool = False


class Witness(Protocol):
    """Is told of each save: on the training thread, and then twice on the writer's."""

    def before_capture(self) -> None: ...

    def before_commit(self) -> None: ...

    def after_commit(self, record: Record) -> None: ...


class Saver:
    """One save is in flight at a time. Every rank makes the same calls in the same order.

    ``ranks`` serves the training thread, and ``writer_ranks`` the writer.
    """

    def __init__(
        self,
        state: TrainingState,
        to: RunFolder,
        origin: Origin,
        ranks: Ranks,
        writer_ranks: Ranks,
        background: bool,
        witness: Witness,
    ) -> None:
        self._state, self._to, self.origin, self._ranks, self._writer_ranks = state, to, origin, ranks, writer_ranks
        self._layout, self._witness = layout_of(to.processor), witness
        # Each rank on this host needs room for its shards. Only torchrun would say how many there are.
        sharers = ranks.gather_all(host := socket.gethostname()).count(host) if self._layout.is_sharded else 1
        self.is_background = background
        self._buffers = HostBuffers(sharers) if background else None
        self._deferral = Deferral(live_state(state), background=background)
        # The latest save's order, and whether it was dropped and is to be taken again.
        self.order, self.was_dropped = SaveOrder((), epoch_end=False), False
        # The save that was started and is yet to be settled.
        self.in_flight: Flight | None = None
        self._failures = 0
        self._has_saved = False
        # The prefixes of failed saves, under which the disk may differ from the records.
        self._unsettled: list[str] = []
        # When the latest save began, on the monotonic clock, and how long it held up the training thread.
        self.started_at = self.stall_seconds = 0.0
        # How long the latest save that was committed took, from its capture on.
        self._commit_seconds: float | None = None

    @property
    def is_busy(self) -> bool:
        return self.in_flight is not None and self.in_flight.is_busy

    @property
    def save_seconds(self) -> float | None:
        mirror = self._to.mirror
        return None if self._commit_seconds is None else self._commit_seconds + (mirror.seconds if mirror else 0)

    @property
    def records(self) -> list[Record]:
        """The folder's checkpoints, with the one in flight."""
        store = self._to.store
        return store.records if self.in_flight is None else store.with_added(self.in_flight.draft)

    def prepare(self, weights: Mapping[str, Any], shared: StoredState) -> None:
        """Get the buffers ready for such a state, if this rank is going to copy it. Local."""
        rules, base = self._to.rules, live_state(self._state).base
        if self._buffers is None or not (rules.periodic or rules.best):
            return
        stored = {name: value for name, value in weights.items() if base is None or name not in base.fingerprints}
        tensors = (tensor for _, tensor in plain.tensors((stored, vars(shared))))
        if self._layout.is_sharded or self._ranks.is_leader:
            self._buffers.prepare(map(local_part, tensors) if self._layout.is_sharded else tensors)

    def start(self, order: SaveOrder) -> None:
        """Capture the state and set it on its way. The save before it has been settled."""
        self.started_at = time.monotonic()
        name = name_for(self._state.progress, epoch_end=order.epoch_end)
        self._witness.before_capture()
        self.order, self.was_dropped = order, False
        with collector_paused():
            pending = self._deferral.begin(
                order.reasons, may_slip=not (order.epoch_end or order.pinned or order.urgent)
            )
            snapshot = self._capture(order, name)
            staged = None if order.urgent else self._ranks.together(partial(self._stage, snapshot))
            # The original is freed before the writer starts: freeing a tensor gives up the GIL.
            snapshot = staged or snapshot
            self._deferral.watch(snapshot.trainer.skipped)
        manifest = replace(snapshot.manifest(), origin=replace(self.origin, name=name))
        draft = Record(storage.join(self._to.store.directory, name), manifest)
        write, outcome = partial(self._write, snapshot, pending, name, order.tolerated), Future[Outcome]()
        if staged is None:
            outcome.set_result(write())
        else:
            outcome = in_thread(write, "save")
        self.in_flight = Flight(draft, outcome, snapshot.cancelled, self._writer_ranks, order.tolerated)
        self.stall_seconds = time.monotonic() - self.started_at

    def make_way(self) -> None:
        """An urgent save is to follow. Give up the one in flight if it is slow, and that one will do as well."""
        if (flight := self.in_flight) is not None:
            worth = self._ranks.on_leader(partial(self._worth, flight.draft))
            if worth <= Worth.PASSING:
                flight.abandon_if_slow()

    def wait_for_mirror(self) -> None:
        """The job is about to exit, and is to be started again whatever becomes of the mirror."""
        try:
            self._to.wait_for_mirror(Worth.NEEDED, self._ranks)
        except StorageError as error:
            if self._ranks.is_leader:
                log.error("%s", error)

    def settle(self, *, forgive: bool = False) -> Outcome:
        """Wait for the save in flight. The outcome has an error only if that has to end the run."""
        flight = self.in_flight
        assert flight is not None
        # A Ctrl-C during this wait leaves the save in flight.
        if not flight.ends(self._ranks.timeout):
            raise flight.failure()
        self.in_flight, name, outcome = None, flight.draft.name, flight.outcome.result()
        self._to.store.records = outcome.records
        self._deferral.release()
        if isinstance(outcome.error, TouchedError):
            self._deferral.stop()
            self.was_dropped = True
            if self._ranks.is_leader:
                log.warning("%s was dropped, and is taken again with nothing deferred. %s", name, outcome.error)
            return replace(outcome, error=None)
        if isinstance(outcome.error, WriteCancelledError):
            if not flight.is_abandoned:
                return replace(outcome, error=flight.failure())
            log.info("Gave up the slow save of %s, to make way for a newer one.", name)
            return replace(outcome, error=None)
        self._failures = 0 if outcome.error is None else self._failures + 1
        if not isinstance(outcome.error, StorageError) or not (forgive or self._failures <= flight.tolerated):
            return outcome
        log.warning("%s was not saved (%d in a row). %s", name, self._failures, outcome.error)
        return replace(outcome, error=None)

    def close(self, *, cancel: bool, has_failed: bool) -> BaseException | None:
        """Wait, or ``cancel``, and free the buffers. Local. Returns an error that nobody has seen yet."""
        flight, self.in_flight = self.in_flight, None
        try:
            if flight is None or cancel:
                return None
            if not flight.ends(_LAST_PATIENCE if has_failed else self._ranks.timeout):
                return flight.failure()
            return flight.outcome.exception() or flight.outcome.result().error
        finally:
            # The folder's lock and the buffers must outlast the writer, even after a Ctrl-C during the wait.
            if flight is not None and not flight.outcome.done() and not flight.stops():
                self._to.store.stay_locked_until(flight.outcome)
            elif self._buffers is not None:
                self._buffers.release()
            self._deferral.stop()

    def _worth(self, draft: Record) -> Worth:
        return worth_of(self.records, self._to.rules, self._to.policy)[draft.path]

    def _capture(self, order: SaveOrder, name: str) -> Snapshot:
        state, to = self._state, self._to
        snapshot = capture(
            live_state(state),
            self._ranks,
            state.progress,
            state.metrics,
            with_optimizers=order.optimizers,
            later=self._deferral.check_later,
        )
        occasion = Occasion(
            epoch_end=order.epoch_end,
            reasons=order.reasons,
            pinned=order.pinned,
            retention=to.rules,
            origin=self.origin,
            # Later than its predecessor, even if this machine's clock is behind.
            created_ns=max([time.time_ns(), *(item.manifest.created_ns + 1 for item in to.store.records[-1:])]),
            replaced=to.store.saved_before_as(name, self.origin),
            best_before=best_scores(to.store.records, to.rules),
        )
        return replace(self._layout.arrange(snapshot), occasion=occasion, ranks=self._writer_ranks, folders=to.folders)

    def _stage(self, snapshot: Snapshot) -> Snapshot | None:
        if self._buffers is None:
            return None
        try:
            return snapshot.transformed(partial(self._buffers.copy, later=self._deferral.copy_later))
        except NoRoomError as error:
            log.warning("Saving in the foreground from now on: %s.", error)
            self._buffers = None
            return None

    def _write(self, snapshot: Snapshot, pending: Pending, name: str, tolerated: int) -> Outcome:
        saved, records, began = None, self._to.store.records, time.perf_counter()
        try:
            self._writer_ranks.together(pending.finish)
            self._writer_ranks.together(self._witness.before_commit)
            saved = self._commit(snapshot, name)
            self._commit_seconds = time.monotonic() - self.started_at
            self._witness.after_commit(saved)
            records = self._to.store.with_added(saved)
            if self._writer_ranks.is_leader:
                _report(saved.checkpoint, self._to.store.records[-1:], time.perf_counter() - began)
                if not self._has_saved:
                    warn_if_unreadable(saved, self._to.processor)
            self._has_saved = True
            records = self._settled(records)
            return Outcome(self._to.tidy(records, self._writer_ranks), saved)
        except Exception as error:
            if tolerated and isinstance(error, StorageError):
                # The run may go on. If the ranks have lost each other, its next collective says so.
                with contextlib.suppress(RanksError):
                    records = self._settled(records)
            return Outcome(records, saved, error)

    def _commit(self, snapshot: Snapshot, name: str) -> Record:
        # Where something that is not the run's has the name, a number is added.
        for number in range(_MAX_VARIANTS):
            prefix = storage.join(self._to.store.directory, f"{name}-{number}" if number else name)
            origin = replace(self.origin, name=storage.basename(prefix))
            named = replace(snapshot, occasion=replace(snapshot.occasion, origin=origin))
            try:
                checkpoint = self._writer_ranks.together(partial(self._to.processor.save_checkpoints, named, prefix))
                return _record_of(checkpoint, snapshot)
            except (StorageError, WriteCancelledError):
                self._unsettled.append(prefix)
                raise
            except NameTakenError as error:
                log.warning("Saving under another name. %s", error)
        raise NameTakenError(f"Every name for {name} is taken by files that trainhooks did not write. Move them away.")

    def _settled(self, records: list[Record]) -> list[Record]:
        """A failed save may have left debris, or have got past its commit. Find out which, and list what is there."""
        for prefix in list(self._unsettled):
            if (found := self._writer_ranks.on_leader(partial(settled, records, prefix))) is not None:
                records = found
                self._unsettled.remove(prefix)
        return records


def _record_of(returned: object, snapshot: Snapshot) -> Record:
    for record in snapshot.committed:
        if isinstance(returned, Checkpoint) and returned.path == record.path:
            return record
    raise UsageError("An override of save_checkpoints must return what super().save_checkpoints() returns.")


def _report(saved: Checkpoint, before: list[Record], seconds: float) -> None:
    size = f"{saved.size / 1e6:.1f} MB" if saved.size >= 1e6 else f"{saved.size / 1e3:.0f} kB"
    log.info("Saved %s (%s): %s in %.2f s.", saved.path, ", ".join(saved.reasons), size, seconds)
    if not saved.is_finite and all(record.manifest.finite for record in before):
        kept = "".join(
            f" {record.name} is kept as the newest finite checkpoint, and stays in output/." for record in before
        )
        log.warning("Training has diverged: the weights of %s hold NaN or Inf.%s", saved.name, kept)
