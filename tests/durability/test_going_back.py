"""A kill or a power cut after any storage operation leaves the history whole and a rollback exact."""

import functools
import os
import shutil
from unittest import mock

import torch

import trainhooks as th
from tests.durability import disk


def launch(folder, batches):
    """The weight is the sum of the batches, and only the last step has a score."""
    model, hooks = torch.nn.Linear(1, 1, bias=False), [th.CheckpointHook(None, 1), th.BestCheckpointHook("score")]
    model.weight.data.zero_()
    with th.Run(folder, model=model, hooks=hooks, background=False) as run:
        for _ in run.epochs(1 if batches else 0):
            for batch in run.batches(batches):
                model.weight.data += batch
                run.step_end({"sum": model.weight, "score": 1 if batch == 100 else None})
    return model.weight.item()


def crashes(root, action):
    """Each folder that a crash during ``action`` could leave, and whether the action had returned."""
    done = []
    with disk.Recorder(root, lambda: len(done)).recording() as recorder:
        action()
        done.append(True)
    found = {}
    for event, pictures in disk.after_power_cuts(recorder.events):
        for picture in {disk.picture(disk.after_kill(event), event.data), *pictures}:
            found[picture] = max(found.get(picture, 0), event.reported)
    with mock.patch.object(os, "fsync"):
        for picture, reported in found.items():
            shutil.rmtree(root)
            disk.lay_out(root, picture)
            yield reported


def test_history_is_whole_after_any_crash(tmp_path, caplog):
    for _ in crashes(tmp_path, functools.partial(launch, tmp_path, [1, 10])):
        launch(tmp_path, [1, 10])
        assert [row["sum"] for row in th.tools.history(tmp_path)] == [1, 11]
    assert "The history" not in caplog.text


def test_decision_is_whole_or_absent_and_stands_once_it_was_reported(tmp_path):
    launch(tmp_path, [1, 10, 100])
    for reported in crashes(tmp_path, lambda: th.tools.rollback(tmp_path, "iter_1", skip_batches=1)):
        assert launch(tmp_path, [1, 10, 100]) in ([101] if reported else [101, 111])


def test_rollback_is_carried_out_whole_after_any_crash(tmp_path):
    launch(tmp_path, [1, 100])
    th.tools.rollback(tmp_path, "iter_1", skip_batches=1)
    later = (tmp_path / "iter_2.pth").read_bytes()
    for _ in crashes(tmp_path, functools.partial(launch, tmp_path, [])):
        assert launch(tmp_path, [1, 100]) == 1
        assert later in {path.read_bytes() for path in tmp_path.glob("set_aside/*/iter_2.pth")}
        assert th.load_weights(tmp_path / "output")["weight"].item() == 1
        assert not (tmp_path / "output_best/pytorch_model.bin").exists()
