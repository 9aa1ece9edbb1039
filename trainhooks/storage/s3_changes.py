"""Change one object in a folder that another job may take over at any moment.

The object's ETag is read first, then the lease, and the change is made on condition of that ETag. The ETag is thus
from before any takeover, and a request that arrives late fails on whatever a successor has written since.
"""

from __future__ import annotations

import errno
import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from trainhooks.storage.fences import Fence
from trainhooks.storage.retries import with_retries
from trainhooks.storage.s3_client import Client, UploadLostError, error_code

log = logging.getLogger(__name__)

_CONFLICTS = 5


def change(client: Client, fence: Fence | None, method: str, arguments: Mapping[str, Any]) -> None:
    """Send a request that writes or deletes an object. Each attempt checks the lease anew."""
    if fence is None:
        client.request(method, **arguments)
        return
    fence.raise_if_lost()
    with_retries(lambda: _attempt(client, fence, method, arguments), arguments["Bucket"])


def probe_conditions(client: Client, fence: Fence, path: str, content: bytes) -> None:
    """Warn if the store lets through a write that should fail. The object at ``path`` has this content already."""

    def attempt(condition: Mapping[str, str]) -> None:
        if "put_object" in fence.unconditional:
            return
        fence.check()
        try:
            client.send("put_object", **client.address(path), Body=content, **condition)
        except OSError as error:
            if _is_conflict(error):
                return
            if not _is_unsupported(error):
                raise
        _do_without(fence, "put_object")

    for condition in ({"IfNoneMatch": "*"}, {"IfMatch": f'"{"0" * 32}"'}):
        with_retries(partial(attempt, condition), client.address(path)["Bucket"])


def _attempt(client: Client, fence: Fence, method: str, arguments: Mapping[str, Any]) -> None:
    seen = client.etag(arguments)
    for _ in range(_CONFLICTS):
        if seen is None and method == "delete_object":
            return
        fence.check()
        condition = {"IfNoneMatch": "*"} if seen is None else {"IfMatch": seen}
        try:
            client.send(method, **arguments, **({} if method in fence.unconditional else condition))
        except UploadLostError:
            fence.check()
            raise
        except OSError as error:
            if method in fence.unconditional or not (_is_conflict(error) or _is_unsupported(error)):
                raise
            before, seen = seen, client.etag(arguments)
            if seen == before:
                # The condition was true, so what is missing is a copy's source, or the store cannot judge it.
                if isinstance(error, FileNotFoundError):
                    raise
                fence.check()
                _do_without(fence, method)
        else:
            return
    raise OSError(errno.EBUSY, "another writer keeps changing it")


def _is_conflict(error: OSError) -> bool:
    # AWS answers If-Match on an object that has gone with a 404.
    return error_code(error) in ("PreconditionFailed", "412", "NoSuchKey")


def _is_unsupported(error: OSError) -> bool:
    return error_code(error) in ("NotImplemented", "501")


def _do_without(fence: Fence, method: str) -> None:
    if not fence.unconditional:
        log.warning(
            "%s has no conditional writes (%s). A job that was taken over still stops, but a request that it had "
            "under way may replace or remove a file of its successor's.",
            fence.folder,
            method,
        )
    fence.unconditional.add(method)
