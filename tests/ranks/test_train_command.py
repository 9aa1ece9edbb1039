"""``torchrun -m trainhooks train``."""

import shutil

import torch

from tests.ranks.launching import torchrun
from tests.training import assert_same


def train(folder):
    settings = ["trainer.max_epochs=2", "loader.batch_size=128", "trainer.accumulate_batches=2"]
    settings += ["hooks.checkpoint.every_steps=2", "hooks.checkpoint.keep_last=null"]
    done = torchrun(2, "-m", "trainhooks", "train", f"run_dir={folder}", *settings, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0, done.stdout
    trainer = torch.load(folder / "epoch_2_trainer_state.pth")
    random = [rank["random"] for rank in trainer["ranks"]]
    return done.stdout, [torch.load(folder / "epoch_2.pth"), trainer["optimizer"], random]


def test_two_ranks_resume_within_an_epoch_to_the_same_bits(tmp_path):
    _, expected = train(tmp_path / "straight")
    # What a job that was killed after its first save leaves behind.
    (tmp_path / "run").mkdir()
    for name in ("iter_2.pth", "iter_2_trainer_state.pth", "iter_2.json"):
        shutil.copy(tmp_path / "straight" / name, tmp_path / "run")
    output, resumed = train(tmp_path / "run")
    assert "iter_2: step 2, epoch 0, batch 4" in output
    assert len(resumed[-1]) == 2
    assert_same(resumed, expected)


def test_two_ranks_resume_an_endless_stream_to_the_same_bits(tmp_path):
    def launch(folder):
        settings = ["model._target_=tests.config.own_code.Net", "data._target_=tests.config.own_code.stream"]
        settings += ["trainer.max_steps=5", "trainer.validate_every_steps=2", "hooks.checkpoint.every_steps=1"]
        settings += ["hooks.checkpoint.keep_last=null", f"run_dir={folder}"]
        done = torchrun(2, "-m", "trainhooks", "train", *settings, CUDA_VISIBLE_DEVICES="")
        assert (done.returncode, "WARNING" in done.stdout) == (0, False), done.stdout
        return torch.load(folder / "iter_5.pth")

    expected = launch(tmp_path / "straight")
    (tmp_path / "run").mkdir()
    for file in (tmp_path / "straight").glob("iter_3*"):
        shutil.copy(file, tmp_path / "run")
    assert_same(launch(tmp_path / "run"), expected)
