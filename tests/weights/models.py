"""Tiny models for the toolkit's tests."""

import copy

import torch
from torch import nn

from trainhooks.weights import reading, sources


class Net(nn.Module):
    def __init__(self, classes=3):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(4, 7), nn.BatchNorm1d(7))
        self.head = nn.Linear(7, classes)

    def forward(self, x):
        return self.head(self.backbone(x))


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(5, 4)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embed.weight


class Noted(nn.Linear):
    """Has extra state, and refuses some of it halfway through taking it."""

    def __init__(self):
        super().__init__(2, 2)
        self.notes = {"calls": 0}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state
        if "calls" not in state:
            raise ValueError("no calls")


def snapshot(model):
    return copy.deepcopy(model.state_dict())


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert torch.equal(found[name], value) if isinstance(value, torch.Tensor) else found[name] == value, name


def open_weights(path):
    """Read as the tools do: mapped, or on demand."""
    return reading.weights_of(sources.read(str(path), sources.Request(trusted=False, lazy=True)), str(path))
