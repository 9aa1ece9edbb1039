"""State is found whatever its size, and whoever reads it."""

import random
import sys
import types

import pytest
import torch
from torch import nn

from tests.state.audit.loops import Loop, assert_exact
from tests.training import StopAt, alarms

WIDE = 1 << 17


class Recurrent(nn.Module):
    hidden = None

    def carried(self):
        return 0 if self.hidden is None else self.hidden.detach()[:, :4]

    def forward(self, x):
        x = (x + self.carried()).tanh()
        self.hidden = x.repeat(1, WIDE // 4)
        return x


class Cell(nn.Module):
    memory = None

    def forward(self, x):
        self.memory = x.detach().repeat(1, WIDE // 4)
        return x


class AroundACell(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = Cell()

    def forward(self, x):
        return self.cell(x if self.cell.memory is None else x + self.cell.memory[:, :4])


class Table(nn.Module):
    def __init__(self, row):
        super().__init__()
        self.losses = {index: row([0.0]) for index in range(2500)}

    def forward(self, x):
        self.losses[3][0] += 1
        return x + self.losses[3][0] * x.square()


@pytest.mark.parametrize("layer", [Recurrent, AroundACell, lambda: Table(list), lambda: Table(torch.tensor)])
def test_large_state_resumes_exactly(tmp_path, caplog, layer):
    assert_exact(lambda: Loop(layer), tmp_path, caplog)


def test_cache_within_a_dict_that_comes_out_different_is_told(tmp_path, caplog):
    class Anchored(nn.Module):
        anchors = None

        def forward(self, x):
            if self.anchors is None:
                self.anchors = {"first": torch.zeros(4, WIDE) + x[0, 0].item()}
            return x + self.anchors["first"][:, :4] * x

    Loop(Anchored).train(tmp_path, [StopAt(3)])
    Loop(Anchored).train(tmp_path)
    assert any("anchors['first']" in message for message in alarms(caplog))


def test_projects_own_package_may_have_a_librarys_name(tmp_path, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", types.ModuleType("wandb"))

    class Mixup:
        __module__ = "wandb"

        def __init__(self):
            self.dice = random.Random(0)

    class Mixing(nn.Module):
        def __init__(self):
            super().__init__()
            self.mixup = Mixup()

        def forward(self, x):
            return x + self.mixup.dice.random() * x.square()

    assert_exact(lambda: Loop(Mixing), tmp_path, caplog)
