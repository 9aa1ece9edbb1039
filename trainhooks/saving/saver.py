"""A run's saves as the training thread sees them: capture, stage, hand to the writer, and take the result."""

from __future__ import annotations

import contextlib
import logging
import socket
import time
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trainhooks import storage
from trainhooks.errors import StorageError
from trainhooks.folder.catalogue import Record
from trainhooks.folder.ownership import name_for
from trainhooks.folder.retention import best_scores
from trainhooks.folder.worth import Worth, worth_of
from trainhooks.formats import plain
from trainhooks.formats.manifest import Origin
from trainhooks.formats.trainer_state import StoredState
from trainhooks.layouts.snapshot import Occasion, Snapshot
from trainhooks.processors.processor import layout_of
from trainhooks.ranks import Ranks
from trainhooks.saving.deferral import Deferral
from trainhooks.saving.flight import Flight, Outcome
from trainhooks.saving.pending import Pending, TouchedError
from trainhooks.saving.run_folder import RunFolder
from trainhooks.saving.staging import HostBuffers, NoRoomError
from trainhooks.saving.writer import Witness, Writer
from trainhooks.state.capture import capture
from trainhooks.state.collector import collector_paused
from trainhooks.state.training import TrainingState, live_state
from trainhooks.storage.digest import WriteCancelledError
from trainhooks.tensors.identity import local_part
from trainhooks.threads import waiting_thread

log = logging.getLogger(__name__)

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
        self._state, self._to, self.origin, self._ranks = state, to, origin, ranks
        self._writer = Writer(to, origin, writer_ranks, witness)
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
        # When the latest save began, on the monotonic clock, and how long it held up the training thread.
        self.started_at = self.stall_seconds = 0.0

    @property
    def is_busy(self) -> bool:
        return self.in_flight is not None and self.in_flight.is_busy

    @property
    def save_seconds(self) -> float | None:
        mirror = self._to.mirror
        return None if self._writer.seconds is None else self._writer.seconds + (mirror.seconds if mirror else 0)

    @property
    def records(self) -> list[Record]:
        """The folder's checkpoints, with the one in flight."""
        store = self._to.store
        return store.records if self.in_flight is None else store.with_added(self.in_flight.draft)

    def prepare(self, weights: Mapping[str, Any], shared: StoredState) -> None:
        """Get the buffers ready for such a state, if this rank is going to copy it. Local."""
        rules = self._to.rules
        if self._buffers is None or not (rules.periodic or rules.best):
            return
        tensors = plain.all_tensors((self._stored(weights), vars(shared)))
        if self._layout.is_sharded or self._ranks.is_leader:
            self._buffers.prepare(map(local_part, tensors) if self._layout.is_sharded else tensors)

    def start(self, order: SaveOrder) -> None:
        """Capture the state and set it on its way. The save before it has been settled."""
        self.started_at = time.monotonic()
        name = name_for(self._state.progress, epoch_end=order.epoch_end)
        self._witness.before_capture()
        self.order, self.was_dropped = order, False
        stages = self._buffers is not None and not order.urgent
        with waiting_thread("save") if stages else contextlib.nullcontext() as in_background:
            snapshot, pending = self._take(order, name)
            manifest = replace(snapshot.manifest(), origin=replace(self.origin, name=name))
            draft = Record(storage.join(self._to.store.directory, name), manifest)
            write = partial(self._writer.write, snapshot, pending, name, order.tolerated, self.started_at)
            outcome = Future[Outcome]()
            if in_background and snapshot.is_staged:
                outcome = in_background(write)
            else:
                outcome.set_result(write())
            self.in_flight = Flight(draft, outcome, snapshot.cancelled, self._writer.ranks, order.tolerated)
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
                log.warning("%s was dropped, and is taken again if training goes on. %s", name, outcome.error)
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

    @collector_paused()
    def _take(self, order: SaveOrder, name: str) -> tuple[Snapshot, Pending]:
        """The original of a staged snapshot is freed before the writer starts: freeing a tensor gives up the GIL."""
        pending = self._deferral.begin(order.reasons, may_slip=not (order.epoch_end or order.pinned or order.urgent))
        try:
            snapshot = self._capture(order, name)
            if not order.urgent:
                snapshot = self._ranks.together(partial(self._stage, snapshot)) or snapshot
        finally:
            if self._buffers is not None:
                self._buffers.stop_copying()
        self._deferral.watch(snapshot.trainer.skipped)
        return snapshot, pending

    def _capture(self, order: SaveOrder, name: str) -> Snapshot:
        state, to = self._state, self._to
        snapshot = capture(
            live_state(state),
            self._ranks,
            state.progress,
            state.metrics,
            with_optimizers=order.optimizers,
            later=self._deferral.check_later,
            when_settled=lambda weights: None if order.urgent else self._begin_staging(weights),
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
        return replace(self._layout.arrange(snapshot), occasion=occasion, ranks=self._writer.ranks, folders=to.folders)

    def _stored(self, weights: Mapping[str, Any]) -> list[Any]:
        """Those that a checkpoint is likely to hold."""
        base = live_state(self._state).base
        return [value for name, value in weights.items() if base is None or name not in base.fingerprints]

    def _begin_staging(self, weights: Mapping[str, Any]) -> None:
        if self._buffers is not None:
            self._buffers.begin(self._stored(weights))

    def _stage(self, snapshot: Snapshot) -> Snapshot | None:
        if self._buffers is None:
            return None
        try:
            copy = partial(self._buffers.copy, later=self._deferral.copy_later)
            return replace(snapshot.transformed(copy), is_staged=True)
        except NoRoomError as error:
            log.warning("Saving in the foreground from now on: %s.", error)
            self._buffers = None
            return None
