"""File operations on any path, with errors that name the path and the cause."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import BinaryIO, cast

from trainhooks.errors import MissingFileError, StorageError, TrainhooksError
from trainhooks.storage import activity
from trainhooks.storage.backend import TEMPORARY_SUFFIX, Backend, Kind, T
from trainhooks.storage.digest import Digest, HashingWriter, digest_of
from trainhooks.storage.local import LocalBackend, write_from
from trainhooks.storage.paths import is_local, join, registered_prefix
from trainhooks.storage.retries import cancelled_when

_TRANSFER = 16 << 20


class _ProducerError(TrainhooksError):
    """Carries a serializer's own error past the retries."""


def backend_for(path: str) -> Backend:
    if is_local(path):
        return LocalBackend()
    if (prefix := registered_prefix(path)) is not None:
        from trainhooks.storage.iopath_bridge import IopathBackend

        return IopathBackend(prefix)
    from trainhooks.storage.schemes import connect

    return connect(path)


@contextlib.contextmanager
def explained(action: str, path: str) -> Iterator[None]:
    try:
        yield
    except TrainhooksError:
        raise
    except FileNotFoundError as error:
        raise MissingFileError(errno.ENOENT, f"Cannot {action} {path}: no such file or folder.") from error
    except Exception as error:
        code = getattr(error, "errno", None)
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        label = f" ({errno.errorcode[code]})" if code is not None and code in errno.errorcode else ""
        raise StorageError(code, f"Cannot {action} {path}: {cause.rstrip('.')}{label}.") from error


def _perform(action: str, path: str, operation: Callable[[Backend], T]) -> T:
    with explained(action, path):
        backend = backend_for(path)
        result = backend.attempt(lambda: operation(backend))
    activity.note()
    return result


def kind(path: str) -> Kind | None:
    return _perform("look at", path, lambda backend: backend.kind(path))


def names(folder: str) -> list[str]:
    """The folder's entries, sorted; none if it does not exist."""
    try:
        return sorted(_perform("list", folder, lambda backend: backend.names(folder)))
    except MissingFileError:
        return []


def open_file(path: str) -> BinaryIO:
    """A real, seekable file. A remote object is first downloaded to a nameless temporary file."""

    def fetch(backend: Backend) -> BinaryIO:
        if is_local(path):
            return backend.open(path)
        with contextlib.ExitStack() as on_error, backend.open(path) as source:
            spool = on_error.enter_context(spool_file())
            while piece := source.read(_TRANSFER):
                with explained(f"store a download of {path} in", f"{tempfile.gettempdir()} (set TMPDIR to move it)"):
                    spool.write(piece)
                activity.note()
            # A short download must not pass for a damaged file.
            if isinstance(size := getattr(source, "size", None), int) and size != spool.tell():
                raise OSError(errno.EIO, f"received {spool.tell()} of {size} bytes")
            spool.seek(0)
            on_error.pop_all()
        return spool

    return _perform("read", path, fetch)


def spool_file() -> BinaryIO:
    """A temporary file that ``reopenable_path`` can name."""
    try:
        opener = tempfile.TemporaryFile if os.path.isdir("/proc/self/fd") else tempfile.NamedTemporaryFile
        return cast(BinaryIO, opener())
    except OSError as error:
        raise StorageError(error.errno, f"Cannot make a temporary file: {error}. Point TMPDIR at a disk.") from error


def reopenable_path(file: BinaryIO) -> str:
    """A path to this very file, even if its name has since been removed or given to another."""
    path = f"/proc/self/fd/{file.fileno()}"
    return path if os.path.exists(path) else file.name


def checksum(file: BinaryIO, path: str) -> Digest:
    with explained("read", path):
        return digest_of(file)


def digest_at(path: str) -> Digest:
    with open_file(path) as file:
        return checksum(file, path)


def read_bytes(path: str, limit: int) -> bytes:
    """The file's first ``limit`` bytes, or all of a shorter one."""

    def read(backend: Backend) -> bytes:
        with backend.open(path) as file:
            # In pieces: a read allocates all that it is asked for.
            data = bytearray()
            while len(data) < limit and (piece := file.read(min(limit - len(data), max(len(data), 1 << 16)))):
                data += piece
            return bytes(data)

    return _perform("read", path, read)


def write(path: str, produce: Callable[[BinaryIO], object], cancelled: threading.Event | None = None) -> Digest:
    """Put what ``produce`` writes at ``path``, whole or not at all. ``sync`` on the folder makes the name durable."""

    def create(backend: Backend) -> Digest:
        with backend.create(path) as sink:
            stream = HashingWriter(sink, cancelled)
            try:
                produce(cast(BinaryIO, stream))
            except Exception as error:
                if stream.failure is None:
                    raise _ProducerError from error
            if stream.failure is not None:
                raise stream.failure
        return stream.digest()

    try:
        with cancelled_when(lambda: cancelled is not None and cancelled.is_set()):
            return _perform("write", path, create)
    except _ProducerError as carrier:
        error = cast(Exception, carrier.__cause__)
    if isinstance(error, OSError):
        with explained("write", path):
            raise error
    raise error


def write_bytes(path: str, data: bytes) -> Digest:
    return write(path, lambda file: file.write(data))


def extend(path: str, content: bytes, written: int, *, durable: bool) -> None:
    """Give a file this ``content``, whose first ``written`` bytes it has. A crash may tear the rest on a local disk."""
    if not is_local(path):
        with activity.unnoticed():
            write_bytes(path, content)
        return
    with explained("write", path):
        write_from(path, content, written, durable=durable)


def link(source: str, destination: str) -> None:
    """Replace ``destination`` whole with a hardlink or a server-side copy of ``source``, else with a plain copy."""
    if not _perform(f"link {source} to", destination, lambda backend: backend.link(source, destination)):

        def copy(file: BinaryIO) -> None:
            original.seek(0)
            shutil.copyfileobj(original, file, _TRANSFER)

        with open_file(source) as original:
            write(destination, copy)


def remove(path: str) -> None:
    """Remove a file, if it is there."""
    with contextlib.suppress(MissingFileError):
        _perform("remove", path, lambda backend: backend.remove(path))


def make_folder(path: str) -> None:
    _perform("create the folder", path, lambda backend: backend.make_folder(path))


def remove_folder(path: str) -> None:
    """Remove a folder, if it is there and empty."""
    with contextlib.suppress(MissingFileError):
        _perform("remove", path, lambda backend: backend.remove_folder(path))


def sync(folder: str) -> None:
    _perform("sync", folder, lambda backend: backend.sync(folder))


def clear_temporaries(folder: str) -> None:
    """Remove what interrupted writes left in the folder. Only its one writer may call this."""
    for name in names(folder):
        if name.startswith(".") and name.endswith(TEMPORARY_SUFFIX):
            path = join(folder, name)
            if is_local(path) and os.path.isdir(path):
                shutil.rmtree(path, ignore_errors=True)
            else:
                remove(path)
    _perform("clear the uploads in", folder, lambda backend: backend.abort_uploads(folder))


def check_writable(folder: str) -> None:
    probe = join(folder, ".probe" + TEMPORARY_SUFFIX)
    try:
        make_folder(folder)
        write_bytes(probe, b"probe")
        remove(probe)
    except StorageError as error:
        raise StorageError(error.errno, f"Checkpoints cannot be written to {folder}. {error}") from error
