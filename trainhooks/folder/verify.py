"""Check a checkpoint's files against its manifest before anything reads them."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import BinaryIO

from trainhooks import storage
from trainhooks.errors import DamageError, MissingFileError, StorageError
from trainhooks.folder.catalogue import Record, read_record
from trainhooks.formats.manifest import COPY, StoredFile

_THREADS = 8


@contextlib.contextmanager
def open_files(record: Record, wanted: Sequence[StoredFile]) -> Iterator[dict[str, BinaryIO]]:
    """These files by suffix, checked and still open, so that what is read is what was checked."""
    with contextlib.ExitStack() as stack:

        def open_one(stored: StoredFile) -> BinaryIO | None:
            path = record.path + stored.suffix
            try:
                file = stack.enter_context(storage.open_file(path))
            except MissingFileError as error:
                if stored.role == COPY:
                    return None
                raise DamageError(f"{path} is missing.") from error
            check(file, path, stored.digest)
            return file

        try:
            with ThreadPoolExecutor(_THREADS) as pool:
                files = list(pool.map(open_one, wanted))
        except DamageError:
            _rule_out_a_live_writer(record)
            raise
        yield {stored.suffix: file for stored, file in zip(wanted, files, strict=True) if file is not None}


def verify(record: Record, wanted: Sequence[StoredFile] | None = None) -> None:
    """Check these files, or all, a few at a time: a sharded checkpoint may have more than a process can hold open."""
    files = record.manifest.files if wanted is None else wanted
    for start in range(0, len(files), _THREADS):
        with open_files(record, files[start : start + _THREADS]):
            pass


def check(file: BinaryIO, path: str, expected: storage.Digest) -> None:
    try:
        size = os.fstat(file.fileno()).st_size
    except OSError as error:
        raise StorageError(error.errno, f"Cannot read {path}: {error.strerror}.") from error
    if size != expected.size:
        raise DamageError(f"{path} has {size} bytes, not the {expected.size} written: it is cut off or another file.")
    if storage.checksum(file, path) != expected:
        raise DamageError(f"{path} fails its checksum: it is damaged, or belongs to another checkpoint.")


def _rule_out_a_live_writer(record: Record) -> None:
    with contextlib.suppress(MissingFileError):
        current = read_record(record.path)
        if current is not None and current.manifest.files == record.manifest.files:
            return
    raise MissingFileError(errno.ENOENT, f"{record.path} was removed or replaced while it was read. Try again.")
