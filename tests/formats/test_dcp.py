import contextlib
import io
import os
import pickle

import pytest
import torch

from tests.formats.samples import SAMPLES, assert_same, copy_of, expected, flip
from tests.formats.test_torch_file import Call
from tests.weights.models import open_weights
from trainhooks.errors import DamageError, FormatError, MismatchError
from trainhooks.formats import dcp
from trainhooks.weights.reading import load_weights, read_checkpoint

FOLDER = SAMPLES / "dcp/checkpoint"


@pytest.fixture
def opened():
    with contextlib.ExitStack() as stack:
        files = {path.name: stack.enter_context(path.open("rb")) for path in FOLDER.iterdir()}
        yield dcp.read_metadata(files[".metadata"], "x"), files.__getitem__
        assert not any(file.closed for file in files.values())


def test_targets_are_filled_from_the_shards_of_two_ranks(opened):
    wanted = {f"model.{key}": value for key, value in expected("dcp").items()}
    targets = {key: torch.zeros_like(value) for key, value in wanted.items()}
    dcp.read_into(*opened, targets)
    assert_same(targets, wanted)
    assert dcp.read_value(*opened, "optimizer.param_groups.0.betas") == (0.9, 0.999)


@pytest.mark.parametrize("wrong", ["model.head.weight", "model.absent"])
def test_a_target_that_does_not_fit_is_named_and_nothing_is_written(opened, wrong):
    targets = {"model.head.bias": torch.zeros(3), wrong: torch.zeros(9)}
    with pytest.raises(MismatchError, match=wrong):
        dcp.read_into(*opened, targets)
    assert not targets["model.head.bias"].any()


def test_metadata_past_the_limit_is_refused_unread(tmp_path):
    folder = copy_of("dcp/checkpoint", tmp_path)
    os.truncate(folder / ".metadata", dcp.MAX_METADATA_BYTES + 1)
    with pytest.raises(FormatError, match="over 1024 MiB, the limit"):
        load_weights(folder)


def test_the_whole_state_comes_back_nested():
    state = read_checkpoint(FOLDER)
    assert isinstance(state["optimizer"]["param_groups"], list)
    assert state["optimizer"]["state"]["head.weight"]["exp_avg"].shape == (3, 7)


def test_opened_weights_know_their_shapes_before_anything_is_read():
    assert open_weights(FOLDER).outline["head.weight"].shape == (3, 7)


def test_metadata_runs_no_code(tmp_path):
    with pytest.raises(DamageError, match="not the metadata"):
        dcp.read_metadata(io.BytesIO(pickle.dumps(Call(os.mkdir, str(tmp_path / "ran")))), "x")
    assert not (tmp_path / "ran").exists()


def test_no_part_lies_outside_the_folder():
    data = (FOLDER / ".metadata").read_bytes().replace(b"__0_0.distcp", b"../00.distcp")
    with pytest.raises(FormatError, match="outside its folder"):
        dcp.read_metadata(io.BytesIO(data), "x")


@pytest.mark.parametrize("name", [".metadata", "__1_0.distcp"])
def test_a_cut_off_or_missing_file_is_damage(tmp_path, name):
    path = copy_of("dcp/checkpoint", tmp_path) / name
    os.truncate(path, 700)
    with pytest.raises(DamageError, match=name):
        read_checkpoint(path.parent)
    path.unlink()
    with pytest.raises(DamageError, match=name):
        read_checkpoint(path.parent)


def test_a_flipped_bit_in_a_shard_is_damage(tmp_path):
    path = copy_of("dcp/checkpoint", tmp_path) / "__0_0.distcp"
    flip(path, path.read_bytes().index(expected("dcp")["head.weight"][0].numpy().tobytes()))
    with pytest.raises(DamageError, match="model.head.weight.*CRC"):
        load_weights(path.parent)
