"""A trainer that owns its loop tells the run where each epoch begins."""

import pytest
import torch

import trainhooks as th
from tests.training import Job, StopAt, assert_same


class Stages(th.Hook):
    def __init__(self):
        self.epochs = []

    def before_epoch(self, context):
        self.epochs.append(context.progress.epoch)


def fit(job, hooks):
    with job.open(hooks) as run:
        job.began_within_an_epoch = run.in_epoch
        for epoch in range(run.progress.epoch, 2):
            assert run.epoch_start(2) == epoch
            shift = torch.randn(4)
            for x, y in run.batches(job.loader):
                job.step(x + shift, y)
                run.step_end()
            job.scheduler.step()
            run.epoch_end()
    return job


@pytest.mark.parametrize("stop", [*({"step": step} for step in range(1, 7)), {"epoch": 1}], ids=str)
def test_stop_anywhere_resumes_exactly_and_begins_each_epoch_once(tmp_path, stop):
    stages = Stages()
    with pytest.raises(SystemExit):
        fit(Job(tmp_path / "run"), [stages, StopAt(**stop)])
    resumed = fit(Job(tmp_path / "run", seed=1), [stages])
    assert_same(resumed.weights, fit(Job(tmp_path / "straight"), []).weights)
    assert stages.epochs == [0, 1]
    assert resumed.began_within_an_epoch == ("step" in stop)


def test_last_epoch_is_saved_as_it_ends(tmp_path):
    fit(Job(tmp_path), [th.CheckpointHook(None)])
    assert [(item.name, item.reasons) for item in th.list_checkpoints(tmp_path)] == [("epoch_2", ("last",))]


def test_epoch_that_was_not_ended_is_named(tmp_path):
    with pytest.raises(th.UsageError, match="Call epoch_end"), Job(tmp_path).open() as run:
        run.epoch_start()
        run.epoch_start()
