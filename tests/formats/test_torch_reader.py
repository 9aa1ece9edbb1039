import pickle
import zipfile
from collections import Counter, OrderedDict

import pytest
import torch

from trainhooks.errors import FormatError
from trainhooks.formats import torch_file, torch_reader, torch_writer
from trainhooks.tensors.equality import same_bits
from trainhooks.tensors.identity import identity


def written(path, value, write=torch_writer.write):
    with open(path, "wb") as file:
        write(file, value)
    return path


def quickly(path):
    with zipfile.ZipFile(path) as archive:
        return torch_reader.read(str(path), path.stat().st_size, archive.infolist())


def as_ours(path):
    with open(path, "rb") as file:
        return torch_file.read(file, str(path), foreign=False)


def with_pickle(path, pickled):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, pickled(content) if name.endswith("data.pkl") else content)
    return path


@pytest.mark.parametrize("write", [torch_writer.write, lambda file, value: torch.save(value, file)])
def test_it_gives_what_torch_load_does(tmp_path, write):
    grid = torch.randn(4, 6)
    dtypes = (torch.float64, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.int16, torch.int8)
    tensors = OrderedDict(
        {str(dtype): (grid * 9).to(dtype) for dtype in (*dtypes, torch.uint8, torch.bool, torch.cfloat, torch.cdouble)}
    )
    tensors |= {"grid": grid, "tied": grid.detach(), "turned": grid.t(), "part": grid[1:3, ::2], "one": grid[2, 3]}
    tensors |= {"empty": torch.empty(0, 3), "expanded": torch.ones(1).expand(5)}
    tensors._metadata = {"": {"version": 2}}
    rest = [None, True, -(2**70), 0.1, "é" * 99, (1, [2]), Counter("aab"), torch.Size([2]), torch.bfloat16]
    path = written(tmp_path / "a.pth", {"tensors": tensors, "rest": rest}, write)
    ours, theirs = quickly(path), torch.load(path, weights_only=True)
    assert ours["rest"] == rest and list(map(type, ours["rest"])) == list(map(type, rest))
    ours, theirs = ours["tensors"], theirs["tensors"]
    assert type(ours) is OrderedDict and list(ours) == list(tensors) and ours._metadata == tensors._metadata
    for name, tensor in theirs.items():
        assert same_bits(ours[name], tensor) and identity(ours[name])[1:] == identity(tensor)[1:]
    assert identity(ours["grid"]) == identity(ours["tied"])
    ours["part"].zero_()
    assert not ours["grid"][1, 0] and same_bits(quickly(path)["tensors"]["grid"], grid)


@pytest.mark.parametrize(
    "value",
    [
        torch.nn.Parameter(torch.ones(2)),
        torch.ones(2, requires_grad=True),
        torch.ones(2).to(torch.float8_e5m2),
        torch.ones(2, dtype=torch.cfloat).conj(),
        torch.eye(2).to_sparse(),
    ],
)
def test_unusual_tensors_are_left_to_torch(tmp_path, value):
    path = written(tmp_path / "a.pth", [value])
    with pytest.raises(torch_reader.UnusualError):
        quickly(path)
    assert repr(as_ours(path)) == repr([value])


def test_a_pickle_can_neither_run_code_nor_change_a_class(tmp_path):
    class Opens:
        def __reduce__(self):
            return open, (str(tmp_path / "made"), "w")

    path = written(tmp_path / "a.pth", [])
    with pytest.raises(FormatError, match="without running code"):
        as_ours(with_pickle(path, lambda _: pickle.dumps(Opens(), 2)))
    sets_attribute = b"\x80\x02ccollections\nCounter\nN}X\x04\0\0\0markK\x01s\x86b."
    with pytest.raises(FormatError):
        as_ours(with_pickle(path, lambda _: sets_attribute))
    assert not (tmp_path / "made").exists() and not hasattr(Counter, "mark")


@pytest.mark.parametrize(("count", "cause"), [(1, "another size"), (2, "out of bounds")])
def test_no_tensor_reaches_past_its_record(tmp_path, count, cause):
    def widened(pickled):
        parts = pickled.split(b"K\x4d")
        return b"K\x4d".join(parts[:count]) + b"K\x4e" + b"K\x4d".join(parts[count:])

    with pytest.raises(torch_reader.UnusualError, match=cause):
        quickly(with_pickle(written(tmp_path / "a.pth", torch.ones(0x4D)), widened))


def test_a_pickle_cannot_make_a_function_call_itself(tmp_path):
    calls_itself = b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\nq\0(h\0)NNtb)R."
    with pytest.raises(FormatError):
        as_ours(with_pickle(written(tmp_path / "a.pth", []), lambda _: calls_itself))


def test_an_offset_that_wraps_around_is_refused(tmp_path):
    offset = b"\x8a\x08" + (2**62 - 1000).to_bytes(8, "little")
    path = written(tmp_path / "a.pth", torch.ones(4))
    with pytest.raises(torch_reader.UnusualError, match="starts after"):
        quickly(with_pickle(path, lambda pickled: pickled.replace(b"QK\0", b"Q" + offset)))
