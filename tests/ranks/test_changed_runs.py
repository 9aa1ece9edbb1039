"""``output_from``, forks and ``override`` on several ranks."""

import pytest
import torch

import trainhooks as th
from tests.ranks.jobs import Gathered, Replicated, Sharded, whole
from tests.training import assert_same, names

pytestmark = pytest.mark.ranks(2)
every_job = pytest.mark.parametrize("kind", [Replicated, Sharded, Gathered])


@every_job
def test_outputs_hold_the_average_whole(folder, kind):
    job = kind(folder)
    job.train(1, processor=job.processor(output_from="average"))
    expected = job.weights | whole(job.average.values)
    expected["second.weight"] = expected["first.weight"]
    found = th.load_weights(folder / "output")
    assert_same(
        {name: found[name] for name in found if "running" not in name},
        {name: expected[name] for name in expected if "running" not in name},
    )


@every_job
def test_a_fork_carries_on_from_its_parents_best(folder, kind):
    def hooks(*more):
        return [th.CheckpointHook(), th.BestCheckpointHook("score", restore_best=True), *more]

    parent = kind(folder / "parent").train(2, hooks(), [2, 1])
    fork = kind(folder / "fork").train(3, hooks(th.LoadCheckpointHook(resume_from=parent.directory)), [0, 0, 1.5])
    assert names(fork.directory) == ["inherited_epoch_1", "epoch_3"]
    assert_same(fork.weights, parent.weights)
    assert_same(dict(th.load_weights(fork.directory / "output_best")), parent.weights)


@every_job
def test_a_new_rate_is_taken_on_every_rank(folder, kind):
    kind(folder).train(1)
    job = kind(folder)
    job.optimizer = torch.optim.AdamW(job.model.parameters(), lr=0.2)
    job.scheduler = torch.optim.lr_scheduler.StepLR(job.optimizer, 1, 0.25)
    job.train(2, [th.CheckpointHook(), th.LoadCheckpointHook(override=("lr", "lr_scheduler"))])
    assert job.optimizer.param_groups[0]["lr"] == 0.2 / 16
