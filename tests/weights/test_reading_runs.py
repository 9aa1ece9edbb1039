"""load_weights on what the three processors really write."""

import shutil

import pytest
import torch

import trainhooks as th
from tests.cli.commands import drifting_run, tied_model
from tests.training import Job, Net, StopAt, assert_same, contents, flip_bit
from trainhooks.weights import load_checkpoint_and_apply_kernels

FILES = {
    th.CheckpointProcessor: (".pth", "_trainer_state.pth"),
    th.SafetensorsProcessor: (".safetensors", "_trainer_state.pth"),
    th.ShardedProcessor: (".distcp", "_trainer_state.distcp"),
}


@pytest.fixture(scope="module", params=FILES, ids=lambda processor: processor.__name__)
def processor(request):
    return request.param


@pytest.fixture(scope="module")
def trained(processor, tmp_path_factory):
    """A run of two epochs, of which the first is best, and the weights after each."""
    folder = tmp_path_factory.mktemp("run")
    weights = [
        Job(folder)
        .train(epochs, [th.CheckpointHook(), th.BestCheckpointHook("score")], [2, 1], processor=processor())
        .weights
        for epochs in (1, 2)
    ]
    return folder, *weights


def damage(path):
    flip_bit(path / "__0_0.distcp" if path.is_dir() else path)


def test_every_way_of_naming_a_checkpoint_gives_its_weights(trained, processor):
    folder, first, second = trained
    for name in [*(f"epoch_1{suffix}" for suffix in ("", ".json", *FILES[processor])), "output_best"]:
        assert_same(th.load_weights(folder / name), first)
    for path in [folder, folder / "output", *(folder / "output").glob("*model.*"), th.list_checkpoints(folder)[-1]]:
        assert_same(weights := th.load_weights(path), second)
        assert list(weights) == list(second)
    Net().load_state_dict(th.load_weights(folder))


def test_a_run_falls_back_past_damage_but_a_named_checkpoint_does_not(trained, processor, tmp_path, caplog):
    folder = shutil.copytree(trained[0], tmp_path / "run")
    damage(folder / f"epoch_2{FILES[processor][0]}")
    before = contents(folder)
    assert_same(th.load_weights(folder), trained[1])
    assert "epoch_2" in caplog.text and contents(folder) == before
    with pytest.raises(th.DamageError, match="checksum"):
        th.load_weights(folder / "epoch_2")
    flip_bit(folder / "epoch_1.json")
    with pytest.raises(th.DamageError):
        th.load_weights(folder)


def test_damaged_output_weights_are_refused(trained, tmp_path):
    folder = shutil.copytree(trained[0] / "output", tmp_path / "output")
    damage(weights := next(folder.glob("*model.*")))
    for path in (folder, weights):
        with pytest.raises(th.DamageError, match="checksum"):
            th.load_weights(path)


def test_a_partial_checkpoint_warns_and_the_output_is_whole_once_the_run_ends(processor, tmp_path, caplog):
    def launch(*hooks):
        job = Job(tmp_path)
        job.model.backbone.requires_grad_(False).eval()
        return job.train(2, [th.CheckpointHook(), *hooks], processor=processor("backbone.*"))

    launch(StopAt(epoch=1))
    assert list(th.load_weights(tmp_path)) == ["head.weight", "head.bias"]
    assert "is partial" in caplog.text
    with pytest.raises(th.StorageError, match="no weights yet"):
        th.load_weights(tmp_path / "output")
    assert_same(launch().weights, th.load_weights(tmp_path / "output"))


def test_a_sharded_checkpoint_has_its_ties_and_module_versions(tmp_path):
    drifting_run(tmp_path, model := tied_model(), epochs=1, processor=th.ShardedProcessor())
    weights = th.load_weights(tmp_path)
    assert weights["head.weight"] is weights["embed.weight"]
    assert weights._metadata == model.state_dict()._metadata
    flip_bit(tmp_path / "epoch_1_trainer_state.distcp" / "rest.pth")
    assert th.load_weights(tmp_path)["head.weight"].equal(model["head"].weight)


@pytest.mark.parametrize("keys", [[], ["model"]])
def test_given_keys_a_lone_child_called_module_keeps_its_name(tmp_path, keys):
    state = {"module.weight": torch.ones(2)}
    torch.save({"model": state} if keys else state, path := tmp_path / "a.pth")
    assert list(load_checkpoint_and_apply_kernels(path, ckpt_state_dict_keys=keys)) == ["module.weight"]
