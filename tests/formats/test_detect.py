import gzip
import io
import pickle

import pytest

from tests.formats.samples import SAMPLES
from trainhooks.errors import DamageError, FormatError
from trainhooks.formats import detect


@pytest.mark.parametrize(
    ("content", "named"),
    [
        (b"version https://git-lfs.github.com/spec/v1\r\noid sha256:4d7a\r\nsize 12345\r\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html><html><body>Sign in</body></html>", "HTML"),
        ("<html>404</html>".encode("utf-16"), "HTML"),
        (b'<?xml version="1.0"?><Error><Code>AccessDenied</Code></Error>', "XML page"),
        (b'{"error": "Entry not found"}', "JSON text"),
        (b"", "empty"),
        (bytes(4096), "unfinished download"),
        (gzip.compress(b"weights", mtime=0), "gzip"),
        (pickle.dumps({"some": "weights"}), "plain pickle"),
        (b"Access to this model is restricted.", "Access to this model"),
    ],
)
def test_what_was_downloaded_in_place_of_weights_is_named(content, named):
    with pytest.raises(FormatError, match=rf"model\.bin .*{named}"):
        detect.read_file(io.BytesIO(content), "model.bin")


@pytest.mark.parametrize(
    "sample", ["lightning/last.ckpt", "legacy/model.pth", "legacy/expected.safetensors", "mindspore/dtypes.ckpt"]
)
def test_a_cut_off_download_is_named(sample):
    data = (SAMPLES / sample).read_bytes()
    for length in [1, 3, 9, *range(20, len(data), len(data) // 17), len(data) - 1]:
        with pytest.raises(DamageError, match="cut off"):
            detect.read_file(io.BytesIO(data[:length]), "x")
