"""Save on two ranks, and resume on one and on three."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import trainhooks as th
from tests.ranks.jobs import Gathered, Replicated, Sharded, bare, from_all, shard, whole
from tests.training import Augmented, StopAt, assert_same

KINDS = {"replicated": Replicated, "sharded": Sharded, "gathered": Gathered}
SAMPLES = 40


def on(count):
    return pytest.mark.ranks(count, after="test_two_ranks_stop_within_an_epoch")


def job_of(kind, directory, **arguments):
    job = KINDS[kind](directory, every=2, **arguments)
    job.loader = th.ResumableLoader(Augmented(SAMPLES), batch_size=4, shuffle=True, seed=0)
    job.targets, step = [], job.step

    def noting(x, y):
        job.targets += y[:, 0].tolist()
        step(x, y)

    job.step = noting
    return job


def mean_gradient(job):
    gradients = from_all(whole(job.average.model.head.weight.grad))
    return sum(gradients) / len(gradients)


@pytest.mark.ranks(2)
def test_two_ranks_stop_within_an_epoch(folder, rank):
    for kind in KINDS:
        job = job_of(kind, folder / kind).train(1, [StopAt(3)])
        assert job.exit_code == 75
        facts = {"everything": job.everything, "targets": job.targets, "gradient": mean_gradient(job)}
        torch.save(facts, folder / f"{kind}-{rank}.pt")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "wrap",
    [
        pytest.param(bare, marks=on(1), id="one_plain"),
        pytest.param(shard, marks=on(1), id="one_sharded"),
        pytest.param(DistributedDataParallel, marks=on(3), id="three_replicated"),
        pytest.param(shard, marks=on(3), id="three_sharded"),
    ],
)
def test_another_number_of_ranks_carries_on(folder, earlier, rank, kind, wrap, caplog):
    saved = [torch.load(earlier / f"{kind}-{old}.pt") for old in range(2)]
    job = job_of(kind, folder, wrap=wrap, seed=7)
    started_with = torch.get_rng_state()
    with job.open([th.LoadCheckpointHook(resume_from=earlier / kind), th.CheckpointHook()]) as run:
        shared, weights, seen, random = job.everything
        assert_same([shared, weights], saved[0]["everything"][:2])
        assert_same([seen, random], saved[rank]["everything"][2:] if rank < 2 else [[], started_with])
        torch.testing.assert_close(mean_gradient(job), saved[0]["gradient"])
        job.every = 1
        for _ in run.epochs(1):
            for batch in run.batches(job.loader):
                job.step(*batch)
                run.step_end()
    world_size = dist.get_world_size()
    assert (f"saved on 2 ranks and resumed on {world_size}" in caplog.text) == (rank == 0)
    targets = [value for part in (saved[0]["targets"], saved[1]["targets"], *from_all(job.targets)) for value in part]
    assert len(set(targets)) == SAMPLES
    assert len(targets) - SAMPLES < world_size
    assert_same(dict(th.load_weights(folder / "output")), from_all(job.weights)[0])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("kind", [Replicated, Sharded])
def test_three_ranks_resume_exactly(folder, kind, background, caplog):
    expected = kind(folder / "straight").train(2, []).everything
    kind(folder / "run").train(2, [StopAt(2)], background=background)
    assert_same(kind(folder / "run").train(2, background=background).everything, expected)
    assert "last bits" not in caplog.text


@pytest.mark.ranks(3)
def test_two_ranks_learn_of_the_thirds_error(folder, rank):
    class Failing(th.Hook):
        def after_step(self, context):
            if rank == 2 and context.progress.step == 2:
                raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError if rank == 2 else th.TrainhooksError):
        Replicated(folder).train(1, [Failing()])
