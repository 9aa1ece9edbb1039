"""Create, replace and remove checkpoints so that a crash at any point is safe. docs/guarantees.md has the argument.

A checkpoint exists when its manifest does. Before any of its files is touched, a claim that lists them is made durable;
files without a manifest are debris only where a claim lists them.
"""

from __future__ import annotations

import contextlib
import errno
import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from trainhooks import storage
from trainhooks.errors import DamageError, MissingFileError, StorageError, UsageError
from trainhooks.folder.catalogue import (
    CLAIM_SUFFIX,
    SPARE_SUFFIX,
    TRAINER_STATE_MARK,
    Record,
    claimed_names,
    is_checkpoint_name,
    read_record,
)
from trainhooks.folder.ownership import is_made_by
from trainhooks.folder.verify import verify
from trainhooks.formats import manifest as manifests
from trainhooks.formats.manifest import MANIFEST_SUFFIX, Manifest, Origin
from trainhooks.storage.local import is_symlink

log = logging.getLogger(__name__)

DAMAGED_FOLDER = "damaged"
SET_ASIDE_FOLDER = "set_aside"


class NameTakenError(UsageError):
    """Files that are not ours to replace have the names that a checkpoint needs."""


def commit(
    prefix: str, suffixes: Sequence[str], write_files: Callable[[str], Manifest], run: Origin | None = None
) -> Record:
    """Have ``write_files`` write these files at the prefix that it is given, and make them the checkpoint.

    A save by a ``run`` replaces only a checkpoint of that run. A save by hand replaces any.
    """
    storage.confirm_held(storage.parent(prefix))
    storage.make_folder(storage.parent(prefix))
    try:
        old = settle(prefix)
    except DamageError as error:
        raise NameTakenError(f"{error} It is not replaced: move it away, or save under another name.") from error
    if old is not None and run is not None and not is_made_by(old, run):
        raise NameTakenError(f"{prefix} is a checkpoint that this run did not make, so it is not replaced.")
    _refuse_foreign_files(prefix, suffixes, old)
    if old is None:
        return _create(prefix, suffixes, write_files)
    # Nothing is overwritten in place: the old checkpoint stays until the new one exists under a spare name.
    _refuse_foreign_files(prefix + SPARE_SUFFIX, suffixes, None)
    return _take_name(_create(prefix + SPARE_SUFFIX, suffixes, write_files), old, prefix)


def settle(prefix: str) -> Record | None:
    """Finish or undo whatever was interrupted under this name, and return the checkpoint that then has it."""
    _settle_claim(prefix)
    _settle_claim(prefix + SPARE_SUFFIX)
    _finish_replacing(prefix)
    return _existing(prefix)


def remove(record: Record) -> None:
    suffixes = _suffixes(record)
    _claim(record.path, suffixes)
    _discard(record.path, suffixes)


def set_aside(prefix: str, record: Record | None, under: str = DAMAGED_FOLDER) -> str:
    """Move a checkpoint to a folder of its own, which is returned. Without a manifest, pass None."""
    suffixes = _suffixes(record) if record else _pair_suffixes(prefix)
    place = copy_aside(prefix, (*suffixes, MANIFEST_SUFFIX), under)
    _claim(prefix, suffixes)
    _discard(prefix, suffixes)
    return place


def copy_aside(prefix: str, suffixes: Sequence[str], under: str = DAMAGED_FOLDER) -> str:
    """Link those of the files that exist into a new folder below ``under``, durably, and return that folder."""
    directory, name = storage.parent(prefix), storage.basename(prefix)
    target = storage.join(directory, under, f"{name}-{time.time_ns()}", name)
    present = [suffix for suffix in suffixes if storage.kind(prefix + suffix) == "file"]
    for folder in _folders(target, present):
        storage.make_folder(folder)
    for suffix in present:
        storage.link(prefix + suffix, target + suffix)
    for folder in _folders(target, present):
        storage.sync(folder)
    return storage.parent(target)


