"""Durable files on a local or mounted file system."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import stat
from collections.abc import Callable, Iterator
from typing import BinaryIO

from trainhooks.storage.backend import Kind, Sink, T, temporary_name
from trainhooks.storage.direct import DirectWriter
from trainhooks.storage.paths import is_local


class LocalBackend:
    def attempt(self, operation: Callable[[], T]) -> T:
        return operation()

    def kind(self, path: str) -> Kind | None:
        try:
            return "folder" if stat.S_ISDIR(os.stat(path).st_mode) else "file"
        except OSError as error:
            # A name that is too long for the file system, as a long one with a suffix may be, names nothing.
            if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG):
                return None
            raise

    def names(self, folder: str) -> list[str]:
        return os.listdir(folder)

    def open(self, path: str) -> BinaryIO:
        if stat.S_ISFIFO(os.stat(path).st_mode):
            # Opening one would wait for a writer.
            raise OSError(errno.EINVAL, "it is a pipe, not a file")
        return open(path, "rb")

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[Sink]:
        with _staged(path) as temporary:
            descriptor = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
            with contextlib.ExitStack() as stack:
                stack.callback(os.close, descriptor)
                writer = DirectWriter(descriptor)
                stack.callback(writer.stop)
                yield writer
                writer.finish()
                # Data first, so that the name never points at bytes that a power cut can take.
                os.fsync(descriptor)
                _flush_drive(descriptor)
            os.replace(temporary, path)

    def link(self, source: str, destination: str) -> bool:
        with _staged(destination) as temporary:
            try:
                # Linux would link a symbolic link itself, and a relative one leads nowhere from another folder.
                os.link(os.path.realpath(source), temporary)
            except OSError:
                # File systems refuse links with many codes. A real fault shows again in the copy.
                return False
            os.replace(temporary, destination)
        return True

    def remove(self, path: str) -> None:
        os.unlink(path)

    def make_folder(self, path: str) -> None:
        if self.kind(path) == "folder":
            return
        above = os.path.dirname(os.path.abspath(path))
        self.make_folder(above)
        os.makedirs(path, exist_ok=True)
        self.sync(above)

    def remove_folder(self, path: str) -> None:
        try:
            os.rmdir(path)
        except OSError as error:
            if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
                raise

    def sync(self, folder: str) -> None:
        descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
            _flush_drive(descriptor)
        except OSError as error:
            # Some network and FUSE mounts have no folder sync; their servers order the entries.
            if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
                raise
        finally:
            os.close(descriptor)

    def abort_uploads(self, folder: str) -> None:
        """Nothing is hidden here: temporary files show in listings."""


def write_from(path: str, content: bytes, start: int, *, durable: bool) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        # By position and not by appending, so that a write which failed halfway can be made again.
        start = min(start, os.fstat(descriptor).st_size)
        while start < len(content):
            start += os.pwrite(descriptor, memoryview(content)[start:], start)
        if durable:
            os.fsync(descriptor)
            _flush_drive(descriptor)
    finally:
        os.close(descriptor)


def is_symlink(path: str) -> bool:
    return is_local(path) and os.path.islink(path)


def _flush_drive(descriptor: int) -> None:
    """On macOS, ``fsync`` leaves the data in the drive's own cache."""
    if (command := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, command)
        except OSError as error:
            # Network file systems have no drive to ask.
            if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOTTY):
                raise


@contextlib.contextmanager
def _staged(path: str) -> Iterator[str]:
    temporary = temporary_name(path)
    try:
        yield temporary
    finally:
        # Also after a rename: between two links to one file it does nothing.
        with contextlib.suppress(OSError):
            os.unlink(temporary)
