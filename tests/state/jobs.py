"""A tiny job with parts that a test supplies, run unbroken and with stops."""

import logging

import torch
from torch import nn

import trainhooks as th
from tests.training import StopAt, assert_same, seed_everything


class Job:
    """Each instance is one launch: three epochs of three batches. A subclass overrides what it is about."""

    scheduler = None
    width = 4

    def __init__(self):
        seed_everything(0)
        self.components = {}
        self.model = self.make_model()
        self.optimizer = self.make_optimizer()
        self.prepare()

    def make_model(self):
        return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))

    def make_optimizer(self):
        return torch.optim.AdamW(self.model.parameters(), lr=0.05)

    def prepare(self):
        pass

    def at_top(self, epoch):
        pass

    def at_bottom(self):
        pass

    def loss(self, x):
        return self.model(x.to(next(self.model.parameters()).dtype)).square().mean()

    def step(self, x):
        self.loss(x).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.scheduler is not None:
            self.scheduler.step()

    def result(self):
        return self.model.state_dict()

    def open(self, folder, hooks=(), **arguments):
        objects = {"optimizer": self.optimizer, "lr_scheduler": self.scheduler, "components": self.components}
        return th.Run(folder, model=self.model, hooks=hooks, **objects, **arguments)

    def data(self):
        return torch.randn(3, 5, self.width, generator=torch.Generator().manual_seed(1))

    def train(self, folder, stop=None, **arguments):
        data = self.data()
        try:
            with self.open(folder, [StopAt(stop), th.CheckpointHook(every_steps=100)], **arguments) as self.run:
                for epoch in self.run.epochs(3):
                    self.at_top(epoch)
                    for x in self.run.batches(data):
                        self.step(x)
                        self.run.step_end()
                    self.at_bottom()
        except SystemExit:
            assert stop is not None
        return self


class Box:
    """A component of the most usual kind, whose load takes the stored values for its own."""

    def __init__(self, **values):
        vars(self).update(values)

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        vars(self).update(state)


def warnings_in(caplog):
    records = [record for record in caplog.records if record.name.startswith("trainhooks")]
    texts = [record.getMessage() for record in records if record.levelno >= logging.WARNING]
    return [text for text in texts if not text.startswith("Stopped by")]


def resumed(kind, folder, stops=(1, 4, 7), **arguments):
    """The last launch of a job that was stopped before, within and after its second epoch."""
    for stop in stops:
        kind().train(folder, stop, **arguments)
    return kind().train(folder, **arguments)


def assert_exact(kind, tmp_path, caplog, **arguments):
    """Returns the resumed job."""
    whole, job = kind().train(tmp_path / "whole"), resumed(kind, tmp_path / "stopped", **arguments)
    assert_same(job.result(), whole.result())
    assert warnings_in(caplog) == []
    return job
