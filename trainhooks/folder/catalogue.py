"""Which checkpoints a folder holds, from their manifests."""

from __future__ import annotations

import errno
import functools
import logging
import operator
import os
import re
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from trainhooks import storage
from trainhooks.errors import DamageError, MissingFileError, StorageError
from trainhooks.formats import manifest as manifests
from trainhooks.formats.manifest import MANIFEST_SUFFIX, Manifest, Progress, StoredFile

log = logging.getLogger(__name__)

TRAINER_STATE_MARK = "_trainer_state."
# A checkpoint that is saved again under its name is first committed under the name plus this.
SPARE_SUFFIX = ".replacement"
CLAIM_SUFFIX = ".trainhooks-claim"
_SCANS = 10
_VARIANT = re.compile(rf"(-\d+)?({re.escape(SPARE_SUFFIX)})?$")


@dataclass(frozen=True)
class Checkpoint:
    """A committed checkpoint, as hooks, retention policies and ``list_checkpoints`` see it. It works as a path."""

    path: str
    """The prefix that its files share."""
    progress: Progress
    """The epochs, steps and batches that were completed."""
    metrics: Mapping[str, float] = field(hash=False)
    """The metrics of the step or the epoch that it was saved after."""
    reasons: tuple[str, ...]
    """Why it was saved, such as ``"every_steps"``, ``"best"`` or ``"preemption"``."""
    created: float
    """Seconds since 1970."""
    size: int
    """Bytes in its files."""
    is_finite: bool
    """Whether the model holds no NaN, and no infinity outside its buffers."""
    is_epoch_end: bool
    """Whether it was saved at the end of an epoch."""
    is_pinned: bool
    """Whether it is kept whatever the retention rules say."""

    @property
    def name(self) -> str:
        """The last part of ``path``, such as ``epoch_3``."""
        return storage.basename(self.path)

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"Checkpoint({self.path!r}, {self.progress})"

    @functools.cached_property
    def _step_key(self) -> str:
        epoch = self.progress.epoch - 1 if self.is_epoch_end else self.progress.epoch
        return f"{self.progress.step} {epoch}" if self.reasons else repr(self.created)


# The save at an epoch's last step and the one at that epoch's end have the same key. A save by hand, which has no
# reasons, may have any counters, so only a copy of it shares its key.
step_key: Callable[[Checkpoint], str] = operator.attrgetter("_step_key")


@dataclass(frozen=True)
class Record:
    """A checkpoint as the library handles it: where it lies, and all that its manifest says."""

    path: str
    manifest: Manifest

    @functools.cached_property
    def name(self) -> str:
        return storage.basename(self.path)

    @functools.cached_property
    def checkpoint(self) -> Checkpoint:
        """What users are shown."""
        manifest = self.manifest
        return Checkpoint(
            self.path,
            manifest.progress,
            dict(manifest.metrics),
            manifest.reasons,
            created=manifest.created_ns / 1e9,
            size=sum(file.digest.size for file in manifest.files),
            is_finite=manifest.finite,
            is_epoch_end=manifest.epoch_end,
            is_pinned=manifest.pinned,
        )

    @functools.cached_property
    def maker(self) -> str | None:
        """The id of the run that saved it under this very name, if its manifest says so."""
        origin = self.manifest.origin
        return origin.run if self.name.removesuffix(SPARE_SUFFIX) == origin.name else None

    @functools.cached_property
    def is_inherited(self) -> bool:
        """Whether it is one of the best of the run's parent. It ranks, and counts for nothing else."""
        return self.manifest.origin.inherited is not None

    @property
    def stem(self) -> str:
        """Its name without what a run adds if that name is taken, or is being saved again."""
        return _VARIANT.sub("", self.name, 1)

    @property
    def step_key(self) -> str:
        return step_key(self.checkpoint)

    def files(self, *roles: str) -> list[StoredFile]:
        return [file for file in self.manifest.files if file.role in roles]


@dataclass(frozen=True)
class Damaged:
    path: str
    problem: str


