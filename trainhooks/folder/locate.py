"""From a path that a user typed to the checkpoints that it may mean."""

from __future__ import annotations

import errno
import logging
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from trainhooks import storage
from trainhooks.errors import DamageError, MissingFileError
from trainhooks.folder.catalogue import SPARE_SUFFIX, TRAINER_STATE_MARK, Checkpoint, Record, read_record, scan
from trainhooks.folder.outputs import output_source
from trainhooks.folder.ownership import without_other_runs
from trainhooks.formats.manifest import MANIFEST_SUFFIX

log = logging.getLogger(__name__)

T = TypeVar("T")


def locate(path: str) -> list[Record]:
    """The checkpoint named by its prefix, either file or its manifest; or those of a run folder, newest first.

    Empty if the path is none of ours.
    """
    if (named := _named(path)) is not None:
        return [named]
    if storage.kind(path) != "folder":
        return []
    catalogue = scan(path)
    if catalogue.damaged and not catalogue.records:
        raise all_damaged(path, [damaged.problem for damaged in catalogue.damaged])
    for damaged in catalogue.damaged:
        log.warning("Passing over a damaged checkpoint: %s", damaged.problem)
    return without_other_runs(catalogue.records)[::-1]


def locate_with_outputs(path: str) -> list[Record]:
    """As ``locate``, but ``output`` and ``output_best`` stand for the checkpoints that they were made from."""
    found = locate(path)
    if found or storage.kind(path) != "folder" or (name := output_source(path)) is None:
        return found
    return locate(storage.join(storage.parent(path), name))


def locate_one(source: str | os.PathLike[str], *, folders: bool) -> Record:
    """The checkpoint that ``source`` names. With ``folders``, a run folder names its newest."""
    path = storage.resolve(source)
    if isinstance(source, Checkpoint):
        found = read_record(path, paired=True)
    else:
        found = next(iter(locate(path)), None) if folders else _named(path)
    if found is None:
        raise MissingFileError(errno.ENOENT, f"{path} names no checkpoint that has a manifest. Check the path.")
    return found


@dataclass(frozen=True)
class Whole(Generic[T]):
    """The first candidate that was whole, what was read from it, and the damage in those before it."""

    record: Record
    result: T
    damaged: list[tuple[Record, DamageError]]


def first_whole(
    candidates: Sequence[Record], read: Callable[[Record], T], none_whole: Callable[[list[DamageError]], DamageError]
) -> Whole[T]:
    """Try each in turn. Only damage moves on to the next: a failed read says nothing about a checkpoint."""
    damaged: list[tuple[Record, DamageError]] = []
    for record in candidates:
        try:
            return Whole(record, read(record), damaged)
        except DamageError as error:
            # Without its traceback, whose frames would hold on to all that was read.
            damaged.append((record, DamageError(str(error))))
    raise none_whole([error for _, error in damaged])


def read_newest_whole(path: str, candidates: Sequence[Record], read: Callable[[Record], T]) -> Whole[T]:
    """``first_whole`` for a reader that changes nothing in the folder, and so only warns of the damage."""
    whole = first_whole(candidates, read, lambda errors: errors[0] if len(errors) == 1 else all_damaged(path, errors))
    for _, error in whole.damaged:
        log.warning("Passing over a damaged checkpoint for %s: %s", whole.record.name, error)
    return whole


def all_damaged(directory: str, problems: Sequence[object]) -> DamageError:
    return DamageError(
        f"Every checkpoint in {directory} is damaged, and none was changed:\n  "
        + "\n  ".join(map(str, problems))
        + "\nRestore one from a copy, or use another folder to start afresh."
    )


def _named(path: str) -> Record | None:
    folder, name = storage.parent(path), storage.basename(path)
    # Dots in a prefix are no extension, so each cut is tried and the manifest decides.
    for cut in dict.fromkeys((len(name), name.rfind(TRAINER_STATE_MARK), *_separators(name))):
        if cut <= 0:
            continue
        prefix, suffix = storage.join(folder, name[:cut]), name[cut:]
        record = _at(prefix)
        if record is not None:
            suffixes = {file.suffix.partition("/")[0] for file in record.manifest.files}
            if suffix in ("", MANIFEST_SUFFIX, *suffixes):
                return record
    return None


def _separators(name: str) -> list[int]:
    """Where a suffix may start: at the last two dots."""
    last = name.rfind(".")
    return [last, name.rfind(".", 0, max(last, 0))]


def _at(prefix: str) -> Record | None:
    # A committed replacement is newer than the checkpoint whose name it is about to take.
    for candidate in (prefix + SPARE_SUFFIX, prefix):
        if storage.kind(candidate + MANIFEST_SUFFIX) != "file":
            continue
        paired = any(storage.kind(candidate + TRAINER_STATE_MARK + ending) for ending in ("pth", "distcp"))
        try:
            return read_record(candidate, paired=paired)
        except MissingFileError:
            continue
    return None
