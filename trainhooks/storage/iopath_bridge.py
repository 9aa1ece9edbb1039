"""Prefixes that the user registered with iopath's ``g_pathmgr``."""

from __future__ import annotations

import contextlib
import errno
import io
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

import xxhash
from iopath.common.file_io import PathHandler, g_pathmgr

from trainhooks.compat.file_systems import iopath_handlers
from trainhooks.errors import UsageError
from trainhooks.storage.backend import Kind, Sink, T, temporary_name
from trainhooks.storage.digest import CHUNK
from trainhooks.storage.paths import basename, join, parent, registered_prefix
from trainhooks.storage.retries import with_retries

_REDO_SUFFIX = ".trainhooks-redo"
# Room for any manifest or record. A larger file is vouched for by one of those, written after it.
_REDO_LIMIT = 1 << 20
_CHECKSUM_BYTES = 16


class IopathBackend:
    def __init__(self, prefix: str) -> None:
        self._prefix, self._handler = prefix, iopath_handlers()[prefix]

    def attempt(self, operation: Callable[[], T]) -> T:
        try:
            return with_retries(operation, self._prefix)
        except NotImplementedError as error:
            lacking = [name for name in ("_open", "_exists", "_ls", "_rm") if not self._has(name)]
            raise UsageError(
                f"{type(self._handler).__name__}, the handler for {self._prefix}, lacks an operation that is needed "
                f"here. Implement {', '.join(lacking) or 'reading and writing in _open'}."
            ) from error

    def kind(self, path: str) -> Kind | None:
        if self._has("_isdir"):
            if g_pathmgr.isdir(path):
                return "folder"
        elif self._has("_ls"):
            # Listing a file, or nothing, may raise anything.
            with contextlib.suppress(Exception):
                if self._list(path):
                    return "folder"
        if self._has("_exists") and not g_pathmgr.exists(path):
            return None
        if self._has("_isdir") and self._has("_exists"):
            return "file"
        try:
            self.open(path).close()
        except IsADirectoryError:
            return "folder"
        except FileNotFoundError:
            return None
        return "file"

    def names(self, folder: str) -> list[str]:
        return self._look(folder, self._list)

    def open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, self._look(path, lambda path: g_pathmgr.open(path, "rb")))

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[Sink]:
        # A handler cannot abandon an open file, so it gets the content only once that is complete.
        with tempfile.SpooledTemporaryFile(_REDO_LIMIT) as spool:
            yield spool
            small = spool.tell() <= _REDO_LIMIT
            spool.seek(0)
            if small and (not self._has("_mv") or g_pathmgr.exists(path)):
                # There is no atomic replace. A checked copy goes first, from which the next start mends a torn write.
                data = spool.read()
                _put(io.BytesIO(xxhash.xxh3_128_digest(data) + data), _redo_path(path))
                _put(io.BytesIO(data), path)
                g_pathmgr.rm(_redo_path(path))
            else:
                with self._staged(path) as target:
                    _put(cast(BinaryIO, spool), target)

    def link(self, source: str, destination: str) -> bool:
        if not self._has("_copy") or registered_prefix(source) != self._prefix:
            return False
        with self._staged(destination) as target:
            # Handlers report failure by their result.
            if g_pathmgr.copy(source, target, overwrite=True) is False:
                raise OSError(f"the handler could not copy {source}")
        return True

    def remove(self, path: str) -> None:
        if g_pathmgr.exists(path):
            g_pathmgr.rm(path)

    def make_folder(self, path: str) -> None:
        if self._has("_mkdirs"):
            g_pathmgr.mkdirs(path)

    def remove_folder(self, path: str) -> None:
        """iopath has no such operation."""

    def sync(self, folder: str) -> None:
        """iopath has no such operation."""

    def abort_uploads(self, folder: str) -> None:
        """Finish the small writes that were cut off."""
        for name in self._names_if_any(folder):
            if name.startswith(".") and name.endswith(_REDO_SUFFIX):
                path = join(folder, name[1:].removesuffix(_REDO_SUFFIX))
                with self.open(_redo_path(path)) as file:
                    checksum, data = file.read(_CHECKSUM_BYTES), file.read()
                if checksum == xxhash.xxh3_128_digest(data) and g_pathmgr.exists(path):
                    _put(io.BytesIO(data), path)
                g_pathmgr.rm(_redo_path(path))

    def _has(self, method: str) -> bool:
        return getattr(type(self._handler), method) is not getattr(PathHandler, method)

    def _list(self, folder: str) -> list[str]:
        # Handlers differ in whether they list names or whole paths, and may list the folder itself.
        entries = {entry.rstrip("/") for entry in g_pathmgr.ls(folder)} - {folder.rstrip("/"), ""}
        return list({basename(entry) for entry in entries})

    def _names_if_any(self, folder: str) -> list[str]:
        try:
            return self.names(folder)
        except FileNotFoundError:
            return []

    def _look(self, path: str, operation: Callable[[str], T]) -> T:
        """Handlers raise anything for a missing path. Only a listing above it that works tells that from an outage."""
        try:
            return operation(path)
        except (FileNotFoundError, NotImplementedError):
            raise
        except Exception:
            above = parent(path)
            if not self._has("_ls") or above == path or registered_prefix(above) != self._prefix:
                raise
            if basename(path) in self._names_if_any(above) or (self._has("_exists") and g_pathmgr.exists(path)):
                raise
        # Some stores list no folders. If the failure was a passing one, it has passed: the store has just answered.
        try:
            return operation(path)
        except Exception as error:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path) from error

    @contextlib.contextmanager
    def _staged(self, path: str) -> Iterator[str]:
        # A copy left by a write that failed would bring the old content back.
        self.remove(_redo_path(path))
        if not self._has("_mv"):
            yield path
            return
        temporary = temporary_name(path)
        try:
            yield temporary
            # iopath's mv refuses to replace a file.
            self.remove(path)
            if g_pathmgr.mv(temporary, path) is False:
                raise OSError(f"the handler could not move {temporary} into place")
        except BaseException:
            with contextlib.suppress(Exception):
                self.remove(temporary)
            raise


def _redo_path(path: str) -> str:
    return join(parent(path), f".{basename(path)}{_REDO_SUFFIX}")


def _put(source: BinaryIO, path: str) -> None:
    with g_pathmgr.open(path, "wb") as file:
        shutil.copyfileobj(source, file, CHUNK)
        try:
            descriptor = file.fileno()
        except (AttributeError, OSError):
            return
        file.flush()
        os.fsync(descriptor)
