"""Containers as components, declared classes, and state that refers to the job's own objects."""

import argparse
import collections
import dataclasses
import enum
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler
from torch.serialization import safe_globals

import trainhooks as th
from tests.state.jobs import Box, Job, assert_exact
from tests.state.test_round_trip import round_trip
from trainhooks.tools import inspect
from trainhooks.weights import load_weights


class Phase(enum.Enum):
    WARM_UP = slice(0, 3)
    MAIN = slice(3, None)


class Flags(enum.IntFlag):
    FIRST = 1
    SECOND = 2


@dataclasses.dataclass(frozen=True, slots=True)
class Tally:
    steps: int
    phase: Phase


class Recent(list):
    pass


Pair = collections.namedtuple("Pair", "first second")
DECLARED = [Phase, Flags, Tally, Pair, Recent, argparse.Namespace]


@pytest.mark.parametrize("processor", [th.CheckpointProcessor, th.ShardedProcessor])
def test_objects_of_declared_classes_come_back_with_their_types(processor):
    values = [Phase.MAIN, Flags(3), Tally(2, Phase.MAIN), Pair(1, Pair(2, 3)), Recent([1]), argparse.Namespace(a=[1])]
    values += [{Phase.MAIN: 1, (Phase.WARM_UP, 2): 2, "name": 3}, collections.Counter([Phase.MAIN]), {Flags(1)}, Tally]
    with safe_globals(DECLARED):
        loaded = round_trip(values, True, processor)
    assert loaded == values and list(map(type, loaded)) == list(map(type, values))


def test_refusal_of_an_undeclared_class_says_how_to_declare_it():
    with pytest.raises(th.UsageError, match=r"\['value'\]\[0\].*add_safe_globals\(\[Phase\]\)"):
        round_trip([Phase.MAIN], True)


class Phased(nn.Linear):
    phase = Phase.WARM_UP

    def get_extra_state(self):
        return {"phase": self.phase}

    def set_extra_state(self, state):
        self.phase = state["phase"]


def test_checkpoint_opens_where_its_classes_are_not_declared_but_does_not_resume(tmp_path):
    model, box = Phased(1, 1), Box(tally=Tally(2, Phase.MAIN))
    with safe_globals(DECLARED), th.Run(tmp_path, model=model, components={"box": box}) as run:
        run.save()
    assert all(torch.load(file, weights_only=True) for file in tmp_path.glob("*.pth"))
    assert torch.equal(load_weights(tmp_path)["weight"], model.weight)
    assert "Tally" in str(inspect(tmp_path))
    for declared, lacking in (([], "Phase"), ([Phase], "Tally")):
        model.phase, box.tally = None, None
        with safe_globals(declared), pytest.raises(th.MismatchError, match=rf"add_safe_globals\(\[{lacking}\]\)"):
            th.Run(tmp_path, model=model, components={"box": box}).__enter__()


def test_containers_are_restored_in_place(tmp_path, caplog):
    class Mine(Job):
        def prepare(self):
            self.stats, self.losses = collections.defaultdict(float, first=True), []
            self.recent, self.seen = collections.deque(maxlen=2), set()
            self.components = {name: getattr(self, name) for name in ("stats", "losses", "recent", "seen")}
            self.components["reader"] = Box(losses=self.losses)

        def loss(self, x):
            loss = super().loss(x)
            self.stats.pop("first", None)
            self.stats["total"] += loss.item()
            for add in (self.losses.append, self.recent.append, self.seen.add):
                add(loss.item())
            return loss

        def result(self):
            return self.stats, self.losses, list(self.recent), self.seen

    job = assert_exact(Mine, tmp_path, caplog)
    assert job.components["reader"].losses is job.losses


@dataclasses.dataclass(slots=True)
class Standing:
    best: float = 0.0
    losses: list = dataclasses.field(default_factory=list)


def test_so_are_dataclasses_namespaces_and_arrays_with_no_declaration(tmp_path, caplog):
    class Mine(Job):
        def prepare(self):
            self.standing, self.notes, self.sums = Standing(), argparse.Namespace(first=True), np.zeros(2)
            self.losses = self.standing.losses
            self.components = {name: getattr(self, name) for name in ("standing", "notes", "sums")}

        def loss(self, x):
            loss = super().loss(x)
            self.standing.best = max(self.standing.best, loss.item())
            self.losses.append(loss.item())
            vars(self.notes).pop("first", None)
            self.notes.total = getattr(self.notes, "total", 0) + loss.detach()
            self.sums += loss.item()
            return loss

        def result(self):
            return self.standing, self.losses, vars(self.notes), self.sums.tolist()

    assert_exact(Mine, tmp_path, caplog, audit="off")
    assert_exact(Mine, tmp_path / "audited", caplog)


def test_array_of_another_shape_is_refused(tmp_path):
    with th.Run(tmp_path, model=nn.Linear(1, 1), components={"sums": np.ones(1)}) as run:
        run.save()
    with pytest.raises(th.MismatchError, match=r"components\['sums'\].*shape \(3,\)"):
        th.Run(tmp_path, model=nn.Linear(1, 1), components={"sums": np.ones(3)}).__enter__()


def test_dict_may_hold_a_tensor_that_learns_a_module_and_a_generator(tmp_path, caplog):
    class Mine(Job):
        def make_optimizer(self):
            self.scale, self.head, self.dice = nn.Parameter(torch.ones(1)), nn.Linear(4, 4), random.Random(0)
            self.components["more"] = {"scale": self.scale, "head": self.head, "dice": self.dice}
            return torch.optim.AdamW([*self.model.parameters(), self.scale, *self.head.parameters()], lr=0.05)

        def loss(self, x):
            return super().loss(self.head(x) * self.scale + self.dice.random())

    assert_exact(Mine, tmp_path, caplog)


class WarmUp(LRScheduler):
    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def get_lr(self):
        return [lr * (self.last_epoch + 1) / 3 for lr in self.base_lrs]

    def step(self):
        (super() if self.last_epoch < 2 else self.then).step()


@pytest.mark.parametrize("declared", [[], [CosineAnnealingLR]])
def test_scheduler_within_a_scheduler_drives_the_live_optimizer(tmp_path, caplog, declared):
    class Mine(Job):
        def prepare(self):
            self.scheduler = WarmUp(self.optimizer, CosineAnnealingLR(self.optimizer, 9))

    with safe_globals(declared):
        job = assert_exact(Mine, tmp_path, caplog)
    assert job.scheduler.then.optimizer is job.optimizer


def test_state_that_refers_to_the_model_or_the_optimizer_refers_to_the_live_ones(tmp_path, caplog):
    class Mine(Job):
        def prepare(self):
            self.components["box"] = Box(model=self.model, optimizer=self.optimizer, chosen=None, norms={})

        def loss(self, x):
            box, weight = self.components["box"], self.model[0].weight
            box.chosen = box.chosen or self.model[1]
            box.norms[weight] = box.norms.get(weight, 0) + 1
            return super().loss(x * box.norms[weight])

    job = assert_exact(Mine, tmp_path, caplog)
    box = job.components["box"]
    assert (box.model, box.optimizer, box.chosen) == (job.model, job.optimizer, job.model[1])
