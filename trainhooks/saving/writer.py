"""The second half of a save, as a rule on a thread of its own: commit, publish and prune."""

from __future__ import annotations

import contextlib
import logging
import time
from dataclasses import replace
from functools import partial
from typing import Protocol

from trainhooks import storage
from trainhooks.errors import StorageError, UsageError
from trainhooks.folder.catalogue import Checkpoint, Record
from trainhooks.folder.commit import NameTakenError
from trainhooks.formats.manifest import Origin
from trainhooks.layouts.reader import warn_if_unreadable
from trainhooks.layouts.snapshot import Snapshot
from trainhooks.ranks import Ranks, RanksError
from trainhooks.saving.flight import Outcome
from trainhooks.saving.pending import Pending
from trainhooks.saving.run_folder import RunFolder
from trainhooks.saving.tidying import settled
from trainhooks.storage.digest import WriteCancelledError

log = logging.getLogger(__name__)

_MAX_VARIANTS = 100


class Witness(Protocol):
    """Is told of each save: on the training thread, and then twice on the writer's."""

    def before_capture(self) -> None: ...

    def before_commit(self) -> None: ...

    def after_commit(self, record: Record) -> None: ...


class Writer:
    """Writes one save at a time. ``ranks`` serve no other thread meanwhile."""

    def __init__(self, to: RunFolder, origin: Origin, ranks: Ranks, witness: Witness) -> None:
        self._to, self._origin, self.ranks, self._witness = to, origin, ranks, witness
        # The prefixes of failed saves, under which the disk may differ from the records.
        self._unsettled: list[str] = []
        # How long the latest save that was committed took, from its capture on.
        self.seconds: float | None = None

    def write(self, snapshot: Snapshot, pending: Pending, name: str, tolerated: int, started_at: float) -> Outcome:
        saved, records, began = None, self._to.store.records, time.perf_counter()
        try:
            self.ranks.together(pending.finish)
            self.ranks.together(self._witness.before_commit)
            saved = self._commit(snapshot, name)
            is_first, self.seconds = self.seconds is None, time.monotonic() - started_at
            self._witness.after_commit(saved)
            records = self._to.store.with_added(saved)
            if self.ranks.is_leader:
                _report(saved.checkpoint, self._to.store.records[-1:], time.perf_counter() - began)
                if is_first:
                    warn_if_unreadable(saved, self._to.processor)
            records = self._settled(records)
            return Outcome(self._to.tidy(records, self.ranks), saved)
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
            origin = replace(self._origin, name=storage.basename(prefix))
            named = replace(snapshot, occasion=replace(snapshot.occasion, origin=origin))
            try:
                checkpoint = self.ranks.together(partial(self._to.processor.save_checkpoints, named, prefix))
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
            if (found := self.ranks.on_leader(partial(settled, records, prefix))) is not None:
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
