"""Loaders with a state_dict, of which many leave something out."""

import logging
import random
import secrets
from collections import deque

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset
from torchdata import nodes
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from tests.data_order.loaders import Noisy, noise, stateful
from tests.data_order.loop import inexact_saves, plain_script, play, stopped_again_and_again
from trainhooks.data import replay
from trainhooks.data.cursor import DataCursor

LENGTH = 20


class RollsOver:
    """Moves on to the next epoch as it yields its last batch."""

    def __init__(self):
        self.served = 0

    def __iter__(self):
        for index in range(self.served, LENGTH):
            self.served = (index + 1) % LENGTH
            yield index

    def state_dict(self):
        return {"served": self.served}

    def load_state_dict(self, state):
        self.served = state["served"]


class Numbers(IterableDataset):
    """A stream whose state is complete."""

    def __init__(self, length=LENGTH):
        self.length, self.position, self.epoch = length, 0, 0

    def __iter__(self):
        while self.position < self.length:
            self.position += 1
            yield self.load()
        self.position, self.epoch = 0, self.epoch + 1

    def load(self):
        return 1000 * self.epoch + self.position

    def state_dict(self):
        return {"position": self.position, "epoch": self.epoch}

    def load_state_dict(self, state):
        self.position, self.epoch = state["position"], state["epoch"]


class Shuffled(Numbers):
    """Its state leaves the shuffle buffer out."""

    def __iter__(self):
        dice, buffer = random.Random(self.epoch), []
        for number in super().__iter__():
            buffer.append(number)
            if len(buffer) > 4:
                yield buffer.pop(dice.randrange(5))
        yield from buffer


class Augmented(Numbers):
    def load(self):
        return super().load() + sum(noise())


class RarelyAugmented(Numbers):
    """It draws for every sample, which shows in hardly any."""

    def load(self):
        draw = random.random()
        return super().load() + draw * (self.position == LENGTH)


class KeepsWhatWasLoaded(IterableDataset):
    """Every pass starts from the last state that was loaded."""

    def __init__(self):
        self.position, self.start = 0, None

    def __iter__(self):
        for self.position in range(self.start["position"] + 1 if self.start else 1, LENGTH + 1):  # noqa: B020
            yield self.position

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.start = state


PASSES, SERVED = ("count", "passes"), ("count", "served")


class LoadsLate:
    """Its state is no plain attribute, and a loaded one takes effect with the next pass."""

    def __init__(self):
        self.counts, self.loaded = {PASSES: 0, SERVED: 0}, None

    def __iter__(self):
        self.counts, self.loaded = self.loaded or self.counts, None
        while self.counts[SERVED] < LENGTH:
            self.counts[SERVED] += 1
            yield 1000 * self.counts[PASSES] + self.counts[SERVED]
        self.counts = {PASSES: self.counts[PASSES] + 1, SERVED: 0}

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.loaded = state


def node_loader():
    sampler = torch.utils.data.DistributedSampler(range(LENGTH), 1, 0)
    return nodes.Loader(nodes.Batcher(nodes.SamplerWrapper(sampler), 1))


KINDS = {
    "rolls over": RollsOver,
    "loads late": LoadsLate,
    "complete": lambda: stateful(Numbers()),
    "shuffle buffer": lambda: stateful(Shuffled()),
    "shuffle buffer without a loader": Shuffled,
    "augmented": lambda: stateful(Augmented()),
    "keeps what was loaded": lambda: stateful(KeepsWhatWasLoaded()),
    "keeps what was loaded, without a loader": KeepsWhatWasLoaded,
    "stateful sampler": lambda: stateful(Noisy(LENGTH), sampler=StatefulDistributedSampler(range(LENGTH), 1, 0)),
    "sampler without batches": lambda: stateful(
        Noisy(LENGTH), None, sampler=torch.utils.data.RandomSampler(range(LENGTH))
    ),
    "nodes": node_loader,
}


