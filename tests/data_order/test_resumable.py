import itertools
import pickle
import weakref
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DistributedSampler, RandomSampler, get_worker_info

from tests.data_order.loaders import GlobalBatches, Noisy, NumpySampler, Stream, ids, noise, seeded
from tests.data_order.loop import stored
from trainhooks.data import random_state
from trainhooks.data.order import BuiltInOrder, SampledOrder, shares
from trainhooks.data.resumable import ResumableLoader
from trainhooks.errors import MismatchError, UsageError

ORDERS = {
    "in turn": lambda: {"batch_size": 2},
    "shuffled": lambda: {"batch_size": 2, "shuffle": True, "drop_last": True},
    "unbatched": lambda: {"batch_size": None, "shuffle": True},
    "global sampler": lambda: {"batch_size": 2, "sampler": RandomSampler(Noisy())},
    "own generator": lambda: {"batch_size": 2, "sampler": NumpySampler()},
    "set_epoch": lambda: {"batch_size": 1, "sampler": DistributedSampler(Noisy(), 2, 0)},
    "batch sampler": lambda: {"batch_sampler": GlobalBatches()},
}


def make(order="shuffled", length=7, **kwargs):
    return ResumableLoader(Noisy(length), **{"seed": 1, **ORDERS[order](), **kwargs})


def values(batches):
    return [batch.tolist() for batch in batches]


def restored(old, new):
    new.load_state_dict(stored(old.state_dict()))
    return new


@pytest.mark.parametrize("order", ORDERS)
def test_batches_are_the_same_for_any_workers_and_the_callers_random_state_is_untouched(order):
    with random_state.preserved():
        expected = noise()
    loaders = [make(order), make(order, num_workers=1), make(order, num_workers=2, persistent_workers=True)]
    alone, one, two = ([values(loader), values(loader)] for loader in loaders)
    assert alone == one == two
    assert alone[0] != alone[1]
    assert len(alone[0]) == len(loaders[0])
    assert noise() == expected


@pytest.mark.parametrize("order", ORDERS)
def test_it_carries_on_from_every_batch(order):
    unbroken = make(order)
    epochs = [values(unbroken) for _ in range(3)]
    for done in range(len(unbroken) + 1):
        old = make(order)
        values(old)
        values(islice(old, done))
        new = restored(old, make(order, seed=99))
        new.set_epoch(1)
        assert [values(new), values(new)] == [epochs[1][done:], epochs[2]]


@pytest.mark.parametrize("workers", [0, 2])
def test_exhaust_save_restore_gives_a_full_next_epoch(workers):
    old = make(num_workers=workers)
    first = values(old)
    new = restored(old, make(num_workers=workers))
    assert values(new) == values(old) != first


def test_stopped_at_batch_7_of_20_it_loads_only_batch_8():
    old = make(length=40)
    batches = iter(old)
    values(islice(batches, 7))
    new = restored(old, make(length=40))
    assert torch.equal(next(iter(new)), next(batches))
    assert new.dataset.loaded == 2


def test_an_abandoned_iteration_moves_on_unless_the_epoch_is_set():
    loader = make(num_workers=1, persistent_workers=True)
    first = next(iter(loader))
    assert not torch.equal(next(iter(loader)), first)
    loader.set_epoch(0)
    assert values(loader) == values(make())


def test_the_epoch_may_be_set_on_the_sampler_as_lightning_does():
    direct, indirect = make(), make()
    direct.set_epoch(4)
    indirect.sampler.set_epoch(4)
    assert [values(indirect), values(indirect)] == [values(direct), values(direct)]


def test_the_default_seed_comes_from_the_generator_or_torch():
    torch.manual_seed(12)
    assert (ResumableLoader(Noisy()).seed, ResumableLoader(Noisy(), generator=seeded(13)).seed) == (12, 13)


def test_a_new_batch_size_neither_skips_nor_repeats():
    old = make(length=21, drop_last=False)
    seen = ids(islice(old, 4))
    assert sorted(seen + ids(restored(old, make(length=21, batch_size=5, drop_last=False)))) == list(range(21))


def test_a_new_length_is_refused_within_an_epoch_and_fine_between_epochs():
    old = make()
    batches = iter(old)
    next(batches)
    with pytest.raises(MismatchError, match="length was 7 and is now 8"):
        restored(old, make(length=8))
    values(batches)
    assert sorted(ids(restored(old, make(length=8)))) == list(range(8))


def test_an_endless_sampler_works_and_seeks():
    old, new = (ResumableLoader(range(5000), 100, sampler=itertools.count(), seed=0) for _ in range(2))
    list(islice(old, 30))
    assert next(iter(restored(old, new))).tolist() == list(range(3000, 3100))


class Batched(Noisy):
    opened = False

    def __getitems__(self, indices):
        return [(index, self.opened) for index in indices]


def open_dataset(worker_id):
    get_worker_info().dataset.opened = True


def test_getitems_is_used_and_workers_see_the_users_data_set():
    loader = ResumableLoader(Batched(2), 2, num_workers=1, worker_init_fn=open_dataset, collate_fn=list)
    assert list(loader) == [[(0, True), (1, True)]]


def test_it_can_be_pickled_in_use():
    loader = make()
    values(loader)
    assert values(pickle.loads(pickle.dumps(loader))) == values(loader)


def test_what_it_cannot_do_is_refused():
    with pytest.raises(UsageError, match="StatefulDataLoader"):
        ResumableLoader(Stream())
    with pytest.raises(UsageError, match="in_order"):
        make(in_order=False)
    with pytest.raises(UsageError, match="seed must be an integer"):
        make(seed=0.5)
    with pytest.raises(MismatchError, match="no state of a ResumableLoader"):
        make().load_state_dict({"epoch": 1})


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(*(st.integers(1, top) for top in (40, 5, 4, 4, 6)), st.booleans())
def test_another_world_size_skips_and_repeats_nothing_but_padding(length, size, before, after, steps, sampled):
    def deal(position, world_size, limit):
        def order():
            return SampledOrder(RandomSampler(range(length)), 1, world_size) if sampled else BuiltInOrder(length, 1)

        ranks = [shares(order(), position, size, False, rank, world_size) for rank in range(world_size)]
        return [share for step in islice(zip(*ranks, strict=True), limit) for share in step]

    first = deal(0, before, steps)
    seen = [item for share in first + deal(first[-1].end, after, None) for item in share.items]
    assert sorted(seen[:length]) == list(range(length))
    assert len(seen) - length < max(before, after)


@pytest.mark.parametrize("workers", [0, 1])
def test_the_loader_keeps_no_batch_alive(workers):
    batches = iter(ResumableLoader(range(8), 2, num_workers=workers))
    first = weakref.ref(next(batches))
    assert first() is None
