import time
from types import SimpleNamespace

import pytest
import torch

import trainhooks as th
from tests.training import Job, StopAt, names
from trainhooks.hooks.overhead import OverheadBudget


@pytest.mark.parametrize(
    ("arguments", "kept"),
    [
        ({}, "epoch_1 epoch_2 epoch_3 epoch_4 epoch_5"),
        ({"every_epochs": 2}, "epoch_2 epoch_4 epoch_5"),
        ({"every_epochs": 2, "save_last": False}, "epoch_2 epoch_4"),
        ({"every_epochs": None, "every_steps": 7}, "iter_7 iter_14 epoch_5"),
        ({"every_steps": 2, "keep_last": 3}, "epoch_4 iter_14 epoch_5"),
        ({"at_epochs": [1, 3], "keep_last": 1}, "epoch_1 epoch_3 epoch_5"),
        ({"keep_every_epochs": 2, "keep_last": 1}, "epoch_2 epoch_4 epoch_5"),
    ],
)
def test_triggers_and_limits(tmp_path, arguments, kept):
    Job(tmp_path).train(5, [th.CheckpointHook(**arguments)])
    assert names(tmp_path) == kept.split()
    assert len(list(tmp_path.glob("*.pth"))) == 2 * len(kept.split())


def test_retention_outlasts_restarts_and_at_epochs_outlasts_the_config(tmp_path):
    Job(tmp_path).train(5, [th.CheckpointHook(keep_last=2, at_epochs=[1]), StopAt(8)])
    (tmp_path / "epoch_2.txt").write_text("my notes")
    Job(tmp_path).train(5, [th.CheckpointHook(keep_last=2)])
    assert names(tmp_path) == ["epoch_1", "epoch_4", "epoch_5"]
    assert (tmp_path / "epoch_2.txt").read_text() == "my notes"


def test_minutes_count_from_the_last_save_of_any_kind(tmp_path, monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    with Job(tmp_path).open([th.CheckpointHook(every_minutes=10, save_last=False)], background=False) as run:
        for step in range(1, 10):
            now[0] += 4 * 60
            run.step_end()
            if step == 4:
                run.save()
    assert names(tmp_path) == ["iter_3", "iter_4", "iter_7"]


def test_without_optimizers_only_a_preemption_stores_them(tmp_path, caplog):
    Job(tmp_path).train(2, [th.CheckpointHook(save_optimizers=False), StopAt(4)])
    assert torch.load(tmp_path / "epoch_1_trainer_state.pth")["optimizer"] == {}
    assert torch.load(tmp_path / "iter_4_trainer_state.pth")["optimizer"]["state"]
    Job(tmp_path / "b").train(2, [th.LoadCheckpointHook(resume_from=tmp_path / "epoch_1")])
    assert "the optimizer starts afresh" in caplog.text


def test_max_overhead_saves_at_once_to_learn_the_cost(tmp_path):
    Job(tmp_path).train(1, [th.CheckpointHook(every_epochs=None, save_last=False, max_overhead=1e-9)])
    assert [(item.name, item.reasons) for item in th.list_checkpoints(tmp_path)] == [("iter_1", ("max_overhead",))]


@pytest.mark.parametrize(("stall", "slowdown"), [(0.5, 0.0), (0.1, 0.05), (3.0, 0.1)])
def test_max_overhead_spends_its_share_on_stalls_and_stolen_time(stall, slowdown):
    saves = SimpleNamespace(started_at=0.0, stall_seconds=stall, is_busy=False)
    now, steps = 1.0, 200_000
    budget = OverheadBudget(0.01, lambda: now)
    for _ in range(steps):
        now += 0.1 + slowdown * saves.is_busy
        saves.is_busy = bool(saves.started_at) and now < saves.started_at + stall + 2
        if budget.is_due(saves if saves.started_at else None):
            saves.started_at, saves.is_busy = now, True
            now += stall
    assert (now - 1) / (steps * 0.1) - 1 == pytest.approx(0.01, rel=0.05)


@pytest.mark.parametrize(
    "arguments",
    [
        {"keep_last": 0},
        {"every_steps": 1.5},
        {"every_epochs": True},
        {"every_minutes": -1},
        {"at_epochs": ["3"]},
        {"save_last": "no"},
        {"max_overhead": 5},
    ],
)
def test_bad_value_is_named(arguments):
    with pytest.raises(th.UsageError, match=next(iter(arguments))):
        th.CheckpointHook(**arguments)


def test_users_own_copy_and_save_in_the_folder_are_never_pruned(tmp_path):
    job = Job(tmp_path).train(1)
    for path in list(tmp_path.glob("epoch_1*")):
        (tmp_path / path.name.replace("epoch_1", "keep_me")).write_bytes(path.read_bytes())
    th.CheckpointProcessor().save_checkpoints(job.state, tmp_path / "epoch_0")
    Job(tmp_path).train(4, [th.CheckpointHook(keep_last=2)])
    assert names(tmp_path) == ["epoch_0", "keep_me", "epoch_3", "epoch_4"]
