"""Which ranks can reach a folder, and verified files for every rank whether or not it can."""

from __future__ import annotations

import contextlib
import errno
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import BinaryIO

from trainhooks import storage
from trainhooks.errors import DamageError, StorageError, TrainhooksError
from trainhooks.folder.catalogue import Record
from trainhooks.folder.verify import open_files
from trainhooks.formats.manifest import COPY, MANIFEST_SUFFIX, StoredFile
from trainhooks.ranks import Ranks
from trainhooks.storage.backend import TEMPORARY_SUFFIX


class SharedFolders:
    """Finds out once for each folder which ranks can write into the leader's.

    With ``may_relay``, the others send it their shards. That is slow, so it is done only for a run with a mirror.
    """

    def __init__(self, *, may_relay: bool = False) -> None:
        self.may_relay = may_relay
        self._known: dict[str, list[int]] = {}

    def cut_off(self, folder: str, ranks: Ranks) -> list[int]:
        """The ranks that cannot. A collective."""
        if ranks.world_size > 1 and folder not in self._known:
            probe = ranks.on_leader(lambda: _write_probe(folder))
            reaches = ranks.gather_all(ranks.is_leader or _can_write_beside(probe))
            ranks.on_leader(lambda: storage.remove(probe))
            self._known[folder] = [rank for rank, can in enumerate(reaches) if not can]
        return self._known.get(folder, [])


def _write_probe(folder: str) -> str:
    path = storage.join(folder, f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}")
    storage.make_folder(folder)
    storage.write_bytes(path, b"probe")
    return path


def _can_write_beside(probe: str) -> bool:
    with contextlib.suppress(TrainhooksError):
        if storage.kind(probe) == "file":
            storage.remove(_write_probe(storage.parent(probe)))
            return True
    return False


class Files:
    """A checkpoint's files. Each is verified as it is opened, and stays open until ``stack`` closes."""

    def __init__(self, record: Record, stack: contextlib.ExitStack) -> None:
        self.record = record
        # Files are opened on demand, after the caller may have handed its stack on.
        self._stack = stack.enter_context(contextlib.ExitStack())
        self._listed = {file.suffix: file for file in record.manifest.files}
        self._open: dict[str, BinaryIO] = {}
        self._rank: int | None = None

    def __getitem__(self, suffix: str) -> BinaryIO:
        if suffix not in self._listed:
            raise DamageError(f"{self.record.path + suffix} is needed, and the manifest does not list it.")
        try:
            self.check([self._listed[suffix]])
        except DamageError as error:
            if self._rank is None:
                raise
            raise _views_differ(self._rank, str(error)) from error
        return self._open[suffix]

    def check(self, wanted: Sequence[StoredFile]) -> None:
        if new := [file for file in wanted if file.suffix not in self._open]:
            self._open |= self._stack.enter_context(open_files(self.record, new))

    def check_everywhere(self, wanted_by: Callable[[int], Sequence[StoredFile]], ranks: Ranks, *, send: bool) -> None:
        """Give each rank the files that it wants. Damage in any of them raises here, on all ranks.

        Only the leader's view says that a file is damaged: one host's stale mount must not get a good checkpoint set
        aside. A rank that cannot read a good file is sent the leader's if ``send`` allows it, and fails otherwise.
        One that cannot see the checkpoint at all is then sent every file, since it may come to need any.
        """

        def is_cut_off() -> bool:
            return not (send or ranks.is_leader) and storage.kind(self.record.path + MANIFEST_SUFFIX) is None

        def check_own() -> str | None:
            try:
                self.check(() if ranks.rank in cut_off else wanted_by(ranks.rank))
            except (DamageError, StorageError) as error:
                if ranks.is_leader or (isinstance(error, StorageError) and not send):
                    raise
                return str(error)
            return None

        cut_off = {rank for rank, is_so in enumerate(ranks.gather_all(ranks.together(is_cut_off))) if is_so}
        problems = {
            rank: problem for rank, problem in enumerate(ranks.gather_all(ranks.together(check_own))) if problem
        }
        needing = range(ranks.world_size) if cut_off else problems
        lacking = list(dict.fromkeys(file for rank in needing for file in wanted_by(rank)))
        if lacking:
            ranks.on_leader(lambda: self.check(lacking))
        if problems and not send:
            raise _views_differ(*next(iter(problems.items())))
        own = lacking if ranks.rank in cut_off else wanted_by(ranks.rank) if ranks.rank in problems else ()
        for file in (file for file in lacking if file.role != COPY):
            end = ranks.together(partial(self._end_of_transfer, file, ranks.is_leader, file in own))
            ranks.copy_file(end, file.digest.size)
        # Between them the ranks have checked every file, so whatever fails from now on is this rank's own trouble.
        self._rank = ranks.rank

    def _end_of_transfer(self, file: StoredFile, sends: bool, receives: bool) -> BinaryIO | None:
        if receives:
            self._open[file.suffix] = self._stack.enter_context(storage.spool_file())
        return self._open[file.suffix] if sends or receives else None


def _views_differ(rank: int, problem: str) -> StorageError:
    return StorageError(
        errno.EIO, f"Rank {rank} cannot read a file that another rank finds whole. Check its mount. {problem}"
    )