def recover(directory: str) -> list[str]:
    """Clear our own debris, and return the names of the unfinished checkpoints among it. Needs the folder's lock."""
    storage.clear_temporaries(directory)
    # What a killed job committed may not have been synced yet, and we are about to rely on it.
    storage.sync(directory)
    entries = storage.names(directory)
    cleared = []
    for name in claimed_names(entries):
        with _if_possible(f"clear what is left of {name}"):
            cleared += [name] if _settle_claim(storage.join(directory, name)) else []
    for entry in entries:
        if (name := entry.removesuffix(SPARE_SUFFIX + MANIFEST_SUFFIX)) != entry and is_checkpoint_name(name):
            # A damaged one is left for the search for a good checkpoint, which sets it aside.
            with contextlib.suppress(DamageError), _if_possible(f"give {name}{SPARE_SUFFIX} its name"):
                _settle_claim(storage.join(directory, name))
                _finish_replacing(storage.join(directory, name))
    for name in {DAMAGED_FOLDER, SET_ASIDE_FOLDER}.intersection(entries):
        with _if_possible(f"clear the temporary files in {name}/"):
            _clear_temporaries_below(storage.join(directory, name), depth=2)
    return cleared


@contextlib.contextmanager
def _if_possible(action: str) -> Iterator[None]:
    """For tidying, which no checkpoint's safety depends on."""
    try:
        yield
    except (StorageError, NameTakenError) as error:
        log.warning("Could not %s, and will try again at the next start. %s", action, error)


def _clear_temporaries_below(folder: str, depth: int) -> None:
    if storage.kind(folder) == "folder" and not is_symlink(folder):
        storage.clear_temporaries(folder)
        for name in storage.names(folder) if depth else ():
            _clear_temporaries_below(storage.join(folder, name), depth - 1)


def _create(prefix: str, suffixes: Sequence[str], write_files: Callable[[str], Manifest]) -> Record:
    try:
        _claim(prefix, suffixes)
        for folder in _folders(prefix, suffixes)[1:]:
            storage.make_folder(folder)
        manifest = write_files(prefix)
        # The files' names must be durable before the manifest that vouches for them can be.
        for folder in _folders(prefix, suffixes):
            storage.sync(folder)
        storage.confirm_held(storage.parent(prefix))
        storage.write_bytes(prefix + MANIFEST_SUFFIX, manifests.encode(manifest))
        # This is the commit. Only now may the save be reported, and older checkpoints pruned.
        storage.sync(storage.parent(prefix))
    except (Exception, KeyboardInterrupt):
        with contextlib.suppress(StorageError):
            _discard(prefix, suffixes)
        raise
    # A claim left beside a manifest is harmless, and the next start drops it.
    with contextlib.suppress(StorageError):
        storage.remove(_claim_path(prefix))
    return Record(prefix, manifest)


def _take_name(spare: Record, old: Record | None, prefix: str) -> Record:
    def link_files(target: str) -> Manifest:
        for suffix in _suffixes(spare):
            storage.link(spare.path + suffix, target + suffix)
        return spare.manifest

    if old is not None:
        remove(old)
    record = _create(prefix, _suffixes(spare), link_files)
    with _if_possible(f"remove {spare.name}"):
        remove(spare)
    return record


def _finish_replacing(prefix: str) -> None:
    if (spare := _existing(prefix + SPARE_SUFFIX)) is not None:
        # The old checkpoint gives way only to one that is known to be whole.
        verify(spare)
        old = _existing(prefix)
        _refuse_foreign_files(prefix, _suffixes(spare), old)
        _take_name(spare, old, prefix)


def _claim(prefix: str, suffixes: Sequence[str]) -> None:
    storage.confirm_held(storage.parent(prefix))
    try:
        storage.write_bytes(_claim_path(prefix), json.dumps(list(suffixes)).encode())
    except StorageError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or storage.kind(prefix + MANIFEST_SUFFIX) is None:
            raise
        # Removal must work on a full disk. The manifest lists the same files, and a link to it takes no space.
        storage.link(prefix + MANIFEST_SUFFIX, _claim_path(prefix))
    storage.sync(storage.parent(prefix))


