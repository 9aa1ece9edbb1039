"""The checkpoints in a folder while a run has it open: which there are, and which go."""

from __future__ import annotations

import contextlib
import copy
import logging
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from trainhooks import storage
from trainhooks.errors import DamageError, MissingFileError, StorageError, UsageError
from trainhooks.folder import commit, retention, roster
from trainhooks.folder.catalogue import Catalogue, Checkpoint, Damaged, Record, scan
from trainhooks.folder.locate import all_damaged, first_whole
from trainhooks.folder.ownership import is_made_by, without_other_runs
from trainhooks.folder.verify import verify
from trainhooks.formats.manifest import Manifest, Origin, Ranking
from trainhooks.layouts.reader import is_spread
from trainhooks.ranks import Ranks

log = logging.getLogger(__name__)

T = TypeVar("T")


class Store:
    """``records`` is the same on every rank, oldest first. Methods are collectives unless they say otherwise."""

    def __init__(self, directory: str, ranks: Ranks, stack: contextlib.ExitStack) -> None:
        """Lock the folder until ``stack`` closes, clear our debris, and find now what would fail a save later."""
        self.directory, self._ranks = directory, ranks
        self._lock = stack.enter_context(contextlib.ExitStack())
        token = ranks.on_leader(lambda: _take(directory, self._lock))
        if not ranks.is_leader:
            self._lock.enter_context(storage.sharing(directory, token))
        self.look_again()

    def look_again(self) -> None:
        self.records, self._unusable = self._ranks.on_leader(lambda: _open(self.directory))

    def alone(self) -> Store:
        """For the leader to work on by itself. This store must then ``look_again``. Local."""
        store = copy.copy(self)
        store._ranks = Ranks()  # noqa: SLF001
        return store

    @property
    def problems(self) -> list[str]:
        """What is wrong with the checkpoints whose manifests cannot be read."""
        listed = {record.path for record in self.records}
        return [item.problem for item in self._unusable if item.path not in listed]

    def stay_locked_until(self, done: Future[Any]) -> None:
        """For a thread that is stuck in the folder, and may yet wake. Local."""
        lock = self._lock.pop_all()
        done.add_done_callback(lambda _: lock.close())

    @property
    def is_used(self) -> bool:
        """Whether the run has saved anything of its own here."""
        inherited = {record.path for record in self.records if record.is_inherited}
        return any(item.path not in inherited for items in (self.records, self._unusable) for item in items)

    def check_other_disks(self) -> None:
        """Where the ranks share no disk, a run would start afresh if its leader had moved to another machine."""

        def check() -> None:
            if not self._ranks.is_leader and not all(item.is_inherited for item in scan(self.directory).records):
                raise UsageError(
                    f"{self.directory} has checkpoints on this rank's disk and none on the disk of rank "
                    f"{self._ranks.leader}, which loads them. Keep that rank on one machine, or use a shared disk."
                )

        self._ranks.together(check)

    def load_newest(self, load: Callable[[Checkpoint], T]) -> T:
        """``load`` the newest checkpoint that is whole. Only then are the damaged ones set aside."""
        known = self.problems
        own = [record for record in reversed(self.records) if not record.is_inherited]
        result = self.load_first(own, load, lambda errors: all_damaged(self.directory, [*known, *errors]))
        self.set_aside_unusable()
        return result

    def set_aside_unusable(self, prefix: str | None = None) -> None:
        """Those that the listing has shown to be damaged, or only the one at ``prefix``."""
        listed = {record.path: record for record in self.records}
        for item in [item for item in self._unusable if prefix in (None, item.path)]:
            self.set_aside(item.path, listed.get(item.path), item.problem)

    def load_first(
        self,
        candidates: Sequence[Record],
        load: Callable[[Checkpoint], T],
        none_whole: Callable[[list[DamageError]], DamageError],
    ) -> T:
        """If none is whole, nothing is moved: the next start would find an empty folder, and begin afresh."""
        whole = first_whole(candidates, lambda record: load(record.checkpoint), none_whole)
        for record, error in whole.damaged:
            self.set_aside(record.path, record, str(error))
        return whole.result

    def check_best(self, ranking: Ranking) -> None:
        """A damaged checkpoint must not stay the best, or every score below its own would go unsaved."""
        # The newest has just been loaded, and so verified.
        while (best := retention.best_records(self.records, ranking)) and best[0] is not self.records[-1]:
            try:
                self._verify(best[0])
            except DamageError as error:
                self.set_aside(best[0].path, best[0], str(error))
                continue
            except StorageError as error:
                log.warning("Could not check %s, the best by %s. %s", best[0].name, ranking.metric_key, error)
            return

    def check_all(self) -> None:
        """Set aside each checkpoint that is damaged."""
        for record in self.records:
            try:
                self._verify(record)
            except DamageError as error:
                self.set_aside(record.path, record, str(error))
        self._unusable = []

    def forget(self, gone: Sequence[Record]) -> None:
        """Drop these from the list, once their files have been moved. Local."""
        paths = {record.path for record in gone}
        self.records = [item for item in self.records if item.path not in paths]
        self._unusable = [item for item in self._unusable if item.path not in paths]

    def with_added(self, record: Record) -> list[Record]:
        """The records as they are once this one is committed. Local."""
        return roster.with_added(self.records, record)

    def saved_before_as(self, name: str, run: Origin) -> list[Manifest]:
        """The manifests of the checkpoints that a save under this name takes the place of, the newest first. Local."""
        if name not in roster.tally(self.records, "stem"):
            return []
        return [record.manifest for record in reversed(self.records) if record.stem == name and is_made_by(record, run)]

    def _verify(self, record: Record) -> None:
        ranks = self._ranks
        if is_spread(record):
            # Only the leader's view says that a file is damaged: another rank may have a disk of its own.
            with contextlib.suppress(DamageError, MissingFileError):
                ranks.together(lambda: verify(record, record.manifest.files[ranks.rank :: ranks.world_size]))
                return
        ranks.on_leader(lambda: verify(record))

    def set_aside(self, prefix: str, record: Record | None, problem: str) -> None:
        try:
            place = self._ranks.on_leader(partial(commit.set_aside, prefix, record))
        except StorageError as error:
            # Training on would replace or prune it, and damaged files are never deleted.
            raise StorageError(
                error.errno,
                f"{prefix} is damaged, and could not be set aside. {error} Mend that or move its files away, and run "
                f"again. {problem}",
            ) from error
        self.records = [item for item in self.records if item.path != prefix]
        self._unusable = [item for item in self._unusable if item.path != prefix]
        if self._ranks.is_leader:
            log.warning("%s is damaged, and was set aside in %s. %s", storage.basename(prefix), place, problem)


