"""Ranks that hold different state are never taken for replicas."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import trainhooks as th
from tests.ranks.jobs import Replicated, Tied, bare, from_all, mesh
from tests.training import StopAt, assert_same

pytestmark = pytest.mark.ranks(2)
both_processors = pytest.mark.parametrize("processor", [th.CheckpointProcessor, th.ShardedProcessor])


class Named(nn.Sequential):
    """Each rank's layers have names of their own."""

    def __init__(self):
        super().__init__()
        self.add_module(f"layers{dist.get_rank()}", Tied())


class Dropping(nn.Sequential):
    """Each rank draws its own dropout, so under tensor parallelism the last bias is no replica for long."""

    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.Linear(6, 2), nn.Dropout(0.5))


def tensor_parallel(model):
    return parallelize_module(model, mesh(), {"0": ColwiseParallel(), "1": RowwiseParallel()})


class Drifting(Replicated):
    """As in local SGD: replicas under DDP that go their own ways."""

    def step(self, x, y):
        with self.model.no_sync():
            super().step(x, y)


class OwnMoments(Replicated):
    """The parameters stay alike, and one rank alone keeps some of the optimizer's state."""

    def step(self, x, y):
        super().step(x, y)
        state = self.optimizer.state[self.model.module.head.bias]
        if dist.get_rank() == 1:
            state["sum"] = state.get("sum", 0) + y.sum()


KINDS = {
    "same_names": lambda directory: Replicated(directory, wrap=bare),
    "own_names": lambda directory: Replicated(directory, wrap=bare, model=Named),
    "drifting": Drifting,
    "replicated_shards": lambda directory: Replicated(directory, model=Dropping, wrap=tensor_parallel),
    "own_moments": OwnMoments,
}


@both_processors
@pytest.mark.parametrize("kind", KINDS)
def test_each_rank_resumes_with_its_own(folder, kind, processor):
    expected = KINDS[kind](folder / "straight").train(1, []).everything
    KINDS[kind](folder / "run").train(1, [StopAt(2)], processor=processor())
    assert_same(KINDS[kind](folder / "run").train(1, processor=processor()).everything, expected)


@both_processors
@pytest.mark.parametrize("kind", ["same_names", "own_names"])
def test_outputs_have_every_ranks_weights_and_each_gets_its_best_back(folder, rank, kind, processor, caplog):
    hooks = [th.CheckpointHook(), th.BestCheckpointHook("score", restore_best=True)]
    best = KINDS[kind](folder / "one").train(1, []).weights
    caplog.clear()
    job = KINDS[kind](folder / "run").train(2, hooks, [2, 1], processor=processor())
    assert_same(job.weights, best)
    assert caplog.text.count("they make no one model") == (kind == "same_names" and rank == 0)
    first, second = from_all(best)
    if kind == "same_names":
        second = {f"rank_1.{name}": value for name, value in second.items() if not torch.equal(value, first[name])}
    assert_same(dict(th.load_weights(folder / "run" / "output_best")), first | second)


def test_a_fork_of_a_pipeline_takes_over_its_best(folder):
    hooks = [th.CheckpointHook(), th.BestCheckpointHook("score")]
    KINDS["own_names"](folder / "parent").train(1, hooks, [1])
    KINDS["own_names"](folder / "fork").train(2, [*hooks, th.LoadCheckpointHook(resume_from=folder / "parent")], [1, 0])
    assert_same(*(dict(th.load_weights(folder / name / "output_best")) for name in ("parent", "fork")))


@pytest.mark.parametrize(("kind", "step"), [("own_names", 0), ("same_names", 1)])
def test_zero_redundancy_over_different_models_is_refused_before_any_save(folder, kind, step):
    job, (group, _) = KINDS[kind](folder), dist.new_subgroups(1)
    job.optimizer = ZeroRedundancyOptimizer(job.model.parameters(), torch.optim.AdamW, group)
    with pytest.raises(th.UsageError, match="The ranks hold different models"):
        job.train(1, [], lr_scheduler=None)
    assert len(job.seen) == step


def test_a_difference_in_one_value_of_one_rank_is_kept(folder, rank):
    model = nn.Embedding(5000, 8, _weight=torch.zeros(5000, 8))
    model.weight.detach()[1234, 3] = rank
    th.CheckpointProcessor().save_checkpoints(th.TrainingState(model), folder / "one")
    th.CheckpointProcessor().load_checkpoints(folder / "one", th.TrainingState(again := nn.Embedding(5000, 8)))
    assert_same(again.weight, model.weight)


def test_replicas_that_have_drifted_keep_a_difference_that_no_sample_shows(folder, rank):
    def build():
        return DistributedDataParallel(nn.Sequential(nn.Embedding(5000, 8), nn.Linear(8, 1)))

    model = build()
    model.module[0].weight.detach()[1234, 3] = rank
    model.module[1].bias.detach().fill_(rank)
    th.CheckpointProcessor().save_checkpoints(th.TrainingState(model), folder / "one")
    th.CheckpointProcessor().load_checkpoints(folder / "one", th.TrainingState(again := build()))
    assert_same(again.state_dict(), model.state_dict())


class Scaled(nn.Linear):
    def __init__(self, scale):
        super().__init__(2, 2)
        self.scale = scale

    def get_extra_state(self):
        return self.scale

    def set_extra_state(self, state):
        self.scale = state


@both_processors
@pytest.mark.parametrize("make", [torch.tensor, lambda value: {"seen": {value}}], ids=["tensor", "dict"])
def test_replicas_each_keep_their_extra_state_and_stay_one_model(folder, rank, make, processor):
    processor().save_checkpoints(th.TrainingState(DistributedDataParallel(Scaled(make(rank)))), folder / "one")
    processor().load_checkpoints(folder / "one", th.TrainingState(again := Scaled(make(7))))
    assert again.scale == make(rank)
    assert list(th.load_weights(folder / "one")) == ["weight", "bias", "_extra_state"]


def test_stages_need_not_have_as_many_optimizers(folder, rank):
    def train(name, *hooks):
        job = Replicated(folder / name, wrap=bare, model=Named, every=2)
        others = {"other": torch.optim.SGD([nn.Parameter(torch.ones(1))])} if rank else {}
        return job.train(1, hooks, optimizer={"main": job.optimizer, **others}).everything

    train("run", StopAt(1))
    assert_same(train("run", th.CheckpointHook()), train("straight"))


def test_parameters_that_ddp_ignores_are_no_replicas(folder, rank):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model._ddp_params_and_buffers_to_ignore = ["1.bias"]
    model[1].bias.detach().fill_(rank)
    th.CheckpointProcessor().save_checkpoints(th.TrainingState(DistributedDataParallel(model)), folder / "one")
    assert list(th.load_weights(folder / "one")) == ["0.weight", "0.bias", "1.weight", "1.bias", "rank_1.1.bias"]


def test_frozen_tensors_that_differ_are_stored(folder, rank, caplog):
    def train(name, *hooks):
        job = Replicated(folder / name, wrap=bare, frozen=True, seed=rank)
        return job.train(1, hooks, processor=th.CheckpointProcessor(skip_frozen=True))

    expected = train("straight").everything
    train("run", StopAt(1))
    assert_same(train("run", th.CheckpointHook()).everything, expected)
    assert ("do not leave them out" in caplog.text) == (rank == 0)
    assert "rank_1.backbone.0.weight" in th.load_weights(folder / "run" / "output")
