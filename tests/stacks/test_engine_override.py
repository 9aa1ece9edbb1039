"""``override`` and ``output_from`` through Ignite and mmengine."""

import pytest
from ignite.engine import Events

import trainhooks as th
from tests.stacks import ignite_job, mmengine_job
from tests.training import StopAt, alarms, assert_same

BOTH = th.LoadCheckpointHook(override=("lr", "lr_scheduler"))


def in_ignite(folder, hooks, lr, length):
    seen = []

    def watch(job):
        group = job.optimizer.param_groups[0]
        job.engine.add_event_handler(
            Events.ITERATION_COMPLETED, lambda: seen.extend([group["lr"], group["weight_decay"]])
        )

    ignite_job.Launch(folder, hooks, lr=lr, cycle=length, max_epochs=3, extra=watch).run()
    return seen[-8:]


def in_mmengine(folder, hooks, lr, length):
    schedulers = [
        {"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 3},
        {"type": "CosineAnnealingLR", "T_max": length, "eta_min": 1e-3},
        {"type": "CosineAnnealingMomentum", "T_max": 3 * length, "by_epoch": False},
    ]
    optimizer = {"optimizer": {"type": "AdamW", "lr": lr}, "paramwise_cfg": {"bias_lr_mult": 2}}
    launch = mmengine_job.Launch(folder, hooks, optim_wrapper=optimizer, param_scheduler=schedulers).train()
    groups = launch.runner.optim_wrapper.param_groups
    logged = [rate for entry in launch.diary.entries[-7:] for rate in entry[3]["lr"]]
    return [*logged, *(group["lr"] for group in groups), *(group["betas"][0] for group in groups)]


@pytest.mark.parametrize("launch", [in_ignite, in_mmengine])
def test_a_new_rate_and_schedule_are_told_and_then_taken(tmp_path, caplog, launch):
    launch(tmp_path / "run", [StopAt(2)], 0.05, 3)
    launch(tmp_path / "run", [StopAt(3)], 0.05, 3)
    assert not alarms(caplog)
    launch(tmp_path / "run", [StopAt(4)], 0.02, 7)
    launch(tmp_path / "run", [BOTH, StopAt(5)], 0.02, 7)
    assert launch(tmp_path / "run", [BOTH], 0.02, 7) == launch(tmp_path / "always", [th.CheckpointHook()], 0.02, 7)
    assert ["'lr'" in text and "'lr_scheduler'" in text for text in alarms(caplog)] == [True]


def test_output_from_finds_each_engines_own_average(tmp_path):
    def publishing(name):
        return {"processor": th.CheckpointProcessor(output_from=name)}

    job = ignite_job.Launch(tmp_path / "a", None, run=publishing("ignite/EMAHandler")).run()
    assert_same(dict(th.load_weights(tmp_path / "a/output")), job.ema.ema_model.state_dict())
    job = mmengine_job.Launch(tmp_path / "b", None, run=publishing("mmengine/EMAHook")).train()
    average = {name.removeprefix("module."): value for name, value in job.outcome["ema"].items() if name != "steps"}
    assert_same(dict(th.load_weights(tmp_path / "b/checkpoints/output")), average)