def _take(directory: str, stack: contextlib.ExitStack) -> str | None:
    if storage.kind(directory) == "file":
        raise UsageError(f"{directory} is a file, and a run needs a folder. To load it, pass it as resume_from.")
    storage.make_folder(directory)
    return stack.enter_context(storage.locked(directory))


def _open(directory: str) -> tuple[list[Record], list[Damaged]]:
    # Scanned before anything changes: a folder in a newer format is refused untouched.
    catalogue = scan(directory)
    storage.check_writable(directory)
    _make_path_durable(directory)
    for name in commit.recover(directory):
        log.warning("Cleared what was left of %s, whose save or removal was interrupted.", name)
    if storage.names(directory) != catalogue.entries:
        catalogue = scan(directory)
    _check_bare_pairs(catalogue)
    entries, records = set(catalogue.entries), without_other_runs(catalogue.records)
    if others := sorted({item.name for item in catalogue.records} - {item.name for item in records}):
        log.warning(
            "%s: these come from another run, and are neither used nor pruned: %s.", directory, ", ".join(others)
        )
    incomplete = [
        Damaged(record.path, f"{record.path} lacks one of its files.")
        for record in records
        if any(record.name + file.suffix.partition("/")[0] not in entries for file in record.manifest.files)
    ]
    return records, [*catalogue.damaged, *incomplete]


def _check_bare_pairs(catalogue: Catalogue) -> None:
    if not (bare := catalogue.bare_pairs()):
        return
    if not catalogue.records and not catalogue.damaged:
        raise UsageError(
            f"{catalogue.directory} holds checkpoints without manifests ({', '.join(bare[:5])}): another tool's, or "
            f"copies. Use a new run folder, with resume_from={storage.join(catalogue.directory, bare[-1])!r}."
        )
    log.warning("%s: these have no manifest, and are left alone: %s.", catalogue.directory, ", ".join(bare))


def _make_path_durable(directory: str) -> None:
    """Whoever made the folder, a launch script or a job that was then killed, may not have synced those above it."""
    while storage.is_local(directory) and directory != (directory := storage.parent(directory)):
        # Some are not ours to open.
        with contextlib.suppress(StorageError):
            storage.sync(directory)
