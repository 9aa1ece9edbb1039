"""A small loop around any layer, run unbroken and with a stop at every point where one can come."""

from types import SimpleNamespace

import torch
from torch import nn
from torch.utils.data import DataLoader

import trainhooks as th
from tests.training import alarms, assert_same, seed_everything


class StopEverywhere(th.Hook):
    def after_step(self, context):
        context.request_stop("the test", exit_code=75)

    after_epoch = after_step


class Loop:
    """Three epochs of two steps. A subclass fills in the places where a user's code goes."""

    def __init__(self, layer=nn.Identity):
        seed_everything(0)
        self.model = nn.Sequential(nn.Linear(4, 4), layer(), nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.layer = self.model[1]
        self.optimizer = self.make_optimizer()
        self.loader = DataLoader(torch.randn(8, 4), 4, shuffle=True)
        self.arguments, self.seen = {}, SimpleNamespace()
        self.build()

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.05)

    def build(self):
        pass

    def before_the_loop(self):
        pass

    def top(self, epoch):
        pass

    def step(self, x):
        self.model(x).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def bottom(self, run):
        pass

    def train(self, directory, hooks=(), **arguments):
        """Returns whether the job has finished."""
        arguments = {"hooks": [th.CheckpointHook(), *hooks], "background": False, **self.arguments, **arguments}
        try:
            with th.Run(directory, model=self.model, optimizer=self.optimizer, **arguments) as run:
                self.before_the_loop()
                for epoch in run.epochs(3):
                    self.top(epoch)
                    for x in run.batches(self.loader):
                        self.step(x)
                        run.step_end()
                    self.bottom(run)
        except SystemExit:
            return False
        return True


def in_pieces(make, directory, **arguments):
    for _ in range(20):
        if (job := make()).train(directory, [StopEverywhere()], **arguments):
            return job
    raise AssertionError("The job makes no progress.")


def assert_exact(make, folder, caplog, result=lambda job: job.model.state_dict()):
    (unbroken := make()).train(folder / "unbroken")
    assert_same(result(unbroken), result(in_pieces(make, folder / "stopped")))
    assert alarms(caplog) == []


def stored(checkpoint):
    """The paths that the audit stored on rank 0."""
    state = torch.load(f"{checkpoint.path}_trainer_state.pth", weights_only=True)
    return [path for path, _, _ in state["ranks"][0]["audit"]["stored"]]
