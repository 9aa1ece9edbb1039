"""DeepSpeed's checkpoints and ours of an engine, read where DeepSpeed is not installed."""

import os
import sys

import pytest
import torch

import trainhooks as th
from tests.cli.commands import cli
from tests.formats.samples import SAMPLES, assert_same, copy_of, expected
from tests.training import flip_bit
from trainhooks import tools
from trainhooks.formats.pieces import Cut
from trainhooks.weights import load_weights
from trainhooks.weights.reading import read_checkpoint

ALL = pytest.mark.parametrize("sample", ["deepspeed/zero_2", "deepspeed/zero_3", "deepspeed/parts"])


def one(folder, pattern):
    [path] = folder.rglob(pattern)
    return path


@ALL
def test_the_whole_weights_come_under_plain_names(sample, tmp_path):
    weights = load_weights(saved := SAMPLES / sample / "saved")
    tools.export(saved, tmp_path / "whole.safetensors")

    assert_same(weights, expected(sample))
    assert_same(load_weights(tmp_path / "whole.safetensors"), expected(sample))
    assert weights["first.weight"] is weights["second.weight"]
    assert "deepspeed" not in sys.modules


@ALL
def test_the_tools_see_one_whole_model(sample):
    saved = SAMPLES / sample / "saved"
    assert tools.verify(saved).ok
    assert tools.diff(saved, SAMPLES / sample / "expected.safetensors").identical
    assert "5x4" in cli("inspect", saved).out


def test_one_ranks_file_stands_for_its_folder():
    path = one(SAMPLES / "deepspeed/zero_3", "zero_pp_rank_1_*model_states.pt")
    assert_same(load_weights(path), expected("deepspeed/zero_3"))


@pytest.mark.parametrize(
    ("sample", "file"),
    [
        ("zero_2", "*rank_1_*optim_states.pt"),
        ("zero_3", "*rank_0_*optim_states.pt"),
        ("zero_3", "*rank_1_*model_states.pt"),
        ("parts", "1.safetensors"),
    ],
)
def test_a_part_that_is_damaged_or_missing_is_named(tmp_path, sample, file):
    path = one(folder := copy_of(f"deepspeed/{sample}/saved", tmp_path), file)
    flip_bit(path, 200)
    assert not tools.verify(folder).ok
    with pytest.raises(th.DamageError, match=path.name):
        load_weights(folder)
    path.unlink()
    with pytest.raises(th.DamageError, match=path.name.removeprefix("bf16_")):
        load_weights(folder)


def test_a_model_that_was_split_is_refused(tmp_path):
    path = one(folder := copy_of("deepspeed/zero_2/saved", tmp_path), "mp_rank_00_model_states.pt")
    os.link(path, path.with_name("mp_rank_01_model_states.pt"))
    with pytest.raises(th.FormatError, match="mp_rank_01_model_states.pt, so the model was split"):
        load_weights(folder)


def test_latest_may_name_only_a_folder_beside_it(tmp_path):
    folder = copy_of("deepspeed/zero_2/saved", tmp_path)
    (folder / "latest").write_text("../copy")
    with pytest.raises(th.DamageError, match="no folder beside it"):
        load_weights(folder)


@pytest.mark.parametrize("shape", [(3,), (1 << 40,)])
def test_shapes_that_do_not_fit_the_partitions_are_refused(tmp_path, shape):
    folder = copy_of("deepspeed/zero_2/saved", tmp_path)
    model = read_checkpoint(path := one(folder, "mp_rank_00_model_states.pt"))
    model["param_shapes"][1]["first.weight"] = torch.Size(shape)
    torch.save({key: model[key] for key in ("module", "param_shapes", "shared_params", "buffer_names")}, path)
    with pytest.raises(th.FormatError, match="partition"):
        load_weights(folder)


@pytest.mark.parametrize(("offset", "chunk"), [(0, 3), (0, 10), (7, 4), (8, 4), (5, 1)])
def test_every_element_is_in_one_ranks_piece(offset, chunk):
    cut = Cut((2, 5), offset, chunk)
    pieces = [(rank, cut.of_rank(rank)) for rank in range(20) if cut.of_rank(rank)]
    assert [index for _, piece in pieces for index in piece] == list(range(10))
    assert list(cut.over(range(10))) == pieces
