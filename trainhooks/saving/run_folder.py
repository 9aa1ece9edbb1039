"""A run's folder as its saves need it: the checkpoints, the outputs, and the rules for both."""

from __future__ import annotations

from dataclasses import dataclass

from trainhooks.folder import retention
from trainhooks.folder.catalogue import Record
from trainhooks.formats.manifest import Retention
from trainhooks.layouts.access import SharedFolders
from trainhooks.processors.processor import CheckpointProcessor
from trainhooks.ranks import Ranks
from trainhooks.saving.publish import Publisher
from trainhooks.saving.store import Store
from trainhooks.saving.tidying import prune


@dataclass(frozen=True)
class RunFolder:
    processor: CheckpointProcessor
    store: Store
    publisher: Publisher
    folders: SharedFolders
    rules: Retention
    policy: retention.Policy | None

    def tidy(self, records: list[Record], ranks: Ranks) -> list[Record]:
        """Update the outputs, then prune, and return what is left. A collective."""

        def on_leader() -> set[str]:
            self.publisher.link(records)
            return prune(retention.surplus(records, self.rules, self.policy), self.processor.remove_checkpoints)

        removed = ranks.on_leader(on_leader)
        return [record for record in records if record.path not in removed]
