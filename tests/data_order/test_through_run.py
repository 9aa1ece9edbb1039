import contextlib

import pytest
import torch

import trainhooks as th
from tests import training
from tests.data_order.loaders import LOADERS, noise, seed_all


class StopAt(th.Hook):
    def __init__(self, steps):
        self.steps = steps

    def after_step(self, context):
        if context.progress.step in self.steps:
            context.request_stop("test", exit_code=75)


def train(folder, make_loader, stops=()):
    """Two epochs with dropout and two batches a step, so that gradients may be pending at an epoch's end."""
    seed_all(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.5), torch.nn.Linear(8, 1))
    optimizer, loader = torch.optim.AdamW(model.parameters(), lr=0.01), make_loader()
    with th.Run(folder, model=model, optimizer=optimizer, hooks=[th.CheckpointHook(), StopAt(stops)]) as run:
        for _ in run.epochs(2):
            scale = sum(noise())
            for batch in run.batches(loader):
                (model(batch + sum(noise())) - scale).square().mean().backward()
                if run.progress.batch % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                    run.step_end()
            noise()
    return run.progress.step, [parameter.tolist() for parameter in model.parameters()], noise()


@pytest.mark.parametrize("name", LOADERS)
def test_a_run_stopped_at_every_step_ends_with_the_same_bits(name, tmp_path):
    unbroken = train(tmp_path / "unbroken", LOADERS[name])
    steps = range(1, unbroken[0] + 1)
    assert len(steps) >= 2
    for _ in steps:
        with pytest.raises(SystemExit):
            train(tmp_path / "stopped", LOADERS[name], steps)
    assert train(tmp_path / "stopped", LOADERS[name]) == unbroken


def train_in_short_epochs(folder, make_loader, stop=None):
    """One pass begins an epoch before its first batch is taken, and then gives one batch in each of two epochs."""
    seed_all(0)
    model, loader, seen = torch.nn.Linear(4, 1), make_loader(), []
    hooks = [th.CheckpointHook(), stop or th.Hook()]
    with contextlib.suppress(SystemExit), th.Run(folder, model=model, hooks=hooks, background=False) as run:
        batches = None if run.in_epoch else run.iterator(loader)
        for epoch in run.epochs(3):
            scale = sum(noise())
            batches = batches or run.iterator(loader)
            if epoch and not run.progress.batch:
                seen.append((next(batches).tolist(), scale, noise()))
                run.step_end()
            noise()
    return seen


@pytest.mark.parametrize("name", [name for name in LOADERS if "persistent" not in name])
def test_an_iterator_keeps_its_place_across_the_end_of_an_epoch(name, tmp_path):
    first, second = train_in_short_epochs(tmp_path / "unbroken", LOADERS[name])
    stops = [training.StopAt(epoch=1), training.StopAt(step=1), training.StopAt(epoch=2), None]
    pieces = [train_in_short_epochs(tmp_path / "stopped", LOADERS[name], stop) for stop in stops]
    assert pieces == [[], [first], [], [second]]