@pytest.mark.parametrize("kind", KINDS)
def test_resume_is_exact_from_every_save_and_after_repeated_stops(kind, caplog):
    script = plain_script(KINDS[kind], epochs=2)
    assert inexact_saves(script) == []
    assert stopped_again_and_again(script) == play(script).log
    assert caplog.messages == []


@pytest.mark.parametrize("kind", [Numbers, Shuffled, Augmented, RarelyAugmented])
def test_resume_with_workers_is_exact(kind, caplog):
    script = plain_script(lambda: stateful(kind(), batch_size=2, num_workers=2), epochs=2)
    assert inexact_saves(script, only=[0, 17, 18, 19, 20, 38]) == []
    assert caplog.messages == []


def loads_for_a_resume(make_loader, at):
    loads = []

    def script(loop):
        loader = make_loader(lambda samples: loads.append(1) or samples)
        for _ in loop.epochs(1):
            for number, batch in enumerate(loop.batches(loader), 1):
                if loop.resumed:
                    return
                if number == at:
                    return loop.step(batch)

    (save,) = play(script).saves
    loads.clear()
    play(script, save)
    return len(loads) - 1


def test_a_complete_state_seeks_and_loads_only_a_few_batches_again():
    assert 8 <= loads_for_a_resume(lambda collate: stateful(Numbers(500), collate_fn=collate), 400) < 17


def test_a_map_style_data_set_under_torchs_own_sampler_loads_none_again():
    assert loads_for_a_resume(lambda collate: stateful(range(500), shuffle=True, collate_fn=collate), 400) == 0


class SeedsItself(Numbers):
    """Only its state can repeat a pass."""

    def load(self):
        self.salt = secrets.randbits(30) if self.position == 1 else self.salt
        return self.salt + self.position

    def state_dict(self):
        return {**super().state_dict(), "salt": getattr(self, "salt", 0)}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.salt = state["salt"]


def test_a_loader_that_cannot_be_replayed_still_seeks(caplog):
    assert inexact_saves(plain_script(SeedsItself, epochs=1), only=range(1, LENGTH)) == []
    assert caplog.messages == []


def test_batches_that_nothing_can_repeat_get_a_warning_and_the_loaders_own_position(caplog):
    class Unseeded(Numbers):
        def load(self):
            return self.position, secrets.token_hex()

    script = plain_script(Unseeded, epochs=1)
    resumed = play(script, play(script).saves[11])
    assert [entry[0][0] for entry in resumed.log[:LENGTH]] == list(range(1, LENGTH + 1))
    (warning,) = caplog.messages
    assert "could not be checked" in warning


def test_a_replay_that_gives_another_batch_gets_a_warning(caplog):
    class SharesItsDice(IterableDataset):
        def __iter__(self):
            left = list(range(LENGTH))
            while left:
                yield left.pop(random.randrange(len(left)))

    assert inexact_saves(plain_script(lambda: DataLoader(SharesItsDice(), 4), epochs=1), only=[3]) == [3]
    assert "Give a shuffle buffer a seeded generator" in caplog.text


def test_a_replay_logs_its_progress_and_can_be_ended_after_any_batch(caplog, monkeypatch):
    monkeypatch.setattr(replay, "SECONDS_BETWEEN_REPORTS", 0)
    caplog.set_level(logging.INFO)
    calls = []
    cursor = DataCursor(while_replaying=calls.append)
    cursor.load_state_dict(play(plain_script(lambda: range(5))).saves[2]["cursor"])
    deque(cursor.iterate(range(5), 0))
    assert calls == [False, False, False, True]
    assert "loaded 2 of 3 finished batches" in caplog.text


def test_a_position_from_format_1_has_nothing_to_check_and_says_so(caplog):
    script = plain_script(KINDS["complete"], epochs=2)
    unbroken = play(script)
    save = unbroken.saves[25]
    (position,) = save["cursor"]["open"]
    for key in ("marks", "next_mark", "first", "fetches", "workers_draw"):
        del position[key]
    del position["start"]["attributes"], save["cursor"]["loaders"]["pass 0"]["attributes"]
    assert play(script, save).log == unbroken.log
    assert "could not be checked" in caplog.text
