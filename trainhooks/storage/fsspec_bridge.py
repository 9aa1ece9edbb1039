"""Object stores and every other fsspec scheme."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, cast

from trainhooks.compat.file_systems import without_scheme
from trainhooks.errors import UsageError
from trainhooks.storage.backend import Kind, Sink, T, temporary_name
from trainhooks.storage.paths import basename
from trainhooks.storage.retries import with_retries

_BLOCK = 32 << 20
# Azure may finish a copy after it has answered, and adlfs neither waits nor says how far it is.
_COPIES_LATE = ("abfs", "abfss", "az")


class FsspecBackend:
    def __init__(self, fs: Any, scheme: str) -> None:
        self._fs, self._scheme = fs, scheme

    def attempt(self, operation: Callable[[], T]) -> T:
        return with_retries(operation, self._scheme)

    def kind(self, path: str) -> Kind | None:
        # Not exists() or isdir(): they answer False when the server is down.
        try:
            return "folder" if self._fs.info(self._bare(path))["type"] == "directory" else "file"
        except (FileNotFoundError, NotADirectoryError):
            return None

    def names(self, folder: str) -> list[str]:
        entries = {entry.strip("/") for entry in self._fs.ls(self._bare(folder), detail=False)}
        return [basename(entry) for entry in entries - {self._bare(folder).strip("/")}]

    def open(self, path: str) -> BinaryIO:
        file = self._fs.open(path, "rb", cache_type="none")
        # memory:// hands every reader the same object, position and all.
        return io.BytesIO(file.getvalue()) if isinstance(file, io.BytesIO) else cast(BinaryIO, file)

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[Sink]:
        if not self._fs.async_impl:
            with self._staged(path) as target, self._fs.open(target, "wb") as file:
                yield file
            return
        # With autocommit, closing after an error would publish the part written so far.
        file = self._fs.open(path, "wb", autocommit=False, block_size=_BLOCK)
        try:
            # Only gcsfs's file for a zonal bucket has this.
            if hasattr(file, "finalize_on_close"):
                raise UsageError(
                    f"{path} is in a zonal bucket, where a file shows before it is whole and a failed write cannot "
                    "be taken back. Use a regional bucket."
                )
            yield file
            file.close()
            file.commit()
        except BaseException:
            with contextlib.suppress(Exception):
                file.discard()
            # Otherwise the file would upload its buffer when it is collected.
            with contextlib.suppress(AttributeError):
                file.closed = True
            raise

    def link(self, source: str, destination: str) -> bool:
        if not source.startswith(self._scheme + "://") or self._scheme in _COPIES_LATE:
            return False
        try:
            with self._staged(destination) as target:
                self._fs.cp_file(self._bare(source), target)
        except NotImplementedError:
            return False
        return True

    def remove(self, path: str) -> None:
        self._fs.rm_file(self._bare(path))

    def make_folder(self, path: str) -> None:
        # Object stores have no folders, and would create a bucket for a misspelt name.
        if not self._fs.async_impl:
            self._fs.makedirs(self._bare(path), exist_ok=True)

    def remove_folder(self, path: str) -> None:
        if not self._fs.async_impl and not self.names(path):
            self._fs.rmdir(self._bare(path))

    def sync(self, folder: str) -> None:
        """An acknowledged request is durable."""

    def abort_uploads(self, folder: str) -> None:
        """fsspec has no such operation."""

    def _bare(self, path: str) -> str:
        return without_scheme(self._fs, path)

    @contextlib.contextmanager
    def _staged(self, path: str) -> Iterator[str]:
        # fsspec's asynchronous file systems are its object stores, where an object appears whole.
        if self._fs.async_impl:
            yield self._bare(path)
            return
        temporary = temporary_name(path)
        try:
            yield self._bare(temporary)
            self._fs.mv(self._bare(temporary), self._bare(path))
        except BaseException:
            with contextlib.suppress(Exception):
                self.remove(temporary)
            raise
