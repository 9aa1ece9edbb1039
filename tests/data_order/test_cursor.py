from itertools import chain, islice

import pytest
import torch
from torch.utils.data import DataLoader, DistributedSampler
from tqdm import tqdm

from tests.data_order.loaders import (
    LOADERS,
    GlobalBatches,
    Noisy,
    ids,
    noise,
    prepared,
    seeded,
    shuffled,
)
from tests.data_order.loop import inexact_saves, plain_script, play, stopped_again_and_again, stored, warnings_in
from trainhooks.data import random_state
from trainhooks.data.carried import fingerprint
from trainhooks.data.cursor import DataCursor
from trainhooks.data.resumable import ResumableLoader
from trainhooks.errors import MismatchError


def stopped_after(count, loader, **kwargs):
    cursor, resumed = DataCursor(), DataCursor()
    batches = cursor.iterate(loader, 0)
    list(islice(batches, count))
    resumed.load_state_dict(stored(cursor.state_dict()), **kwargs)
    return resumed


@pytest.mark.parametrize("name", LOADERS)
def test_resume_is_exact_from_every_save(name, caplog):
    assert inexact_saves(plain_script(LOADERS[name], epochs=2 if "workers" in name else 3)) == []
    assert warnings_in(caplog) == []


@pytest.mark.parametrize("name", LOADERS)
def test_a_job_stopped_again_and_again_is_exact(name):
    script = plain_script(LOADERS[name], epochs=2 if "workers" in name else 3)
    assert stopped_again_and_again(script) == play(script).log


@pytest.mark.parametrize("name", ["plain", "plain with a generator", "resumable", "stateful stream", "prepared"])
def test_a_loop_without_epochs_is_exact(name):
    def script(loop):
        loader = LOADERS[name]()
        loop.load()
        while len(loop.log) < 10:
            for batch in loop.cursor.iterate(loader, None):
                if len(loop.log) < 10:
                    loop.step(batch)

    assert inexact_saves(script) == []


@pytest.mark.parametrize(
    "make_loader",
    [
        lambda epoch, kept: shuffled(generator=seeded(epoch + 1)),
        lambda epoch, kept: shuffled(generator=kept.manual_seed(epoch + 1)),
        lambda epoch, kept: shuffled(generator=kept),
        lambda epoch, kept: shuffled(ResumableLoader, seed=epoch),
        lambda epoch, kept: (torch.tensor(noise()) for _ in range(3)),
        lambda epoch, kept: tqdm(shuffled(generator=kept), disable=True),
    ],
    ids=["new generator", "seeded again", "kept generator", "new seed", "generator expression", "progress bar"],
)
def test_a_loader_made_in_each_epoch_is_exact(make_loader):
    def script(loop):
        kept = seeded()
        for epoch in loop.epochs(3):
            for batch in loop.batches(make_loader(epoch, kept)):
                loop.step(batch)

    assert inexact_saves(script) == []


def test_a_generator_given_the_same_seed_each_epoch_is_left_alone_once_that_was_seen():
    def script(loop):
        loader = shuffled(generator=seeded())
        for _ in loop.epochs(4):
            loader.generator.manual_seed(5)
            for batch in loop.batches(loader):
                loop.step(batch)

    assert all(number <= 4 for number in inexact_saves(script))


def test_two_loaders_in_turn_with_a_break_and_saves_between_them():
    def script(loop):
        shared = seeded()
        first, second = shuffled(generator=shared), shuffled(generator=shared)
        for _ in loop.epochs(3):
            for batch in loop.batches(first):
                loop.step(batch)
            between = noise()
            loop.save()
            for batch in loop.batches(second):
                loop.log.append([batch.tolist(), between])
                if len(loop.log) % 7 == 6:
                    break
                loop.save()
            noise()
            loop.save()

    assert inexact_saves(script) == []


def test_zipped_loaders_and_validation_within_the_loop():
    def script(loop):
        left, right, validation = shuffled(), shuffled(), DataLoader(Noisy(3), 2)
        for _ in loop.epochs(2):
            for one, other in zip(loop.batches(left), loop.batches(right), strict=False):
                loop.step(one, other, [batch.tolist() for batch in loop.batches(validation)])

    assert inexact_saves(script) == []


