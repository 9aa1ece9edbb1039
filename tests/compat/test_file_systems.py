import inspect

import fsspec
from iopath.common import file_io

from trainhooks.compat.file_systems import iopath_handlers, is_s3, without_scheme


def test_iopath_handlers_come_with_the_longer_of_two_prefixes_first(monkeypatch):
    class Handler(file_io.PathHandler):
        def _get_supported_prefixes(self):
            return ["store://", "store://fast/"]

    monkeypatch.setattr(file_io, "g_pathmgr", file_io.PathManager())
    file_io.g_pathmgr.register_handler(handler := Handler())
    assert list(iopath_handlers().items()) == [("store://fast/", handler), ("store://", handler)]


def test_a_path_without_its_scheme_is_spelt_as_in_a_listing(tmp_path):
    (tmp_path / "a").touch()
    fs = fsspec.filesystem("file")
    assert fs.ls(str(tmp_path)) == [without_scheme(fs, f"file://{tmp_path}/a")]


def test_s3fs_is_recognised_and_has_the_coroutine_for_one_request():
    """The tests in tests/remote send the requests to a server."""
    s3 = fsspec.get_filesystem_class("s3")
    assert is_s3(s3) and not is_s3(fsspec.get_filesystem_class("memory"))
    assert inspect.iscoroutinefunction(s3._call_s3)
    inspect.signature(s3._call_s3).bind(None, "head_object", Bucket="a", Key="b")
