"""A lock on a file, which dies with its owner."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import logging
import os
import socket
import time
from collections.abc import Iterator

from trainhooks.errors import StorageError
from trainhooks.storage.fences import FolderInUseError, TakenOverError

log = logging.getLogger(__name__)

# A job that was just killed may take a moment to let go.
_PATIENCE_SECONDS = 1.0
_OWNER_BYTES = 512
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL)
# With these options of NFS and Lustre, a lock is granted without asking the server.
_HOST_ONLY = ("nolock", "local_lock=flock", "local_lock=all", "localflock")
_MOUNT_TABLE = "/proc/self/mounts"
_open: set[int] = set()
# By path: the descriptor, and the owner's name as the file had it.
_held: dict[str, tuple[int, bytes]] = {}


def this_process() -> str:
    return f"process {os.getpid()} on {socket.gethostname()}, started {time.strftime('%F %T %Z')}"


@contextlib.contextmanager
def held(path: str, folder: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        try:
            stack.callback(_let_go, descriptor := _acquire(path, folder), path, folder)
            _held[path] = descriptor, os.pread(descriptor, _OWNER_BYTES, 0)
        except OSError as error:
            raise StorageError(
                error.errno, f"Checkpoints cannot be written to {folder}: {path}: {error.strerror}."
            ) from error
        yield


def is_held(path: str, *, if_missing: bool | None) -> bool | None:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return if_missing
    except OSError:
        return None
    return False


def confirm(path: str, folder: str) -> None:
    """NFS drops the locks of a host that was out of reach for too long, and says so only on I/O to their files."""
    descriptor, ours = _held.get(path, (-1, b""))
    if descriptor not in _open:
        return
    with contextlib.suppress(AttributeError, OSError):
        # A read from the cache would not ask the server.
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    try:
        owner = os.pread(descriptor, _OWNER_BYTES, 0)
    except OSError as error:
        raise TakenOverError(
            f"This job has lost its lock on {folder} ({path}: {error.strerror}), as happens when a file server is out "
            "of reach for long. Another job may be at work there, so this one stops."
        ) from error
    # A file that was deleted and made anew has a lock of its own.
    with contextlib.suppress(OSError):
        if owner == ours and not os.path.samestat(os.fstat(descriptor), os.stat(path)):
            with open(path, "rb") as file:
                owner = file.read(_OWNER_BYTES) + b" "
    if owner != ours:
        name = owner.decode(errors="replace").strip() or "another process"
        raise TakenOverError(f"{folder} was taken over by {name}, whom the lock did not stop. This job stops.", name)


def warn_of_mount(folder: str) -> None:
    try:
        with open(_MOUNT_TABLE, errors="surrogateescape") as table:
            rows = [line.split(" ") for line in table]
    except OSError:
        return
    mounts = {row[1].replace(r"\040", " ").rstrip("/") + "/": row[3].split(",") for row in rows if len(row) > 3}
    place = os.path.realpath(folder) + "/"
    options = mounts.get(max(filter(place.startswith, mounts), key=len, default=""), [])
    if option := next((option for option in _HOST_ONLY if option in options), None):
        log.warning("%s is mounted with %s, so its lock does not keep out a job on another machine.", folder, option)


def _let_go(descriptor: int, path: str, folder: str) -> None:
    if descriptor in _open:
        # A file that another job has taken stays.
        with contextlib.suppress(OSError, TakenOverError):
            confirm(path, folder)
            os.unlink(path)
        if _held.get(path, (None,))[0] == descriptor:
            del _held[path]
        _close(descriptor)


def _acquire(path: str, folder: str) -> int:
    _let_go_in_children()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        _open.add(descriptor)
        try:
            if _try_lock(descriptor, path, folder):
                # The owner's name only improves an error message. A full disk must not stop `prune` from freeing it.
                with contextlib.suppress(OSError):
                    os.ftruncate(descriptor, 0)
                    os.write(descriptor, this_process().encode())
                return descriptor
            if time.monotonic() > deadline:
                owner = os.read(descriptor, _OWNER_BYTES).decode(errors="replace") or "another process"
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
    _open.discard(descriptor)
    with contextlib.suppress(OSError):
        os.close(descriptor)


@functools.cache
def _let_go_in_children() -> None:
    # A forked loader worker shares the lock, and would keep it after the trainer is killed.
    def close_all() -> None:
        for descriptor in list(_open):
            _close(descriptor)

    os.register_at_fork(after_in_child=close_all)
