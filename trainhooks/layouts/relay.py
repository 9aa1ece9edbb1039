"""Ranks that cannot reach the leader's folder write to a disk of their own, and hand their files on."""

from __future__ import annotations

import contextlib
import errno
import shutil
from collections.abc import Iterator, Sequence
from functools import partial
from typing import BinaryIO

from trainhooks import storage
from trainhooks.errors import StorageError
from trainhooks.formats.manifest import StoredFile
from trainhooks.layouts.snapshot import Snapshot
from trainhooks.storage.backend import TEMPORARY_SUFFIX


@contextlib.contextmanager
def stopover(prefix: str, rank: int, suffixes: Sequence[str]) -> Iterator[str]:
    """A prefix on this rank's disk to write at, in place of ``prefix``. It replaces what a crash left there."""
    folder = storage.join(storage.parent(prefix), f".rank_{rank}{TEMPORARY_SUFFIX}")
    own = storage.join(folder, storage.basename(prefix))
    shutil.rmtree(folder, ignore_errors=True)
    try:
        for parent in {storage.parent(own + suffix) for suffix in suffixes}:
            storage.make_folder(parent)
        yield own
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def hand_on(snapshot: Snapshot, senders: Sequence[int], files: Sequence[StoredFile], prefix: str) -> None:
    """A collective. On each of ``senders``, ``files`` lie at ``prefix``; on the leader they are put there."""
    ranks = snapshot.ranks

    def move(sender: int, stored: StoredFile) -> None:
        path, size = prefix + stored.suffix, stored.digest.size
        if not ranks.is_leader:
            with storage.open_file(path) if ranks.rank == sender else contextlib.nullcontext() as file:
                ranks.collect_file(file, size, sender)
            return

        def receive(file: BinaryIO) -> None:
            ranks.collect_file(file, size, sender)

        if storage.write(path, receive, snapshot.cancelled) != stored.digest:
            raise StorageError(errno.EIO, f"{path} was damaged on its way from rank {sender}. Check that rank's disk.")

    for sender, listed in enumerate(ranks.gather_all(files if ranks.rank in senders else ())):
        for stored in listed:
            ranks.together(partial(move, sender, stored))
