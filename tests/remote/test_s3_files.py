"""Single objects on S3: whole or absent, in bounded memory."""

import os
import tracemalloc

import fsspec.config
import pytest

from trainhooks import storage
from trainhooks.errors import MissingFileError, StorageError
from trainhooks.storage import s3

MB = 1 << 20
pytestmark = pytest.mark.usefixtures("small_parts")


@pytest.mark.parametrize("size", [0, 1, MB, MB + 1, 5 * MB, 10 * MB + 1])
def test_any_size_is_written_copied_and_read(url, server, size):
    data, path = os.urandom(size), f"{url}/a [1]+é?.bin"
    digest = storage.write_bytes(path, data)
    storage.link(path, f"{url}/copy")

    with storage.open_file(f"{url}/copy") as file:
        assert storage.checksum(file, url) == digest
    assert storage.read_bytes(path, 2 * MB) == data[: 2 * MB]
    assert storage.names(url) == ["a [1]+é?.bin", "copy"]
    assert server.uploads(url) == []


def test_files_folders_and_nothing_are_told_apart(url):
    storage.write_bytes(f"{url}/folder/file", b"x")

    kinds = [storage.kind(path) for path in ("s3://runs", f"{url}/folder", f"{url}/folder/file", f"{url}/fold")]
    assert kinds == ["folder", "folder", "file", None]
    assert storage.names(f"{url}/fold") == []
    with pytest.raises(MissingFileError):
        storage.open_file(f"{url}/fold")


def test_a_long_listing_is_read_to_its_end(url, monkeypatch):
    original = s3.S3Backend._request
    for name in "abcde":
        storage.write_bytes(f"{url}/{name}", b"x")
    monkeypatch.setattr(s3.S3Backend, "_request", lambda *call, **more: original(*call, **more, MaxKeys=2))

    assert storage.names(url) == list("abcde")


@pytest.mark.parametrize("size", [10, 11 * MB])
def test_a_write_that_fails_leaves_the_old_object(url, server, size):
    def produce(file):
        file.write(bytes(size))
        raise RuntimeError("the serializer failed")

    storage.write_bytes(f"{url}/file", b"old")
    with pytest.raises(RuntimeError, match="serializer"):
        storage.write(f"{url}/file", produce)

    assert server.get(f"{url}/file") == b"old"
    assert server.uploads(url) == []


def test_a_passing_error_costs_one_part(url, server, requests):
    def fault(method, key):
        if method == "upload_part":
            requests.fault = None
            raise ConnectionResetError

    data, requests.fault = os.urandom(11 * MB), fault
    storage.write_bytes(f"{url}/file", data)

    assert server.get(f"{url}/file") == data
    assert [method for method, _ in requests].count("upload_part") == 3 + 1


def test_an_upload_that_the_server_lost_is_sent_again(url, server, requests):
    def fault(method, key):
        if method == "complete_multipart_upload":
            requests.fault = None
            (upload,) = server.client.list_multipart_uploads(Bucket="runs", Prefix=key)["Uploads"]
            server.client.abort_multipart_upload(Bucket="runs", Key=key, UploadId=upload["UploadId"])

    data, requests.fault = os.urandom(6 * MB), fault
    storage.write_bytes(f"{url}/file", data)

    assert server.get(f"{url}/file") == data


def test_an_object_replaced_during_a_download_is_an_error_and_never_a_mixture(url, server, requests):
    def fault(method, key):
        if len(requests) == 2:
            server.put(f"{url}/file", os.urandom(2 * MB))

    server.put(f"{url}/file", os.urandom(2 * MB))
    requests.fault = fault

    with pytest.raises(StorageError):
        storage.open_file(f"{url}/file")


def test_memory_does_not_grow_with_the_file(url):
    block = os.urandom(MB)
    storage.write_bytes(f"{url}/file", block)
    tracemalloc.start()
    try:
        digest = storage.write(f"{url}/file", lambda file: [file.write(block) for _ in range(150)])
        with storage.open_file(f"{url}/file") as file:
            assert storage.checksum(file, url) == digest
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()

    assert peak < 60 * MB


def test_a_refused_question_about_a_key_is_put_again_as_a_listing(url, server, requests):
    """As under a policy for ``run/*``, on a store that answers 403 for any key that is not there."""
    prefix = url.removeprefix("s3://runs/")

    def fault(method, key):
        is_missing = method in ("head_object", "get_object") and key.removeprefix(f"{prefix}/") not in server.keys(url)
        if is_missing or not key.startswith(f"{prefix}/"):
            raise PermissionError("Forbidden")

    requests.fault = fault
    assert storage.kind(url) is None
    with storage.locked(url):
        storage.write_bytes(f"{url}/file-1", b"x")
        storage.remove(f"{url}/file")
    assert [storage.kind(path) for path in (url, f"{url}/file-1", f"{url}/file")] == ["folder", "file", None]
    with pytest.raises(MissingFileError):
        storage.read_bytes(f"{url}/file", 1)
    for action in (storage.kind, storage.open_file):
        with pytest.raises(StorageError, match="bucket's policy") as refusal:
            action(f"{url}-other/file")
        assert not isinstance(refusal.value, MissingFileError)


@pytest.mark.parametrize("algorithm", [None, "SHA256"])
def test_the_checksums_of_parts_are_passed_on_if_the_upload_asked_for_them(url, server, monkeypatch, algorithm):
    import s3fs

    original, completed = s3fs.S3FileSystem._call_s3, []

    async def call(self, method, **arguments):
        completed.extend(arguments.get("MultipartUpload", {}).get("Parts", ()))
        answer = await original(self, method, **arguments)
        # SeaweedFS gives none. AWS gives the one that was asked for, or one of the client's own choice.
        if method.startswith("upload_part"):
            name = "ChecksumSHA256" if algorithm else "ChecksumCRC32"
            answer.get("CopyPartResult", answer)[name] = f"sum{arguments['PartNumber']}"
        return answer

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", call)
    options = {"ChecksumAlgorithm": algorithm} if algorithm else {}
    monkeypatch.setitem(fsspec.config.conf["s3"], "s3_additional_kwargs", options)
    storage.write_bytes(f"{url}/file", data := os.urandom(6 * MB))
    storage.link(f"{url}/file", f"{url}/copy")

    checksums = [{name: value for name, value in part.items() if name.startswith("Checksum")} for part in completed]
    assert checksums == [{"ChecksumSHA256": f"sum{number}"} if algorithm else {} for number in (1, 2, 1, 2)]
    assert server.get(f"{url}/copy") == data
