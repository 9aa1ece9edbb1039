"""One writer for a run folder: a lock that dies with its owner."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import logging
import os
import socket
import tempfile
import time
from collections.abc import Iterator

import xxhash

from trainhooks.errors import StorageError, TrainhooksError
from trainhooks.storage.paths import is_local, join

log = logging.getLogger(__name__)

LOCK_NAME = ".trainhooks.lock"
# A job that was just killed may take a moment to let go.
_PATIENCE_SECONDS = 1.0
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
_held: set[int] = set()


class FolderInUseError(TrainhooksError):
    """Another live job writes to the folder. ``owner`` gives that job's process, host and start."""

    def __init__(self, message: str, owner: str = "another process") -> None:
        super().__init__(message)
        self.owner = owner


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    """Hold the existing ``folder`` against other jobs, or raise an error that names its owner."""
    path = _lock_path(folder)
    if not is_local(folder):
        log.warning("%s has no locks: a second job there is noticed only if it runs on this machine.", folder)
    try:
        descriptor = _acquire(path, folder)
    except OSError as error:
        raise StorageError(
            error.errno, f"Checkpoints cannot be written to {folder}: {path}: {error.strerror}."
        ) from error
    try:
        yield
    finally:
        if descriptor in _held:
            with contextlib.suppress(OSError):
                os.unlink(path)
            _close(descriptor)


def is_locked(folder: str) -> bool | None:
    """True if a live job holds the folder, False if none does, and None if that cannot be told. It changes nothing."""
    try:
        with open(_lock_path(folder), "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        # The lock of a remote folder lies in the job's own temporary folder, which may not be ours.
        return False if is_local(folder) else None
    except OSError:
        return None
    return False


def _lock_path(folder: str) -> str:
    if is_local(folder):
        return join(folder, LOCK_NAME)
    return join(tempfile.gettempdir(), f"trainhooks-{xxhash.xxh3_64_hexdigest(folder.encode())}.lock")


def _acquire(path: str, folder: str) -> int:
    _let_go_in_children()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _held.add(descriptor)
        try:
            if _try_lock(descriptor, path, folder):
                owner = f"process {os.getpid()} on {socket.gethostname()}, started {time.strftime('%F %T %Z')}"
                # The owner's name only improves an error message. A full disk must not stop `prune` from freeing it.
                with contextlib.suppress(OSError):
                    os.ftruncate(descriptor, 0)
                    os.write(descriptor, owner.encode())
                return descriptor
            if time.monotonic() > deadline:
                owner = os.read(descriptor, 512).decode(errors="replace") or "another process"
                raise FolderInUseError(
                    f"{folder} is in use by a live job: {owner}. Stop that job, or use another folder. If both are "
                    "ranks of one job, initialize torch.distributed before entering the Run.",
                    owner,
                )
        except BaseException:
            _close(descriptor)
            raise
        _close(descriptor)
        time.sleep(0.05)


def _try_lock(descriptor: int, path: str, folder: str) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        # The last owner removes the file as it leaves, and a lock on a removed file guards nothing.
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except (BlockingIOError, FileNotFoundError):
        return False
    except OSError as error:
        if error.errno == errno.ESTALE:  # The same removal, as NFS reports it.
            return False
        if error.errno not in _NO_LOCKS:
            raise
        log.warning("%s has no locks (%s): a second job there would not be noticed.", folder, error.strerror)
        return True


def _close(descriptor: int) -> None:
    _held.discard(descriptor)
    with contextlib.suppress(OSError):
        os.close(descriptor)


@functools.cache
def _let_go_in_children() -> None:
    # A forked loader worker shares the lock, and would keep it after the trainer is killed.
    def close_all() -> None:
        for descriptor in list(_held):
            _close(descriptor)

    os.register_at_fork(after_in_child=close_all)
