"""State that a pipeline changes as training goes, and that is in no state dict."""

import itertools
import random
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset
from tqdm import tqdm

from tests.data_order.loaders import stateful
from tests.data_order.loop import inexact_saves, plain_script, play, stopped_again_and_again
from trainhooks.data import pipeline
from trainhooks.data.cursor import DataCursor
from trainhooks.data.resumable import ResumableLoader


class Samples:
    def __init__(self, transform=float, scale=1):
        self.transform, self.scale = transform, scale

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.scale * self.transform(index)


class Compose:
    def __init__(self, *steps):
        self.steps = list(steps)

    def __call__(self, value):
        for step in self.steps:
            value = step(value)
        return value


class Jitter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dice = np.random.default_rng(1)

    def forward(self, value):
        return value + self.dice.normal()


class LazyJitter:
    dice = None

    def __call__(self, value):
        self.dice = self.dice or random.Random(1)
        return value + self.dice.random()


class Ramp:
    def __init__(self):
        self.calls = 0

    def __call__(self, value):
        self.calls += 1
        return torch.as_tensor(value) * self.calls


class Visits:
    def __init__(self):
        self.counts = Counter()

    def __call__(self, index):
        self.counts[index] += 1
        return self.counts[index]


class Rounds:
    """A sampler that counts its passes, and shuffles its own order further in each."""

    def __init__(self):
        self.round, self.order = 0, np.arange(6)

    def __len__(self):
        return 6

    def __iter__(self):
        self.round += 1
        np.random.default_rng(self.round).shuffle(self.order)
        return iter(self.order.tolist())


class Cached(Samples):
    """A cache, a handle that is opened late, a progress bar and counters, none of which decides a sample."""

    def __init__(self):
        super().__init__()
        self.cache, self.recent, self.file, self.is_open = {}, [], None, False
        self.loads, self.bar = 0, tqdm(disable=True)

    def __getitem__(self, index):
        if not self.is_open:
            self.file, self.is_open = open(__file__, "rb"), True  # noqa: SIM115
        if index not in self.recent:
            self.file.seek(index)
            self.cache[index] = self.file.read(1)[0]
            self.recent.append(index)
        self.loads += 1
        self.bar.update()
        return self.cache[index]


class Sharded(Samples):
    def __init__(self, first=None):
        super().__init__()
        self.number, self.shard = first, None if first is None else np.full(100_000, first)

    def __getitem__(self, index):
        if self.number != index // 2:
            self.number, self.shard = index // 2, np.full(100_000, index // 2)
        return self.shard[index]


class Preallocated(Samples):
    def __init__(self):
        super().__init__()
        self.rows, self.have = np.zeros((6, 20_000)), np.zeros(6, bool)

    def __getitem__(self, index):
        if not self.have[index]:
            self.rows[index], self.have[index] = index + 1, True
        return self.rows[index, 0]


def add_noise(batch, dice):
    return torch.tensor(batch) + torch.rand((), generator=dice)


def closure():
    dice = np.random.RandomState(0)
    return lambda value: value + dice.rand()


PIPELINES = {
    "transform in a Compose": lambda: {"dataset": Samples(Compose(float, Jitter(), Ramp()))},
    "wrapped and concatenated": lambda: {
        "dataset": Subset(ConcatDataset([Samples(Jitter()), Samples(Ramp())]), range(3, 9))
    },
    "generator made late": lambda: {"dataset": Samples(LazyJitter())},
    "counts by index": lambda: {"dataset": Samples(Visits()), "shuffle": True},
    "closure": lambda: {"dataset": Samples(closure())},
    "collator": lambda: {"dataset": Samples(), "collate_fn": Ramp()},
    "partial": lambda: {"dataset": Samples(), "collate_fn": partial(add_noise, dice=torch.Generator().manual_seed(0))},
    "sampler": lambda: {"dataset": Samples(), "sampler": Rounds()},
    "cache": lambda: {"dataset": Cached(), "shuffle": True},
    "shard in memory": lambda: {"dataset": Sharded(), "shuffle": True},
    "first shard preloaded": lambda: {"dataset": Sharded(0), "shuffle": True},
    "preallocated cache": lambda: {"dataset": Preallocated(), "shuffle": True},
}


@pytest.mark.parametrize("kind", [DataLoader, ResumableLoader, stateful])
@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline_resumes_exactly_and_hears_nothing(name, kind, caplog):
    script = plain_script(lambda: kind(batch_size=2, **PIPELINES[name]()))
    assert inexact_saves(script) == []
    assert stopped_again_and_again(script) == play(script).log
    assert caplog.messages == []


