"""S3 and the stores that speak its protocol."""

from __future__ import annotations

import contextlib
import io
import itertools
import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from typing import Any, BinaryIO, cast

from trainhooks.storage import fences
from trainhooks.storage.backend import Kind, Sink, T
from trainhooks.storage.fences import Fence
from trainhooks.storage.fsspec_bridge import FsspecBackend
from trainhooks.storage.retries import with_retries
from trainhooks.storage.s3_changes import change
from trainhooks.storage.s3_client import Client, RequestPool, UploadLostError, error_code

log = logging.getLogger(__name__)

# S3 takes 10,000 parts at most, so this allows files of 335 GB.
_PART = 32 << 20
_COPY_PART = 256 << 20
_FIRST_READ = 1 << 20
_IN_FLIGHT = 3


class S3Backend(FsspecBackend):
    """Sends its own requests through s3fs's client, whose files and listings take a missing bucket for an empty one.

    Each request is retried by itself, so that a passing error costs one part and not the whole file.
    """

    def __init__(self, fs: Any, scheme: str) -> None:
        super().__init__(fs, scheme)
        self.client = Client(fs)

    def attempt(self, operation: Callable[[], T]) -> T:
        with contextlib.suppress(UploadLostError):
            return operation()
        return operation()

    def kind(self, path: str) -> Kind | None:
        if (address := self._address(path))["Key"]:
            # A policy for `runs/a/*` refuses every question about `runs/a` itself. The listing below decides.
            with contextlib.suppress(PermissionError):
                if with_retries(lambda: self.client.etag(address), address["Bucket"]) is not None:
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
        with contextlib.closing(_Upload(self.client, self._address(path), fences.around(path))) as upload:
            yield upload
            upload.complete()

    def link(self, source: str, destination: str) -> bool:
        if not source.startswith(self._scheme + "://"):
            return False
        original, address, fence = self._address(source), self._address(destination), fences.around(destination)
        size = self._request("head_object", **original)["ContentLength"]
        if size <= _COPY_PART:
            change(self.client, fence, "copy_object", {**address, "CopySource": original})
            return True
        with contextlib.closing(_Upload(self.client, address, fence)) as upload:
            for span in _spans(0, size, _COPY_PART):
                upload.add("upload_part_copy", CopySource=original, CopySourceRange=span)
            upload.complete()
        return True

    def remove(self, path: str) -> None:
        change(self.client, fences.around(path), "delete_object", self._address(path))

    def abort_uploads(self, folder: str) -> None:
        query = self._below(folder)
        try:
            uploads = self._request("list_multipart_uploads", **query).get("Uploads", ())
            # After the listing, which then has none of a successor's.
            if uploads and (fence := fences.around(folder)) is not None:
                with_retries(fence.check, query["Bucket"])
            for upload in uploads:
                key = upload["Key"]
                # Deeper keys may belong to another run.
                if key.startswith(query["Prefix"]) and "/" not in key.removeprefix(query["Prefix"]):
                    with contextlib.suppress(UploadLostError):
                        self._request(
                            "abort_multipart_upload", Bucket=query["Bucket"], Key=key, UploadId=upload["UploadId"]
                        )
        except OSError as error:
            # This needs a permission that a bucket's policy may not grant.
            log.info("Unfinished uploads in %s, if there are any, were left: %s", folder, error)

    def _address(self, path: str) -> dict[str, Any]:
        return self.client.address(path)

    def _below(self, folder: str) -> dict[str, Any]:
        bucket, key, _ = self._fs.split_path(folder)
        return {"Bucket": bucket, "Prefix": f"{key}/" if key else ""}

    def _pieces(self, address: dict[str, Any]) -> Generator[bytes, None, None]:
        try:
            first = self._request("get_object", **address, Range=f"bytes=0-{_FIRST_READ - 1}")
        except OSError as error:
            # An empty object has no first byte.
            if error_code(error) == "InvalidRange":
                return
            raise
        yield first["Body"]
        size = int(first.get("ContentRange", "/0").rpartition("/")[2])
        with contextlib.closing(RequestPool(self.client, _IN_FLIGHT)) as pool:
            # IfMatch: pieces of two versions would pass for a damaged file.
            started = (
                pool.submit("get_object", **address, Range=span, IfMatch=first["ETag"])
                for span in _spans(len(first["Body"]), size, _PART // 2)
            )
            ahead = deque(itertools.islice(started, _IN_FLIGHT - 1))
            while ahead:
                ahead.extend(itertools.islice(started, 1))
                yield ahead.popleft().result()["Body"]

    def _request(self, method: str, **arguments: Any) -> Any:
        return self.client.request(method, **arguments)


class _Upload:
    """One object, which appears on ``complete``: in one request if it is small, else in parts, a few at a time."""

    def __init__(self, client: Client, address: dict[str, Any], fence: Fence | None) -> None:
        if fence is not None:
            fence.raise_if_lost()
        self._client, self._address, self._fence = client, address, fence
        self._buffer = bytearray()
        self._parts: list[Future[Any]] = []
        self._pool = RequestPool(client, _IN_FLIGHT)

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
            self._address["UploadId"] = self._client.request("create_multipart_upload", **self._address)["UploadId"]
        if len(self._parts) >= _IN_FLIGHT:
            self._parts[-_IN_FLIGHT].result()
        self._parts.append(self._pool.submit(method, **self._address, PartNumber=len(self._parts) + 1, **arguments))

    def complete(self) -> None:
        if not self._parts and not self._must_be_revocable():
            change(self._client, self._fence, "put_object", {**self._address, "Body": self._buffer})
            return
        if self._buffer:
            self.add("upload_part", Body=self._buffer)
        parts = [self._listed(number, part.result()) for number, part in enumerate(self._parts, 1)]
        arguments = {**self._address, "MultipartUpload": {"Parts": parts}}
        change(self._client, self._fence, "complete_multipart_upload", arguments)
        del self._address["UploadId"]

    def close(self) -> None:
        self._pool.close()
        if "UploadId" in self._address:
            self._client.send_and_leave("abort_multipart_upload", **self._address)

    def _must_be_revocable(self) -> bool:
        """No condition stops a late request from filling a name that a successor has left empty, as with a manifest.

        An upload in parts cannot be completed once the successor has aborted it. Hidden files mislead nobody.
        """
        if self._fence is None or not self._buffer or self._address["Key"].rpartition("/")[2].startswith("."):
            return False
        return with_retries(lambda: self._client.etag(self._address), self._address["Bucket"]) is None

    def _listed(self, number: int, answer: dict[str, Any]) -> dict[str, Any]:
        part = answer.get("CopyPartResult", answer)
        # An upload that was begun with a checksum algorithm is completed only with each part's checksum.
        names = ("ETag", f"Checksum{self._client.checksum_algorithm}")
        return {"PartNumber": number, **{name: part[name] for name in names if name in part}}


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
