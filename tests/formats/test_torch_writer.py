import io
import os
import zipfile

import numpy as np
import pytest
import torch

from tests.training import assert_same
from trainhooks import storage
from trainhooks.formats import torch_writer
from trainhooks.saving.staging import HostBuffers


def write(path, value):
    storage.write(str(path), lambda file: torch_writer.write(file, value))


@pytest.mark.parametrize("mmap", [True, False])
def test_torch_and_zipfile_read_what_we_write(tmp_path, mmap):
    state = torch.nn.BatchNorm1d(3).state_dict()
    state.update(large=torch.randn(3 << 20), odd=torch.arange(3, dtype=torch.int8), after=torch.randn(2, 3).t())
    state["view"] = state["large"][5:9]
    write(tmp_path / "a.pth", state)
    loaded = torch.load(tmp_path / "a.pth", weights_only=True, mmap=mmap)
    assert_same(loaded, state)
    assert loaded._metadata == state._metadata
    assert loaded["view"].data_ptr() == loaded["large"][5:].data_ptr()
    assert loaded["after"].data_ptr() % 64 == 0
    assert zipfile.ZipFile(tmp_path / "a.pth").testzip() is None


def test_more_records_than_a_plain_zip_can_count(tmp_path):
    storages = [torch.tensor(index) for index in range(66_000)]
    write(tmp_path / "a.pth", storages)
    assert len(zipfile.ZipFile(tmp_path / "a.pth").namelist()) == 66_003
    assert torch._C.PyTorchFileReader(str(tmp_path / "a.pth")).get_record("data/65999") == (65_999).to_bytes(
        8, "little"
    )


def test_record_of_more_than_four_gibibytes(tmp_path):
    class Sparse(io.FileIO):
        """Skips over zeros, so that the test needs no disk space."""

        def write(self, data):
            return self.seek(len(data), io.SEEK_CUR) if len(data) == torch_writer.CHUNK else super().write(data)

    # Pages that are never written take no memory.
    huge = torch.frombuffer(storage.direct.allocate((4 << 30) + 8), dtype=torch.int64)
    huge[-1] = 7
    with Sparse(tmp_path / "a.pth", "w") as file:
        torch_writer.write(file, {"huge": huge, "after": torch.arange(3)})
    loaded = torch.load(tmp_path / "a.pth", weights_only=True, mmap=True)
    assert (len(loaded["huge"]), loaded["huge"][-1], loaded["after"].tolist()) == (len(huge), 7, [0, 1, 2])
    with zipfile.ZipFile(tmp_path / "a.pth") as archive:
        assert archive.getinfo("archive/data/0").file_size == huge.nbytes
        assert archive.read("archive/data/1") == torch.arange(3).numpy().tobytes()


def test_staged_tensors_reach_the_disk_from_where_they_lie_and_give_the_same_file(tmp_path, monkeypatch):
    state = {name: torch.randn(size) for name, size in (("a", 1_500_001), ("small", 7), ("b", 2_000_000))}
    write(tmp_path / "live.pth", state)
    staged, real, sources = HostBuffers().copy(state), os.pwritev, []

    def pwritev(descriptor, pieces, offset):
        sources.extend(np.frombuffer(piece, np.uint8).ctypes.data for piece in pieces)
        return real(descriptor, pieces, offset)

    monkeypatch.setattr(os, "pwritev", pwritev)
    write(tmp_path / "staged.pth", staged)
    assert {staged["a"].data_ptr(), staged["b"].data_ptr()} <= set(sources)
    assert (tmp_path / "staged.pth").read_bytes() == (tmp_path / "live.pth").read_bytes()
    assert_same(torch.load(tmp_path / "staged.pth"), state)


def test_the_quick_way_to_pickle_a_tensor_gives_torchs_own_bytes(monkeypatch):
    flat, marked = torch.arange(24.0), torch.ones(2)
    marked.note = "mine"
    state = [flat, flat[3:15].view(3, 4).t(), flat.view(torch.int64), flat[:0], flat[1], flat[:1].expand(5), marked]
    state += [flat.half(), flat.bfloat16(), flat.double(), flat.to_sparse(), torch.ones(2, requires_grad=True)]
    state += [torch.nn.Parameter(flat), torch.ones(2, dtype=torch.complex64).conj().imag]
    torch_writer.write(quick := io.BytesIO(), state)
    monkeypatch.setattr(torch_writer, "quick_reduction", lambda value: None)
    torch_writer.write(slow := io.BytesIO(), state)
    assert quick.getvalue() == slow.getvalue()
