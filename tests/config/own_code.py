"""A user's own model, data and hooks, which tests copy into their working folder as mine.py."""

import itertools
import os
import signal
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import trainhooks as th


class Net(nn.Sequential):
    def __init__(self, width=4, hub_token=None, extras=None):
        super().__init__(nn.Linear(3, width), nn.BatchNorm1d(width), nn.Dropout(0.3), nn.Linear(width, 2))


class PartlyFrozen(Net):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self[0].requires_grad_(False)


class Counting(Net):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.numbers = itertools.count()

    def forward(self, x):
        return super().forward(x) + next(self.numbers)


class OwnProcessor(th.CheckpointProcessor):
    def __init__(self, skip_saving_parameters):
        super().__init__(skip_saving_parameters)


class Buggy(nn.Module):
    def __init__(self):
        raise ValueError("a bug of my own")


def points(size):
    inputs = torch.randn(size, 3, generator=torch.Generator().manual_seed(size))
    return TensorDataset(inputs, (inputs.sum(1) > 0).long())


def data():
    return points(40), points(9)


def data_with_a_nan():
    training, validation = data()
    training.tensors[0][7] = float("nan")
    return training, validation


class Endless(IterableDataset):
    def __iter__(self):
        while True:
            point = torch.randn(3)
            yield point, int(point.sum() > 0)


def stream():
    return Endless(), points(9)


def loaders():
    return DataLoader(points(60), 4, shuffle=True), DataLoader(points(9), 5)


class SignalAt(th.Hook):
    """Sends a real signal at one step, in the run folders that end with `folder`."""

    def __init__(self, step, folder=""):
        self.step, self.folder = step, folder

    def after_step(self, context):
        last_rank = context.rank == context.world_size - 1
        if context.progress.step == self.step and context.directory.endswith(self.folder) and last_rank:
            os.kill(os.getpid(), signal.SIGTERM)


def signalled_data():
    if not Path("signalled").exists():
        Path("signalled").touch()
        signal.raise_signal(signal.SIGTERM)
    return data()
