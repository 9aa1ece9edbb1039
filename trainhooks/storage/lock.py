"""One writer for a run folder: a lock that dies with its owner, or on an object store a lease."""

from __future__ import annotations

import contextlib
import logging
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING

import xxhash

from trainhooks.errors import StorageError
from trainhooks.storage import fences, file_lock
from trainhooks.storage.fences import FolderInUseError, TakenOverError
from trainhooks.storage.files import backend_for, explained
from trainhooks.storage.paths import is_local, join

if TYPE_CHECKING:
    from trainhooks.storage.lease import Lease

__all__ = [
    "LOCK_NAME",
    "FolderInUseError",
    "TakenOverError",
    "confirm_held",
    "is_locked",
    "locked",
    "refuse_if_locked",
    "sharing",
]

log = logging.getLogger(__name__)

LOCK_NAME = ".trainhooks.lock"


@contextlib.contextmanager
def locked(folder: str, *, take_over: bool = True) -> Iterator[str | None]:
    """Hold the existing ``folder`` against other jobs, or raise an error that names its owner.

    On S3 the owner gives way, unless ``take_over`` is false, and its changes to the folder then raise
    ``TakenOverError``. The block gets what the job's other processes pass to ``sharing``.
    """
    if (lease := _lease_on(folder)) is not None:
        with lease.held(take_over=take_over) as token:
            yield token
        return
    if is_local(folder):
        file_lock.warn_of_mount(folder)
    else:
        log.warning(
            "%s has no locks or conditional writes: a second job there is noticed only on this machine.", folder
        )
    with file_lock.held(_lock_path(folder), folder):
        yield None


@contextlib.contextmanager
def sharing(folder: str, token: str | None) -> Iterator[None]:
    """Write under the lease that another process of this job holds, and only for as long as it does."""
    lease = None if token is None else _lease_on(folder)
    with contextlib.nullcontext() if lease is None or token is None else lease.shared(token):
        yield


def confirm_held(folder: str) -> None:
    """Raise ``TakenOverError`` if this process has held the folder and lost it. It sends no request."""
    if (fence := fences.around(folder)) is not None:
        fence.raise_if_lost()
    elif is_local(folder):
        file_lock.confirm(_lock_path(folder), folder)


def refuse_if_locked(folder: str) -> None:
    """Raise as ``locked`` would for a live job, in a folder that need not be writable."""
    if (lease := _lease_on(folder)) is not None:
        lease.refuse_if_live()
        return
    with contextlib.suppress(StorageError), locked(folder):
        pass


def is_locked(folder: str) -> bool | None:
    """True if a live job holds the folder, False if none does, and None if that cannot be told. It changes nothing."""
    if (lease := _lease_on(folder)) is not None:
        return lease.is_live()
    # The lock of a remote folder lies in the job's own temporary folder, which may not be ours.
    return file_lock.is_held(_lock_path(folder), if_missing=False if is_local(folder) else None)


def _lease_on(folder: str) -> Lease | None:
    if is_local(folder):
        return None
    # These import fsspec, which a local folder does without.
    from trainhooks.storage.lease import Lease
    from trainhooks.storage.s3 import S3Backend

    with explained("lock", folder):
        backend = backend_for(folder)
    return Lease(folder, backend.client) if isinstance(backend, S3Backend) else None


def _lock_path(folder: str) -> str:
    if is_local(folder):
        return join(folder, LOCK_NAME)
    return join(tempfile.gettempdir(), f"trainhooks-{xxhash.xxh3_64_hexdigest(folder.encode())}.lock")
