"""DDP on three ranks, where the layout of its buckets decides how the gradients' sums round."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import trainhooks as th
from tests.ranks.jobs import Replicated
from tests.ranks.test_accelerate import train as accelerate_loop
from tests.training import StopAt, assert_same

pytestmark = pytest.mark.ranks(3)
# Small enough for several buckets.
ddp = partial(DistributedDataParallel, bucket_cap_mb=1e-3)
views = partial(ddp, gradient_as_bucket_view=True)


def network():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 2))


def with_hook(model, state=None, hook=default_hooks.fp16_compress_hook):
    model = ddp(model)
    model.register_comm_hook(state, hook)
    return model


def warmed_up(model):
    model = ddp(model)
    for _ in range(2):
        model(torch.ones(2, 4)).sum().backward()
    model.zero_grad()
    return model


class Plain(Replicated):
    wrap = staticmethod(ddp)

    def __init__(self, directory, *, zeros=False, model=network, **arguments):
        super().__init__(directory, model=model, **arguments)
        self.optimizer.zero_grad = partial(self.optimizer.zero_grad, set_to_none=not zeros)

    def train(self, *hooks):
        return super().train(2, hooks, audit="off")


class WithoutWrapper(Plain):
    def open(self, hooks=None, **arguments):
        return super().open(hooks, model=self.model.module, **arguments)


class AsComponent(Plain):
    def open(self, hooks=None, **arguments):
        return super().open(hooks, model=nn.Identity(), components={"net": self.model, "a": self.average}, **arguments)


JOBS = {
    "default": (partial(Plain, wrap=DistributedDataParallel), [1, 2, 3]),
    "accumulating": (partial(Plain, every=2), [1, 2, 3, 4]),
    "static_graph": (partial(Plain, wrap=partial(ddp, static_graph=True)), [2, 3]),
    "hook": (partial(Plain, wrap=with_hook), [1, 3]),
    "views": (partial(Plain, wrap=views, every=2), [2, 3]),
    "zeroed_views": (partial(Plain, wrap=views, every=2, zeros=True), [2, 3]),
    "fixed_zeroed_views": (partial(Plain, wrap=partial(views, find_unused_parameters=True), zeros=True), [2]),
    "warmed_up": (partial(Plain, wrap=warmed_up), [2]),
    "without_wrapper": (WithoutWrapper, [2]),
    "as_component": (AsComponent, [2]),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_resumed_job_ends_as_one_that_never_saved(folder, name, caplog):
    make, stops = JOBS[name]
    expected = make(folder / "straight").train().shared
    for step in stops:
        assert make(folder / "run").train(StopAt(step)).exit_code == 75
    assert_same(make(folder / "run").train().shared, expected)
    assert "DDP's" not in caplog.text


def test_saving_leaves_the_sums_as_they_are(folder):
    expected = Plain(folder / "none", wrap=views).train().shared
    assert_same(Plain(folder / "all", wrap=views).train(th.CheckpointHook(every_steps=1)).shared, expected)


def test_accelerates_wrapper_resumes_exactly(folder):
    expected = accelerate_loop(folder / "straight", 3)
    accelerate_loop(folder / "run", 3, StopAt(3))
    assert_same(accelerate_loop(folder / "run", 3), expected)


def test_each_group_keeps_its_own_layout(folder, rank):
    """A hook makes the layout count on two ranks, and this group's first rank is not the job's."""
    group = dist.new_group([1, 2])

    def by_largest(_, bucket):
        bucket.buffer().div_(bucket.buffer().abs().max())
        return default_hooks.allreduce_hook(group, bucket)

    def train(name, *hooks):
        job = Plain(folder / name)
        own = network()
        if rank:
            own = ddp(own, process_group=group)
            own.register_comm_hook(None, by_largest)
        with th.Run(folder / name, model=job.model, per_rank_components={"own": own}, hooks=hooks) as run:
            for _ in range(run.progress.step, 4):
                own(torch.randn(4)).sum().backward()
                last = [value.grad for value in own.parameters()]
                own.zero_grad()
                run.step_end()
        return last

    expected = train("straight")
    with pytest.raises(SystemExit):
        train("run", StopAt(3))
    assert_same(train("run"), expected)


def power_sgd(model):
    return with_hook(model, powerSGD_hook.PowerSGDState(None), powerSGD_hook.powerSGD_hook)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(2, 4, sparse=True), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(x + self.table(torch.tensor([0])))


def sparse_job(directory):
    job = Plain(directory, model=Sparse)
    job.optimizer = torch.optim.SGD(job.model.parameters(), lr=0.05)
    job.scheduler = torch.optim.lr_scheduler.StepLR(job.optimizer, 1)
    return job


INEXACT = {
    "one step into a static graph": [partial(Plain, wrap=partial(ddp, static_graph=True))] * 2,
    "have another bucket_cap_mb": [Plain, partial(Plain, wrap=DistributedDataParallel)],
    "are not in the checkpoint": [partial(Plain, wrap=partial(ddp, find_unused_parameters=True)), Plain],
    "have no wrapper to go to": [Plain, partial(Plain, wrap=lambda model: model)],
    "has a PowerSGDState, which is not saved": [partial(Plain, wrap=power_sgd)] * 2,
    "where a gradient is sparse": [sparse_job] * 2,
}


@pytest.mark.parametrize("words", INEXACT)
def test_what_cannot_be_exact_is_said(folder, rank, caplog, words):
    first, second = INEXACT[words]
    first(folder).train(StopAt(1))
    assert second(folder).train().run.progress.step == 6
    assert (words in caplog.text) == (rank == 0)
