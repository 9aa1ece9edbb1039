"""S3 and the stores that speak its protocol."""

from __future__ import annotations

import contextlib
import errno
import io
import itertools
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, BinaryIO, cast

import fsspec.asyn

from trainhooks.compat.file_systems import call_s3
from trainhooks.storage.backend import Kind, Sink, T
from trainhooks.storage.fsspec_bridge import FsspecBackend
from trainhooks.storage.retries import with_retries

log = logging.getLogger(__name__)

# S3 takes 10,000 parts at most, so this allows files of 335 GB.
_PART = 32 << 20
_COPY_PART = 256 << 20
_FIRST_READ = 1 << 20
_IN_FLIGHT = 3
# The client times out only while it waits for an answer, and not while a server refuses to take the body.
_REQUEST_SECONDS = 300


class _UploadLostError(OSError):
    """The server no longer knows the upload: it was restarted, or its answer to the last request was lost."""


class S3Backend(FsspecBackend):
    """Sends its own requests through s3fs's client, whose files and listings take a missing bucket for an empty one.

    Each request is retried by itself, so that a passing error costs one part and not the whole file.
    """

    def __init__(self, fs: Any, scheme: str) -> None:
        super().__init__(fs, scheme)
        fs.retries = 1

    def attempt(self, operation: Callable[[], T]) -> T:
        with contextlib.suppress(_UploadLostError):
            return operation()
        return operation()

    def kind(self, path: str) -> Kind | None:
        if self._address(path)["Key"]:
            with contextlib.suppress(FileNotFoundError):
                self._request("head_object", **self._address(path))
                return "file"
        page = self._request("list_objects_v2", **self._below(path), Delimiter="/", MaxKeys=1)
        return "folder" if page.get("Contents") or page.get("CommonPrefixes") else None

    def names(self, folder: str) -> list[str]:
        query, keys = self._below(folder), set()
        while True:
            page = self._request("list_objects_v2", **query, Delimiter="/")
            keys |= {item["Key"] for item in page.get("Contents", ())}
            keys |= {item["Prefix"] for item in page.get("CommonPrefixes", ())}
            if not page.get("IsTruncated"):
                return list({key.removeprefix(query["Prefix"]).rstrip("/") for key in keys} - {""})
            query["ContinuationToken"] = page["NextContinuationToken"]

    def open(self, path: str) -> BinaryIO:
        return cast(BinaryIO, _Download(self._pieces(self._address(path))))

    @contextlib.contextmanager
    def create(self, path: str) -> Iterator[Sink]:
        with contextlib.closing(_Upload(self._request, self._address(path))) as upload:
            yield upload
            upload.complete()

    def link(self, source: str, destination: str) -> bool:
        if not source.startswith(self._scheme + "://"):
            return False
        original = self._address(source)
        size = self._request("head_object", **original)["ContentLength"]
        if size <= _COPY_PART:
            self._request("copy_object", **self._address(destination), CopySource=original)
            return True
        with contextlib.closing(_Upload(self._request, self._address(destination))) as upload:
            for span in _spans(0, size, _COPY_PART):
                upload.add("upload_part_copy", CopySource=original, CopySourceRange=span)
            upload.complete()
        return True

    def remove(self, path: str) -> None:
        self._request("delete_object", **self._address(path))

    def abort_uploads(self, folder: str) -> None:
        query = self._below(folder)
        try:
            for upload in self._request("list_multipart_uploads", **query).get("Uploads", ()):
                key = upload["Key"]
                # Deeper keys may belong to another run.
                if key.startswith(query["Prefix"]) and "/" not in key.removeprefix(query["Prefix"]):
                    self._request(
                        "abort_multipart_upload", Bucket=query["Bucket"], Key=key, UploadId=upload["UploadId"]
                    )
        except OSError as error:
            # This needs a permission that a bucket's policy may not grant, and only saves space.
            log.info("Unfinished uploads in %s, if there are any, were left: %s", folder, error)

    def _address(self, path: str) -> dict[str, Any]:
        bucket, key, _ = self._fs.split_path(path)
        return {"Bucket": bucket, "Key": key}

    def _below(self, folder: str) -> dict[str, Any]:
        bucket, key, _ = self._fs.split_path(folder)
        return {"Bucket": bucket, "Prefix": f"{key}/" if key else ""}

    def _pieces(self, address: dict[str, Any]) -> Generator[bytes, None, None]:
        try:
            first = self._request("get_object", **address, Range=f"bytes=0-{_FIRST_READ - 1}")
        except OSError as error:
            # An empty object has no first byte.
            if _code(error) == "InvalidRange":
                return
            raise
        yield first["Body"]
        size = int(first.get("ContentRange", "/0").rpartition("/")[2])
        with ThreadPoolExecutor(_IN_FLIGHT) as pool:
            # IfMatch: pieces of two versions would pass for a damaged file.
            started = (
                pool.submit(self._request, "get_object", **address, Range=span, IfMatch=first["ETag"])
                for span in _spans(len(first["Body"]), size, _PART // 2)
            )
            ahead = deque(itertools.islice(started, _IN_FLIGHT - 1))
            while ahead:
                ahead.extend(itertools.islice(started, 1))
                yield ahead.popleft().result()["Body"]

    def _request(self, method: str, **arguments: Any) -> Any:
        async def send() -> Any:
            answer = await call_s3(self._fs, method, **arguments)
            if method == "get_object":
                # The stream raises if it ends before its declared length.
                with contextlib.closing(answer["Body"]) as body:
                    answer["Body"] = await body.read()
            return answer

        def once() -> Any:
            return fsspec.asyn.sync(self._fs.loop, send, timeout=_REQUEST_SECONDS)

        try:
            # An abort follows a failure, whose report it must not hold up.
            return once() if method == "abort_multipart_upload" else with_retries(once)
        except FileNotFoundError as error:
            if _code(error) == "NoSuchBucket":
                raise OSError(
                    None, f"there is no bucket {arguments['Bucket']!r}. Check the name and endpoint"
                ) from error
            if _code(error) == "NoSuchUpload":
                raise _UploadLostError(errno.EIO, "the server lost the upload") from error
            raise
        except PermissionError as error:
            raise PermissionError(errno.EACCES, f"{error}. Check the credentials and the bucket's policy") from error


class _Upload:
    """One object, which appears on ``complete``: in one request if it is small, else in parts, a few at a time."""

    def __init__(self, request: Callable[..., Any], address: dict[str, Any]) -> None:
        self._request, self._address = request, address
        self._buffer = bytearray()
        self._parts: list[Future[Any]] = []
        self._pool = ThreadPoolExecutor(_IN_FLIGHT)

    def write(self, data: memoryview, /) -> None:
        # Some stores want parts of one size.
        while len(data) > (room := _PART - len(self._buffer)):
            self._buffer += data[:room]
            # As bytes, which the client does not copy again.
            part, self._buffer, data = bytes(self._buffer), bytearray(), data[room:]
            self.add("upload_part", Body=part)
        self._buffer += data

    def add(self, method: str, **arguments: Any) -> None:
        if not self._parts:
            self._address["UploadId"] = self._request("create_multipart_upload", **self._address)["UploadId"]
        if len(self._parts) >= _IN_FLIGHT:
            self._parts[-_IN_FLIGHT].result()
        number = len(self._parts) + 1
        self._parts.append(self._pool.submit(self._request, method, **self._address, PartNumber=number, **arguments))

    def complete(self) -> None:
        if not self._parts:
            self._request("put_object", **self._address, Body=self._buffer)
            return
        if self._buffer:
            self.add("upload_part", Body=self._buffer)
        answers = [part.result() for part in self._parts]
        parts = [
            {"PartNumber": number, "ETag": answer.get("CopyPartResult", answer)["ETag"]}
            for number, answer in enumerate(answers, 1)
        ]
        self._request("complete_multipart_upload", **self._address, MultipartUpload={"Parts": parts})
        del self._address["UploadId"]

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        if "UploadId" in self._address:
            with contextlib.suppress(Exception):
                self._request("abort_multipart_upload", **self._address)


class _Download(io.RawIOBase):
    def __init__(self, pieces: Generator[bytes, None, None]) -> None:
        self._pieces, self._piece = pieces, io.BytesIO()

    def read(self, size: int = -1, /) -> bytes:
        if not (data := self._piece.read(size)):
            self._piece = io.BytesIO(next(self._pieces, b""))
        return data or self._piece.read(size)

    def close(self) -> None:
        self._pieces.close()
        super().close()


def _spans(start: int, end: int, step: int) -> Iterator[str]:
    return (f"bytes={at}-{min(at + step, end) - 1}" for at in range(start, end, step))


def _code(error: OSError) -> object:
    """S3's own name for an error that s3fs has translated."""
    return getattr(error.__cause__, "response", {}).get("Error", {}).get("Code")
