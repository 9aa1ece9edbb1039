"""A tiny training job that draws on every source of randomness, for tests to stop and resume."""

import random
import re

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import trainhooks as th


def seed_everything(seed):
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)


class Augmented(Dataset):
    def __init__(self, size=12):
        generator = torch.Generator().manual_seed(0)
        self.x, self.y = torch.randn(size, 4, generator=generator), torch.randn(size, 2, generator=generator)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        return self.x[index] + 0.1 * (torch.randn(4) + random.random() + np.random.rand()), self.y[index]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6))
        self.dropout = nn.Dropout(0.3)
        self.head = nn.Linear(6, 2)

    def forward(self, x):
        return self.head(self.dropout(self.backbone(x).relu()))


class StopAt(th.Hook):
    """Interrupts the run as a preemption does."""

    def __init__(self, step=None, epoch=None):
        self.step, self.epoch = step, epoch

    def after_step(self, context):
        if context.progress.step == self.step:
            context.request_stop("the test", exit_code=75)

    def after_epoch(self, context):
        if context.progress.epoch == self.epoch:
            context.request_stop("the test", exit_code=75)


class StopEverywhere(th.Hook):
    """Interrupts at every end of a step or an epoch, so that each launch gets just one further."""

    def after_step(self, context):
        context.request_stop("the test", exit_code=75)

    after_epoch = after_step


class Job:
    """Each instance is one launch of the same command: 3 batches an epoch."""

    def __init__(self, directory, seed=0):
        seed_everything(seed)
        self.directory = directory
        self.model = Net()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=0.05)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, 0.5)
        self.loader = DataLoader(Augmented(), batch_size=4, shuffle=True)

    @property
    def state(self):
        return th.TrainingState(self.model, self.optimizer, self.scheduler)

    def open(self, hooks=None, **arguments):
        objects = {"model": self.model, "optimizer": self.optimizer, "lr_scheduler": self.scheduler}
        return th.Run(self.directory, hooks=hooks, **{**objects, **arguments})

    def step(self, x=None, y=None):
        if x is None:
            x, y = torch.randn(4, 4), torch.randn(4, 2)
        nn.functional.mse_loss(self.model(x), y).backward()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def train(self, epochs, hooks=None, scores=None, **arguments):
        """``scores`` holds each epoch's metrics, or its ``score``. Sets ``exit_code`` if the run was interrupted."""
        self.exit_code = None
        try:
            with self.open(hooks, **arguments) as self.run:
                for epoch in self.run.epochs(epochs):
                    for x, y in self.run.batches(self.loader):
                        self.step(x, y)
                        self.run.step_end()
                    self.scheduler.step()
                    score = scores[epoch] if scores else {}
                    self.run.epoch_end(score if isinstance(score, dict) else {"score": score})
        except SystemExit as stop:
            self.exit_code = stop.code
        return self

    @property
    def weights(self):
        return {name: value.clone() for name, value in self.model.state_dict().items()}


def assert_same(first, second):
    """Nested state is equal, bit for bit."""
    if isinstance(first, torch.Tensor):
        torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)
    elif isinstance(first, dict):
        assert first.keys() == second.keys()
        for key in first:
            assert_same(first[key], second[key])
    elif isinstance(first, (list, tuple)):
        for one, other in zip(first, second, strict=True):
            assert_same(one, other)
    else:
        assert first == second


def names(directory):
    return [checkpoint.name for checkpoint in th.list_checkpoints(directory)]


def alarms(caplog):
    """What the library has warned of, but for the stops themselves."""
    records = [item for item in caplog.records if item.name.startswith("trainhooks") and item.levelname != "INFO"]
    return [item.message for item in records if not item.message.startswith(("Stopped by", "Got SIG"))]


def contents(directory):
    """Without the journal, to which any launch may add."""
    files = [path for path in directory.rglob("*") if path.is_file() and path.parent.name != "journal"]
    return {str(path.relative_to(directory)): path.read_bytes() for path in files}


def flip_bit(path, offset=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if offset is None else offset] ^= 1
    # A new file, so that hardlinks to the old one stay whole.
    path.unlink()
    path.write_bytes(data)


def audit_findings(output):
    """The lines of a job's output that come from the audit."""
    words = "in no state dict, and|The checkpoint (lacks|holds)|as a cache|job had replaced|The audit|is reset after"
    return [line for line in output.splitlines() if re.search(words, line)]