@dataclass(frozen=True)
class Catalogue:
    """A folder's checkpoints, oldest first; those whose manifest is damaged; and all its entries."""

    directory: str
    records: list[Record]
    damaged: list[Damaged]
    entries: list[str]

    def bare_pairs(self) -> list[str]:
        """The names of pairs that have no manifest: another tool's, or copies."""
        known = {storage.basename(item.path) for items in (self.records, self.damaged) for item in items}
        bare = _pair_names(self.entries) - known - set(claimed_names(self.entries))
        entries = [entry for entry in self.entries if entry.rpartition(TRAINER_STATE_MARK)[0] in bare]
        # Some stores go on listing the folders of a sharded checkpoint after its files are gone.
        paths = {entry: storage.join(self.directory, entry) for entry in entries}
        held = [entry for entry, path in paths.items() if storage.kind(path) == "file" or storage.names(path)]
        return sorted(_pair_names(held))


def list_checkpoints(directory: str | os.PathLike[str]) -> list[Checkpoint]:
    """The checkpoints in a run folder, oldest first. Only manifests are read."""
    catalogue = scan(storage.resolve(directory))
    for damaged in catalogue.damaged:
        log.warning("Not listed: %s", damaged.problem)
    return [record.checkpoint for record in catalogue.records]


def age_order(record: Record) -> tuple[int, int, int, int, str]:
    progress = record.manifest.progress
    return progress.step, progress.epoch, progress.batch, record.manifest.created_ns, record.path


def read_record(prefix: str, *, paired: bool = False) -> Record | None:
    """The checkpoint at ``prefix``, or None if the JSON file there is someone else's.

    ``paired`` says that a trainer-state file lies beside it, which gives away a manifest damaged past recognition.
    """
    path = prefix + MANIFEST_SUFFIX
    data = storage.read_bytes(path, manifests.MAX_BYTES + 1)
    if not manifests.looks_like_manifest(data) and (not paired or isinstance(manifests.parse_json(data), (dict, list))):
        return None
    return Record(prefix, manifests.decode(data, path))


def scan(directory: str) -> Catalogue:
    # A live job may commit one checkpoint and prune another between our listing and our reads.
    entries = None
    for _ in range(_SCANS):
        catalogue, complete = _scan_once(directory)
        # A name that stays listed and cannot be opened is a dangling link.
        if complete or (catalogue.entries == entries and storage.names(directory) == entries):
            return catalogue
        entries = catalogue.entries
    raise StorageError(errno.EAGAIN, f"{directory} kept changing while it was listed. Try again.")


def claimed_names(entries: Collection[str]) -> list[str]:
    """The checkpoints whose save or removal is under way, or was interrupted."""
    names = [entry[1:].removesuffix(CLAIM_SUFFIX) for entry in entries if entry.endswith(CLAIM_SUFFIX)]
    return [name for name in names if f".{name}{CLAIM_SUFFIX}" in entries and is_checkpoint_name(name)]


def is_checkpoint_name(name: str) -> bool:
    return storage.is_plain_name(name) and not name.startswith(".")


def _scan_once(directory: str) -> tuple[Catalogue, bool]:
    entries = storage.names(directory)
    pairs = _pair_names(entries)

    def read(name: str) -> Record | Damaged | MissingFileError | None:
        prefix = storage.join(directory, name)
        try:
            return read_record(prefix, paired=name in pairs)
        except DamageError as error:
            return Damaged(prefix, str(error))
        except MissingFileError as error:
            return error
        except OSError:
            if name not in pairs and storage.kind(prefix + MANIFEST_SUFFIX) == "folder":
                return None
            raise

    names = [
        entry.removesuffix(MANIFEST_SUFFIX)
        for entry in entries
        if entry.endswith(MANIFEST_SUFFIX) and not entry.startswith(".")
    ]
    if storage.is_local(directory):
        found = [read(name) for name in names]
    else:
        with ThreadPoolExecutor(16) as pool:
            found = list(pool.map(read, names))
    records = sorted((item for item in found if isinstance(item, Record)), key=age_order)
    damaged = [item for item in found if isinstance(item, Damaged)]
    return Catalogue(directory, records, damaged, entries), not any(
        isinstance(item, MissingFileError) for item in found
    )


def _pair_names(entries: Collection[str]) -> set[str]:
    return {
        entry.rpartition(TRAINER_STATE_MARK)[0]
        for entry in entries
        if TRAINER_STATE_MARK in entry and not entry.startswith(".")
    }
