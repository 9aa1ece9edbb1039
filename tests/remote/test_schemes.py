"""Other fsspec schemes, and URLs that cannot work."""

import sys
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.asyn_wrapper import AsyncFileSystemWrapper
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from fsspec.spec import AbstractBufferedFile

import trainhooks as th
from tests.training import Job, StopAt, assert_same, names
from trainhooks import storage
from trainhooks.folder import commit


class Upload(AbstractBufferedFile):
    """Published on close, unless autocommit is off."""

    def _upload_chunk(self, final=False):
        self.sent = getattr(self, "sent", b"") + self.buffer.getvalue()
        if final and self.autocommit:
            self.commit()

    def commit(self):
        self.fs.sync_fs.pipe_file(self.path, self.sent)


class ObjectStore(AsyncFileSystemWrapper):
    """Shaped like the clients of other clouds."""

    protocol = "objects"

    def __init__(self, **options):
        super().__init__(fsspec.filesystem("memory"), asynchronous=False, **options)

    @classmethod
    def _strip_protocol(cls, path):
        return "/" + path.removeprefix("objects://").lstrip("/")

    def open(self, path, mode="rb", **options):
        path = self._strip_protocol(path)
        return self.sync_fs.open(path, mode) if mode == "rb" else Upload(self, path, mode, **options)


@pytest.fixture(params=["memory", "objects", "file", "local"])
def folder(request, tmp_path, monkeypatch):
    monkeypatch.setitem(_registry, "objects", ObjectStore)
    if request.param in ("file", "local"):
        return f"{request.param}://{tmp_path}/run"
    monkeypatch.setattr(MemoryFileSystem, "store", {})
    monkeypatch.setattr(MemoryFileSystem, "pseudo_dirs", [""])
    return f"{request.param}://bucket/run"


@pytest.mark.parametrize("processor", [th.CheckpointProcessor, th.ShardedProcessor])
def test_resume_is_exact(folder, tmp_path, processor):
    def train(directory, *more, seed=0):
        return Job(directory, seed).train(2, [th.CheckpointHook(keep_last=1), *more], processor=processor())

    train(folder, StopAt(step=4))
    resumed, straight = train(folder, seed=1), train(tmp_path / "straight")

    assert_same(resumed.weights, straight.weights)
    assert_same(dict(th.load_weights(f"{folder}/output/pytorch_model.bin")), straight.weights)
    assert names(folder) == ["epoch_2"]
    assert storage.names(storage.resolve(folder)) == storage.names(str(tmp_path / "straight"))


def test_a_write_that_fails_leaves_the_old_file(folder):
    def produce(file):
        file.write(b"partial")
        raise RuntimeError("the serializer failed")

    folder = storage.resolve(folder)
    storage.make_folder(folder)
    storage.write_bytes(f"{folder}/file", b"old")
    with pytest.raises(RuntimeError, match="serializer"):
        storage.write(f"{folder}/file", produce)

    assert storage.read_bytes(f"{folder}/file", 100) == b"old"
    assert storage.names(folder) == ["file"]


@pytest.mark.parametrize(
    ("directory", "remedy"),
    [
        ("nosuch://bucket/run", "register a handler"),
        ("s3://bucket/run", "s3 extra"),
        ("simplecache::memory://run", "Use one scheme"),
        (Path("memory://run"), "Pass URLs as str"),
    ],
)
def test_a_url_that_cannot_work_never_becomes_a_local_folder(tmp_path, monkeypatch, directory, remedy):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(_registry, "s3", raising=False)
    monkeypatch.setitem(sys.modules, "s3fs", None)

    for action in (lambda: Job(directory).train(1), lambda: names(directory), lambda: th.load_weights(directory)):
        with pytest.raises(th.UsageError, match=remedy):
            action()
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("folder", ["objects"], indirect=True)
def test_a_store_without_a_lease_is_named_once(folder, caplog):
    Job(folder).train(2)
    assert caplog.text.count("has no locks or conditional writes") == 1


@pytest.mark.parametrize("folder", ["objects"], indirect=True)
def test_azure_is_not_left_to_finish_a_copy_whose_source_then_goes(folder, monkeypatch):
    class CopiesLate(ObjectStore):
        def __init__(self, **options):
            super().__init__(**options)
            self.cp_file = lambda source, target: self.sync_fs.pipe_file(target, b"")

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("az://"))

    monkeypatch.setitem(_registry, "az", CopiesLate)
    storage.write_bytes("az://bucket/run/epoch_1.pth", b"evidence")
    place = commit.copy_aside("az://bucket/run/epoch_1", [".pth"])

    assert storage.read_bytes(f"{place}/epoch_1.pth", 100) == b"evidence"


@pytest.mark.parametrize("folder", ["objects"], indirect=True)
def test_a_zonal_bucket_is_refused_before_anything_is_written(folder, monkeypatch):
    def write(self, data):
        self.fs.sync_fs.pipe_file(self.path, bytes(data))

    monkeypatch.setattr(Upload, "finalize_on_close", False, raising=False)
    monkeypatch.setattr(Upload, "write", write)
    with pytest.raises(th.UsageError, match="zonal bucket"):
        Job(folder).open().__enter__()
    assert not MemoryFileSystem.store
