import argparse
import collections
import contextlib
import enum
import errno
import io
import mmap
import os
import subprocess
import zipfile

import numpy as np
import pytest
import torch

from tests.formats.samples import SAMPLES
from trainhooks.compat.placeholders import Placeholder
from trainhooks.errors import DamageError, FormatError, StorageError
from trainhooks.formats import detect, torch_file

both_layouts = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


class Config(dict):
    pass


class History(list):
    pass


class Mode(enum.Enum):
    FAST = 1


class Call:
    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


def saved(content, zipped=True):
    stream = io.BytesIO()
    torch.save(content, stream, _use_new_zipfile_serialization=zipped)
    return stream


@both_layouts
def test_unknown_objects_become_placeholders_and_containers_keep_their_items(zipped):
    content = {
        "w": torch.ones(2),
        "args": argparse.Namespace(lr=1),
        "mode": Mode.FAST,
        "range": range(3),
        "config": Config(a=torch.zeros(1)),
        "history": History([1, 2]),
        "counts": collections.defaultdict(list, a=[1]),
    }
    found = torch_file.read(saved(content, zipped), "x")
    assert found["w"].tolist() == [1, 1]
    assert repr(found["args"]) == "<placeholder for argparse.Namespace>"
    assert isinstance(found["mode"], Placeholder)
    assert (found["config"]["a"].tolist(), found["history"], found["counts"]) == ([0], [1, 2], {"a": [1]})


@both_layouts
def test_no_code_from_the_file_runs(tmp_path, zipped):
    marker = tmp_path / "ran"
    calls = [Call(open, str(marker), "w"), Call(subprocess.call, ["touch", str(marker)]), Call(os.mkdir, str(marker))]
    assert torch_file.read(saved({"w": torch.ones(1), "calls": calls}, zipped), "x")["w"].item() == 1
    assert not marker.exists()


@both_layouts
def test_numpy_values_are_rebuilt(zipped):
    arrays = [np.arange(6, dtype=">i4").reshape(2, 3).T, np.array(["é"]), np.array([1, "a"], object), np.zeros(0)]
    scalars = [np.float32(0.5), np.bool_(True), np.str_(""), np.int64(-3)]
    found = torch_file.read(saved([arrays, scalars], zipped), "x")
    assert [array.tolist() for array in found[0]] == [array.tolist() for array in arrays]
    assert [(type(scalar), scalar) for scalar in found[1]] == [(type(scalar), scalar) for scalar in scalars]


def test_the_users_safe_globals_are_honoured_and_left_as_they_were():
    stream = saved([argparse.Namespace(lr=1), Mode.FAST, np.ones(2)])
    with torch.serialization.safe_globals([argparse.Namespace, np.dtype]):
        before = set(torch.serialization.get_safe_globals())
        namespace, _, array = torch_file.read(stream, "x")
        assert set(torch.serialization.get_safe_globals()) == before
    assert (namespace.lr, array.tolist()) == (1, [1, 1])


def test_our_own_files_get_no_placeholders_and_trusted_ones_get_their_objects():
    stream = saved(argparse.Namespace(lr=1))
    with pytest.raises(FormatError, match="argparse.Namespace"):
        torch_file.read(stream, "x", foreign=False)
    assert torch_file.read(stream, "x", trusted=True).lr == 1


def test_a_flipped_bit_in_a_tensor_is_damage():
    data = saved({"w": torch.full((64,), 65, dtype=torch.uint8)}).getvalue()
    with pytest.raises(DamageError, match="CRC"):
        torch_file.read(io.BytesIO(data.replace(b"A" * 64, b"A" * 63 + b"@")), "x")


def test_a_flipped_bit_in_the_zip_directory_never_gives_other_values():
    data = saved(torch.full((64,), 7)).getvalue()
    entry_end = data.rindex(b"archive/data/0")
    for at in range(entry_end - 46, entry_end):
        for bit in range(8):
            with contextlib.suppress(FormatError):
                flipped = data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :]
                assert torch_file.read(io.BytesIO(flipped), "x").tolist() == [7] * 64


def test_a_file_saved_without_crcs_is_not_called_damaged():
    torch.serialization.set_crc32_options(False)
    try:
        stream = saved({"w": torch.ones(3)})
    finally:
        torch.serialization.set_crc32_options(True)
    assert torch_file.read(stream, "x")["w"].sum() == 3


def test_a_recompressed_archive_gives_its_values(tmp_path):
    path = tmp_path / "x.pt"
    with zipfile.ZipFile(saved(torch.ones(500))) as old, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    with path.open("rb") as file:
        assert torch_file.read(file, "x").tolist() == [1] * 500


@pytest.mark.parametrize("option", [mmap.MAP_PRIVATE, mmap.MAP_SHARED])
def test_writing_to_a_tensor_never_reaches_the_file(tmp_path, option):
    path = tmp_path / "x.pt"
    torch.save(torch.ones(4), path)
    before = path.read_bytes()
    with torch.serialization.set_default_mmap_options(option), path.open("rb") as file:
        torch_file.read(file, "x").zero_()
    assert path.read_bytes() == before


class FailingDisk(io.BytesIO):
    reads_left = 0

    def read(self, size=-1):
        self.reads_left -= 1
        if self.reads_left == -1:
            raise OSError(errno.EIO, "Input/output error")
        return super().read(size)


@pytest.mark.parametrize("sample", ["modelscope/epoch_2.pth", "legacy/model.pth", "mindspore/dtypes_crc.ckpt"])
def test_a_read_error_at_any_point_is_never_damage(sample):
    file = FailingDisk((SAMPLES / sample).read_bytes())
    file.reads_left = 10**6
    detect.read_file(file, "x")
    reads = 10**6 - file.reads_left
    for count in range(0, reads, 1 + reads // 100):
        file.reads_left = count
        with pytest.raises(StorageError, match="Cannot read x: Input/output error"):
            detect.read_file(file, "x")
