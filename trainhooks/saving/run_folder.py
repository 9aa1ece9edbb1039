"""A run's folder as its saves need it: the checkpoints, the outputs, and the rules for both."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass

from trainhooks.folder import retention, roster
from trainhooks.folder.catalogue import Record
from trainhooks.folder.worth import Worth
from trainhooks.formats.manifest import Retention
from trainhooks.layouts.access import SharedFolders
from trainhooks.processors.processor import CheckpointProcessor
from trainhooks.ranks import Ranks
from trainhooks.saving.mirror import Mirror
from trainhooks.saving.publish import Publisher
from trainhooks.saving.store import Store
from trainhooks.saving.tidying import prune


@dataclass(frozen=True)
class RunFolder:
    """Its methods are collectives. Every rank has the ``mirror``, and only the leader's does anything."""

    processor: CheckpointProcessor
    store: Store
    publisher: Publisher
    folders: SharedFolders
    rules: Retention
    policy: retention.Policy | None
    mirror: Mirror | None

    def tidy(self, records: list[Record], ranks: Ranks) -> list[Record]:
        """Update the outputs, then prune, and return what is left."""

        def on_leader() -> set[str]:
            with self._apart_from_the_mirror():
                self.publisher.link(records)
                surplus = retention.surplus(records, self.rules, self.policy)
                if self.mirror is not None:
                    going = {record.path for record in surplus}
                    self.mirror.offer([record for record in records if record.path not in going], self.rules)
                    surplus = [record for record in surplus if record.path not in self.mirror.in_use]
                return prune(surplus, self.processor.remove_checkpoints)

        removed = ranks.on_leader(on_leader)
        return roster.without(records, removed)

    def complete(self, ranks: Ranks) -> None:
        """At the run's end: whole weights in every output, and all that is kept in the mirror."""
        with self._apart_from_the_mirror():
            self.publisher.complete(self.store.records, ranks)
        if self.mirror is not None:
            self.wait_for_mirror(Worth.PASSING, ranks)
            # What the mirror was still reading has been spared until now.
            self.store.records = self.tidy(self.store.records, ranks)

    def wait_for_mirror(self, least: Worth, ranks: Ranks) -> None:
        if (mirror := self.mirror) is not None:
            ranks.on_leader(lambda: mirror.wait(least))

    def _apart_from_the_mirror(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.mirror is None else self.mirror.lock