def _discard(prefix: str, suffixes: Sequence[str]) -> None:
    """Remove a claimed checkpoint, or as much of it as there is."""
    directory, *subfolders = _folders(prefix, suffixes)
    # After a takeover, these names may be those of the other job's checkpoint.
    storage.confirm_held(directory)
    # The manifest goes first, so that a crash leaves debris and never a torn checkpoint.
    storage.remove(prefix + MANIFEST_SUFFIX)
    storage.sync(directory)
    # What lies behind a symbolic link is outside the folder, so only the link goes.
    for folder in filter(is_symlink, subfolders):
        storage.remove(folder)
    for suffix in suffixes:
        storage.remove(prefix + suffix)
    for folder in subfolders:
        storage.clear_temporaries(folder)
        storage.remove_folder(folder)
    # The claim goes last, or files that outlived it would pass for someone else's.
    storage.sync(directory)
    storage.remove(_claim_path(prefix))


def _settle_claim(prefix: str) -> bool:
    """Act on a claim that a crash left, if there is one. True if it covered an unfinished checkpoint."""
    path = _claim_path(prefix)
    try:
        suffixes = _claimed_suffixes(storage.read_bytes(path, manifests.MAX_BYTES))
    except MissingFileError:
        return False
    if not suffixes or storage.kind(prefix + MANIFEST_SUFFIX) is not None:
        storage.remove(path)
        return False
    _discard(prefix, suffixes)
    return True


def _claimed_suffixes(claim: bytes) -> list[str]:
    """A claim is a list of suffixes, or a manifest. One that is unreadable claims nothing."""
    if manifests.looks_like_manifest(claim):
        with contextlib.suppress(DamageError):
            return [file.suffix for file in manifests.decode(claim, "A claim").files]
    suffixes = manifests.parse_json(claim)
    return suffixes if isinstance(suffixes, list) and all(map(manifests.is_safe_suffix, suffixes)) else []


def _existing(prefix: str) -> Record | None:
    try:
        return read_record(prefix)
    except MissingFileError:
        return None


def _refuse_foreign_files(prefix: str, suffixes: Sequence[str], old: Record | None) -> None:
    ours = _entries((*_suffixes(old), MANIFEST_SUFFIX)) if old else set()
    for suffix in sorted(_entries((*suffixes, MANIFEST_SUFFIX)) - ours):
        # Stores without folder removal leave our own folders behind, empty.
        kind = storage.kind(prefix + suffix)
        if kind == "file" or (kind == "folder" and storage.names(prefix + suffix)):
            raise NameTakenError(
                f"{prefix + suffix} exists, and no manifest says that trainhooks wrote it. "
                "Move it away, or save under another name."
            )


def _pair_suffixes(prefix: str) -> list[str]:
    """The files that a checkpoint with an unreadable manifest had, as far as their names tell."""
    directory, name = storage.parent(prefix), storage.basename(prefix)
    found = []
    for suffix in (entry.removeprefix(name) for entry in storage.names(directory) if entry.startswith(name)):
        is_trainer_state = suffix.startswith(TRAINER_STATE_MARK) and suffix.count(".") == 1
        if is_trainer_state or suffix in (".pth", ".safetensors", ".distcp"):
            is_folder = storage.kind(prefix + suffix) == "folder"
            found += [f"{suffix}/{part}" for part in storage.names(prefix + suffix)] if is_folder else [suffix]
    return found


def _suffixes(record: Record) -> list[str]:
    return [file.suffix for file in record.manifest.files]


def _entries(suffixes: Iterable[str]) -> set[str]:
    return {suffix.partition("/")[0] for suffix in suffixes}


def _folders(prefix: str, suffixes: Iterable[str]) -> list[str]:
    """The checkpoint's folder, then any folders of its own."""
    return [storage.parent(prefix), *sorted({storage.parent(prefix + suffix) for suffix in suffixes if "/" in suffix})]


def _claim_path(prefix: str) -> str:
    return storage.join(storage.parent(prefix), f".{storage.basename(prefix)}{CLAIM_SUFFIX}")