@pytest.mark.parametrize("offset", [None, 10])
def test_distributed_sampler_gets_the_epoch_unless_the_user_sets_it(offset):
    sampler, cursor = DistributedSampler(Noisy(20), 2, 0), DataCursor()
    expected = DistributedSampler(Noisy(20), 2, 0)
    for epoch in range(3):
        if offset:
            sampler.set_epoch(epoch + offset)
        expected.set_epoch(epoch + (offset or 0))
        assert ids(cursor.iterate(DataLoader(Noisy(20), 2, sampler=sampler), epoch)) == list(expected)
        cursor.end_epoch()


@pytest.mark.parametrize("name", ["plain", "resumable", "stateful stream", "prepared"])
def test_a_save_before_the_first_batch_keeps_the_position_and_draws_nothing(name):
    script = plain_script(LOADERS[name])
    save = play(script).saves[1]
    cursor = DataCursor()
    cursor.load_state_dict(save["cursor"])
    before = fingerprint(random_state.capture())
    assert fingerprint(cursor.state_dict()) == fingerprint(save["cursor"])
    assert fingerprint(random_state.capture()) == before


@pytest.mark.parametrize(
    ("make_loader", "words"),
    [
        (lambda: shuffled(num_workers=1, persistent_workers=True), "persistent_workers=False"),
        (lambda: shuffled(num_workers=1, in_order=False), "in_order=False"),
        (lambda: DataLoader(Noisy(), batch_sampler=GlobalBatches(), num_workers=1), "Give the sampler a generator"),
    ],
)
def test_a_loader_that_cannot_be_exact_gets_one_warning(make_loader, words, caplog):
    play(plain_script(make_loader, epochs=2))
    (warning,) = warnings_in(caplog)
    assert words in warning


def test_a_prepared_resumable_loader_is_exact_and_says_what_it_lost(caplog):
    script = plain_script(lambda: prepared(shuffled(ResumableLoader)), epochs=2)
    play(script)
    (warning,) = warnings_in(caplog)
    assert "Leave it out of prepare" in warning
    assert inexact_saves(script) == []


def test_a_loader_shorter_than_the_position_is_an_error():
    with pytest.raises(MismatchError, match="after batch 3, but this list ends after 2"):
        list(stopped_after(3, [1, 2, 3, 4]).iterate([1, 2], 0))


def test_a_loader_of_another_length_gets_a_warning(caplog):
    assert list(stopped_after(3, [1, 2, 3, 4]).iterate([1, 2, 3, 4, 5], 0)) == [4, 5]
    assert "had 4 batches" in caplog.text


def test_another_kind_of_loader_cannot_take_over_a_position():
    with pytest.raises(MismatchError, match="over a DataLoader, whose position a ResumableLoader cannot"):
        list(stopped_after(1, shuffled()).iterate(shuffled(ResumableLoader), 0))


def test_on_other_ranks_an_ordinary_loader_starts_its_pass_again(caplog):
    cursor = stopped_after(2, [1, 2, 3], resharded=True)
    torch.manual_seed(77)
    assert list(cursor.iterate([1, 2, 3], 0)) == [1, 2, 3]
    assert torch.equal(torch.rand(3), torch.rand(3, generator=seeded(77)))
    (warning,) = warnings_in(caplog)
    assert "starts again" in warning


class Twice:
    def __init__(self, loader):
        self.get_loader = lambda: loader

    def __iter__(self):
        for _ in range(2):
            yield from self.get_loader()


@pytest.mark.parametrize(
    ("wrap", "warned"),
    [
        (lambda loader: chain(loader, loader), True),
        (Twice, True),
        (lambda loader: islice(Twice(loader), 6), True),
        (lambda loader: (batch + 1 for batch in loader), False),
        (lambda loader: chain(loader, [torch.zeros(2, 4)]), False),
    ],
    ids=["chain", "class", "nested", "one pass", "chain of one loader"],
)
def test_a_wrapper_gets_a_warning_only_if_it_starts_a_loader_within_the_pass(wrap, warned, caplog):
    def script(loop):
        loader = shuffled()
        for _ in loop.epochs(2):
            for batch in loop.batches(wrap(loader)):
                loop.step(batch, len(list(DataLoader(range(2)))))

    assert bool(inexact_saves(script)) == warned
    assert ("yield from run.batches(loader)" in caplog.text) == warned
