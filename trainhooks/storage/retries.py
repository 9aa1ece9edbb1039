"""Bounded retries for the passing errors of remote storage, and giving up early."""

from __future__ import annotations

import contextlib
import errno
import logging
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from trainhooks.errors import TrainhooksError
from trainhooks.storage.backend import T
from trainhooks.storage.digest import WriteCancelledError

log = logging.getLogger(__name__)

PAUSES = (0.5, 1.0, 2.0, 4.0, 8.0)
# No attempt begins later than this after the first failure.
WINDOW = 20.0
# How often a wait looks whether it has been cancelled.
POLL = 0.05
# For this long after the retries have run out, an operation gets one attempt, so that cleaning up is quick.
_OUTAGE_SECONDS = 30.0
# If that attempt is slow to fail too, the operations that follow it at once get none.
_SLOW_SECONDS, _REST_SECONDS = 1.0, 5.0


class LastingError(OSError):
    """The same request would fail in the same way."""


_LASTING_TYPES = (
    LastingError,
    TrainhooksError,
    FileNotFoundError,
    FileExistsError,
    PermissionError,
    IsADirectoryError,
    NotADirectoryError,
    NotImplementedError,
    AssertionError,
    AttributeError,
    ImportError,
    TypeError,
    ValueError,
)
_LASTING_CODES = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EINVAL, errno.ENOSYS, errno.EMSGSIZE)
_LASTING_WORDS = ("Credential", "Validation", "ProfileNotFound")


@dataclass
class _Outage:
    cause: str
    until: float
    rest_until: float = 0.0


_outages: dict[str, _Outage] = {}
_cancellations: ContextVar[tuple[Callable[[], bool], ...]] = ContextVar("cancellations", default=())


@contextlib.contextmanager
def cancelled_when(is_cancelled: Callable[[], bool]) -> Iterator[None]:
    """Within the block, waits for remote storage end with ``WriteCancelledError`` once this is true."""
    token = _cancellations.set((*_cancellations.get(), is_cancelled))
    try:
        yield
    finally:
        _cancellations.reset(token)


def raise_if_cancelled() -> None:
    if any(is_cancelled() for is_cancelled in _cancellations.get()):
        raise WriteCancelledError("The save was cancelled.")


def is_down(store: str) -> bool:
    """Whether the retries on this store ran out a moment ago, and it has not answered since."""
    return _outage(store) is not None


def with_retries(operation: Callable[[], T], store: str) -> T:
    pauses, deadline = iter(PAUSES), None
    while True:
        raise_if_cancelled()
        began = time.monotonic()
        if (outage := _outage(store)) is not None and began < outage.rest_until:
            raise OSError(errno.EIO, f"the store failed a moment ago ({outage.cause})")
        try:
            result = operation()
        except Exception as error:
            if not _may_pass(error):
                if isinstance(error, FileNotFoundError):
                    _outages.pop(store, None)
                raise
            now, cause = time.monotonic(), f"{type(error).__name__}: {error}"
            if (current := _outage(store)) is not None:
                if outage is not None and now - began > _SLOW_SECONDS:
                    current.rest_until = now + _REST_SECONDS
                raise
            deadline = deadline or now + WINDOW
            if (pause := next(pauses, None)) is None or now + pause > deadline:
                _outages[store] = _Outage(cause, now + _OUTAGE_SECONDS)
                raise
            log.warning("Remote storage failed (%s); trying again in %g s.", cause, pause)
            _sleep(pause)
        else:
            _outages.pop(store, None)
            return result


def _outage(store: str) -> _Outage | None:
    outage = _outages.get(store)
    return outage if outage is not None and time.monotonic() < outage.until else None


def _sleep(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        raise_if_cancelled()
        time.sleep(min(left, POLL))


def _may_pass(error: Exception) -> bool:
    # Client libraries share no base class for network faults, so the lasting errors are the ones listed.
    return not (
        isinstance(error, _LASTING_TYPES)
        or getattr(error, "errno", None) in _LASTING_CODES
        or any(word in type(error).__name__ for word in _LASTING_WORDS)
    )