def loop_with(top=lambda data, epoch: None, bottom=lambda data, epoch: None, make=Samples, epochs=4):
    def script(loop):
        data = make()
        loader = DataLoader(data, 3)
        for epoch in loop.epochs(epochs):
            top(data, epoch)
            for batch in loop.batches(loader):
                loop.step(batch)
            bottom(data, epoch)

    return script


def sets(value):
    return lambda data, epoch: setattr(data, "scale", value(data, epoch))


class Positioned(torch.utils.data.IterableDataset):
    def __init__(self):
        self.scale = 0

    def __iter__(self):
        while self.scale < 6:
            self.scale += 1
            yield self.scale


LOOPS = {
    "set from the epoch": loop_with(top=sets(lambda data, epoch: epoch + 1)),
    "set once": loop_with(top=sets(lambda data, epoch: 0.5 if epoch == 1 else data.scale)),
    "raised after each pass": loop_with(bottom=sets(lambda data, epoch: data.scale * 2)),
    "switched off for validation": loop_with(top=sets(lambda *_: True), bottom=sets(lambda *_: False)),
    "position reset by the loop": loop_with(top=sets(lambda *_: 0), make=Positioned),
}


@pytest.mark.parametrize("name", LOOPS)
def test_attribute_that_the_loop_sets_resumes_exactly(name, caplog):
    assert inexact_saves(LOOPS[name]) == []
    assert stopped_again_and_again(LOOPS[name]) == play(LOOPS[name]).log
    assert caplog.messages == []


def test_a_setting_that_the_job_never_changed_is_the_new_launchs():
    def launch(scale, save=None):
        return play(plain_script(lambda: DataLoader(Samples(Ramp(), scale), 2)), save)

    for save in launch(1).saves[:5]:
        second = launch(10, save)
        assert launch(100, second.saves[1]).log[-2] == launch(100).log[-2]


class Listed(Samples):
    def __init__(self, length):
        self.items = [f"{index}.png" for index in range(length)]

    def __getitem__(self, index):
        return self.items[index]


def counting():
    data = Samples(lambda index: index + next(data.numbers))
    data.numbers = itertools.count()
    return data


def swap_once(data, epoch):
    if epoch == 1:
        data.transform = Compose(abs, Ramp())


TOLD = {
    "dataset.items is changed in place": loop_with(
        lambda data, _: random.shuffle(data.items), make=partial(Listed, 5000)
    ),
    "loader.dataset.items is changed": loop_with(lambda data, _: random.shuffle(data.items), make=partial(Listed, 50)),
    "dataset.numbers is an iterator": loop_with(make=counting),
    "dataset.transform had been replaced": loop_with(swap_once, make=lambda: Samples(Ramp())),
    "dataset.scale seems to be computed from its last value": loop_with(sets(lambda data, _: data.scale + 1)),
    "dataset.scale began the first pass": loop_with(top=sets(lambda *_: 0.5), bottom=sets(lambda *_: 0.0)),
}


@pytest.mark.parametrize("words", TOLD)
def test_a_change_that_cannot_be_carried_is_reported_once_by_its_path(words, caplog):
    assert inexact_saves(TOLD[words]) != []
    assert words in caplog.text
    caplog.clear()
    play(TOLD[words])
    assert len(caplog.messages) <= 1


def test_findings_go_to_the_given_callback(caplog):
    findings = []
    list(DataCursor(report=findings.append).iterate(DataLoader(counting()), 0))
    assert len(findings) == 1 and caplog.messages == []


def test_the_search_reads_no_sample_and_stops_at_the_model_and_the_trainer():
    class Sample:
        def __init__(self):
            self.dice = random.Random()

    class Trainer:
        def __init__(self, model):
            self.optimizer = torch.optim.SGD(model.parameters())

    data = Samples(Jitter())
    data.samples, data.model = [Sample() for _ in range(10)], torch.nn.Linear(1, 1)
    data.trainer = Trainer(data.model)
    paths = [prefix for prefix, _ in pipeline.all_parts(DataLoader(data))]
    assert [path for path in paths if path.startswith("dataset")] == ["dataset.", "dataset.transform."]


def test_the_search_is_bounded():
    many = ConcatDataset([Samples(Ramp()) for _ in range(3 * pipeline.MAX_PARTS)])
    assert len(pipeline.all_parts(DataLoader(many))) == pipeline.MAX_PARTS
