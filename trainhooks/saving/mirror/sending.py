"""One round of bringing the mirror up to date, in an order that leaves it good to start from at every moment.

A checkpoint goes after the journal's rows that lead to it, and after the older ones that the run's results depend on.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import BinaryIO

from trainhooks import storage
from trainhooks.errors import DamageError
from trainhooks.folder import commit, outputs, rollback
from trainhooks.folder.catalogue import SPARE_SUFFIX, Record, scan
from trainhooks.folder.output_copies import Original, copy_output
from trainhooks.folder.verify import check
from trainhooks.journal.lines import paths_by_launch
from trainhooks.saving.mirror import sides
from trainhooks.saving.mirror.copying import GoneError, copy_checkpoint, copy_file, copy_journal, files_ahead
from trainhooks.saving.mirror.sides import Side, identity
from trainhooks.saving.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Round:
    """``records`` are all that the run's folder keeps. ``to_send`` is in the order to send."""

    records: Sequence[Record]
    to_send: Sequence[Record]
    originals: Mapping[str, Original]
    cancelled: threading.Event


class Sender:
    """Knows what the mirror holds, until a round fails. A new one then looks again."""

    def __init__(self, local: Store, mirror: Store, surplus: Callable[[list[Record]], list[Record]]) -> None:
        self._local, self.mirror, self._surplus = local, mirror, surplus
        here, there = Side.of(local), Side.of(mirror)
        self._decision = there.decision
        self._undone = sides.undone(here.lacking(mirror.records), here.launches, here.decision)
        self._undone += here.disowned([record for record in mirror.records if record not in self._undone])
        # The last launch may still be writing. A size of None stands for a file that is known to be there.
        behind = {*files_ahead(here.launches, there.launches), *(p for item in here.launches[-1:] for p in item.paths)}
        self._sizes: dict[str, int | None] = {p: None for item in here.launches for p in item.paths if p not in behind}
        self._journal_lock = threading.Lock()
        self._outputs: dict[str, object] = {}
        names = {record.name for record in mirror.records}
        self._orphans = {name for name, source in outputs.outputs_in(mirror.directory).items() if source not in names}
        # The run's own checkpoints that could not be read, and why.
        self.damaged: dict[object, DamageError] = {}

    def lacking(self, records: Sequence[Record]) -> list[Record]:
        times = {
            record.name: record.manifest.created_ns for record in self.mirror.records if record not in self._undone
        }
        return [
            item for item in records if times.get(item.name.removesuffix(SPARE_SUFFIX), -1) < item.manifest.created_ns
        ]

    def lost(self) -> str:
        """The names of the checkpoints that something else has removed from the mirror."""
        found = {identity(record) for record in scan(self.mirror.directory).records}
        return ", ".join(record.name for record in self.mirror.records if identity(record) not in found)

    def send(self, work: Round, begins: Callable[[Record], None]) -> None:
        """``begins`` is told of each checkpoint before its copy starts."""
        self._send_rollback(work)
        self.send_journal()
        for record in self.lacking(work.to_send):
            begins(record)
            self._send_checkpoint(record, work.cancelled)
        for name, original in work.originals.items():
            if self._outputs.get(name) != original.held:
                self._send_output(name, original, work.cancelled)
                self._outputs[name] = original.held
        kept = {identity(record) for record in work.records}
        for record in self._surplus(self.mirror.records):
            if identity(record) not in kept:
                commit.remove(record)
                self.mirror.forget([record])

    def beat(self) -> None:
        """Show that the job lives. On any thread, but not ahead of a rollback's decision."""
        if rollback.read(self._local.directory) == self._decision:
            self.send_journal()

    def send_journal(self, until: float = float("inf")) -> None:
        with self._journal_lock:
            by_launch = paths_by_launch(self._local.directory).items()
            paths = [path for number, paths in by_launch if number <= until for path in paths]
            grown = [path for path in paths if self._sizes.get(path, 0) not in (None, os.path.getsize(path))]
            copy_journal(grown, self.mirror.directory, self._sizes.__setitem__)

    def _send_rollback(self, work: Round) -> None:
        """The way back is there before the decision, and the decision before the launch that follows it."""
        decision = rollback.read(self._local.directory)
        if decision is not None and decision != self._decision:
            self.send_journal(until=decision.launch)
            for record in self.lacking([item for item in work.records if rollback.order_of(item) == decision.order]):
                self._send_checkpoint(record, work.cancelled)
            rollback.write(self.mirror.directory, decision)
        self._decision = decision
        sides.set_aside(self.mirror, self._undone)
        self._undone = []

    def _send_checkpoint(self, record: Record, cancelled: threading.Event) -> None:
        try:
            self.mirror.records = self.mirror.with_added(copy_checkpoint(record, self.mirror.directory, cancelled))
        except DamageError as error:
            self.damaged[identity(record)] = DamageError(str(error))
            if not isinstance(error, GoneError):
                log.warning("%s is not copied to the mirror. %s", record.name, error)

    def _send_output(self, name: str, original: Original, cancelled: threading.Event) -> None:
        folder = storage.join(self.mirror.directory, name)
        if name in self._orphans and outputs.holds_weights(folder):
            place = outputs.set_weights_aside(folder, commit.SET_ASIDE_FOLDER)
            log.warning("The weights in %s came from a checkpoint that is gone. They were moved to %s.", folder, place)
        self._orphans.discard(name)
        same = {file.digest: item.path + file.suffix for item in self.mirror.records for file in item.manifest.files}

        def place_weights(file: BinaryIO, path: str, digest: storage.Digest) -> None:
            if digest in same:
                storage.link(same[digest], path)
            else:
                check(file, storage.join(self._local.directory, name, storage.basename(path)), digest)
                copy_file(file, path, digest, cancelled)

        try:
            copy_output(original, folder, place_weights)
        except DamageError as error:
            log.warning("%s/ is not copied to the mirror. %s", name, error)
