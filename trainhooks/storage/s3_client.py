"""Requests to S3 that end: each is watched for silence and for cancellation."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import errno
import io
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from trainhooks.compat.file_systems import call_s3
from trainhooks.storage import activity, retries

# An attempt ends when no byte has moved for this long, unless the user has set the client's `read_timeout`.
SILENCE_SECONDS = 20.0
# The same, for a store that is known to be down.
_BRIEF_SECONDS = 3.0
# While it works on these, the server sends blanks that only the client sees. Its own timeout notices if they stop.
_LONG_METHODS = ("copy_object", "upload_part_copy", "complete_multipart_upload")
_LONG_SECONDS = 300.0
_LEAVE_SECONDS = 0.5
_READ = 1 << 20


class UploadLostError(retries.LastingError):
    """The server no longer knows the upload: it was restarted or aborted, or an answer was lost."""


class _Body(io.BytesIO):
    """Notes when the client last took bytes. The client has no timeout of its own for a server that takes none."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self.moved_at = time.monotonic()

    def read(self, size: int | None = -1, /) -> bytes:
        self.moved_at = time.monotonic()
        return super().read(size)


class Client:
    def __init__(self, fs: Any) -> None:
        self._fs = fs
        fs.retries = 1

    @property
    def checksum_algorithm(self) -> str:
        return str(self._fs.s3_additional_kwargs.get("ChecksumAlgorithm", "")).upper()

    def address(self, path: str) -> dict[str, Any]:
        bucket, key, _ = self._fs.split_path(path)
        return {"Bucket": bucket, "Key": key}

    def request(self, method: str, **arguments: Any) -> Any:
        return retries.with_retries(lambda: self.send(method, **arguments), arguments["Bucket"])

    def send(self, method: str, **arguments: Any) -> Any:
        """One attempt. The ``Body`` of a download is bytes."""
        try:
            return self._watch(method, arguments)
        except FileNotFoundError as error:
            if error_code(error) == "NoSuchBucket":
                raise retries.LastingError(
                    None, f"there is no bucket {arguments['Bucket']!r}. Check the name and endpoint"
                ) from error
            if error_code(error) == "NoSuchUpload":
                raise UploadLostError(errno.EIO, "the server lost the upload") from error
            raise
        except PermissionError as error:
            if method in ("head_object", "get_object") and self._is_unlisted(arguments):
                raise FileNotFoundError(errno.ENOENT, "no such key") from error
            raise PermissionError(errno.EACCES, f"{error}. Check the credentials and the bucket's policy") from error

    def send_and_leave(self, method: str, **arguments: Any) -> None:
        """For tidying after a failure, whose report it must not hold up. It may finish later, or never."""
        request = asyncio.wait_for(call_s3(self._fs, method, **arguments), SILENCE_SECONDS)
        concurrent.futures.wait([asyncio.run_coroutine_threadsafe(request, self._fs.loop)], _LEAVE_SECONDS)

    def etag(self, address: Mapping[str, Any]) -> str | None:
        """One attempt. None if there is no such object."""
        try:
            return str(self.send("head_object", Bucket=address["Bucket"], Key=address["Key"])["ETag"])
        except FileNotFoundError:
            return None
        except PermissionError:
            if (item := self._listed(address)) is None:
                raise
            return str(item["ETag"])

    def _is_unlisted(self, address: Mapping[str, Any]) -> bool:
        """Some stores and policies answer 403 for a key that is not there. Only a listing that works can tell."""
        with contextlib.suppress(PermissionError):
            return self._listed(address) is None
        return False

    def _listed(self, address: Mapping[str, Any]) -> dict[str, Any] | None:
        page = self.send("list_objects_v2", Bucket=address["Bucket"], Prefix=address["Key"], MaxKeys=1)
        return next((item for item in page.get("Contents", ()) if item["Key"] == address["Key"]), None)

    def _watch(self, method: str, arguments: dict[str, Any]) -> Any:
        body, began = _Body(arguments.get("Body", b"")), time.monotonic()

        async def exchange() -> Any:
            answer = await call_s3(self._fs, method, **arguments | ({"Body": body} if "Body" in arguments else {}))
            if method == "get_object":
                pieces = []
                # The stream raises if it ends before its declared length.
                with contextlib.closing(answer["Body"]) as stream:
                    while piece := await stream.read(_READ):
                        pieces.append(piece)
                        body.moved_at = time.monotonic()
                answer["Body"] = b"".join(pieces)
            return answer

        limit = self._fs.config_kwargs.get("read_timeout") or SILENCE_SECONDS
        if is_down := retries.is_down(arguments["Bucket"]):
            limit = min(limit, _BRIEF_SECONDS)
        elif method in _LONG_METHODS:
            limit = max(limit, _LONG_SECONDS)
        retries.raise_if_cancelled()
        future = asyncio.run_coroutine_threadsafe(exchange(), self._fs.loop)
        try:
            while not concurrent.futures.wait([future], retries.POLL).done:
                # A transfer that is slow, and still moves.
                if body.moved_at - began > 1 > time.monotonic() - body.moved_at:
                    activity.note()
                retries.raise_if_cancelled()
                if time.monotonic() - body.moved_at > limit:
                    how_long = "through all retries" if is_down else f"for {limit:g} s"
                    raise TimeoutError(errno.ETIMEDOUT, f"the store was silent {how_long}")
            return future.result()
        finally:
            future.cancel()
            # An error's traceback holds this frame, and the future holds the error.
            del future


class RequestPool:
    """Requests side by side, which end when their caller is cancelled or the pool is closed."""

    def __init__(self, client: Client, size: int) -> None:
        self._client, self._threads, self._closed = client, ThreadPoolExecutor(size), threading.Event()

    def submit(self, method: str, **arguments: Any) -> Future[Any]:
        def request() -> Any:
            with retries.cancelled_when(self._closed.is_set):
                return self._client.request(method, **arguments)

        return self._threads.submit(contextvars.copy_context().run, request)

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(cancel_futures=True)


def error_code(error: OSError) -> object:
    """S3's own name for an error that s3fs has translated."""
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
