"""Each test first shows torchdata's habit. If that part fails, the workaround can go."""

from itertools import islice

import torch
from torchdata import nodes
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.data_order.loaders import Stream, ids
from trainhooks.compat import stateful_loader


def test_the_iterator_of_an_early_state_dict_is_dropped():
    def order(prepare):
        generator = torch.Generator().manual_seed(0)
        loader = StatefulDataLoader(range(20), batch_size=20, shuffle=True, generator=generator)
        prepare(loader)
        generator.manual_seed(1)
        return next(iter(loader)).tolist()

    expected = order(lambda loader: None)
    assert order(StatefulDataLoader.state_dict) != expected
    assert order(lambda loader: (loader.state_dict(), stateful_loader.drop_early_iterator(loader))) == expected


def test_a_worker_that_had_finished_does_not_serve_its_shard_again():
    def rest(position, ended):
        loader = StatefulDataLoader(Stream(), batch_size=2, num_workers=2)
        loader.load_state_dict(position)
        with stateful_loader.kept_ended(loader, ended):
            return ids(loader)

    loader = StatefulDataLoader(Stream(), batch_size=2, num_workers=2)
    assert ids(islice(loader, 3)) == [1, 2, 1, 2, 3]
    position = loader.state_dict()
    assert stateful_loader.ended_in(position) == {0}
    assert rest(position, set()) != [3]
    assert rest(position, {0}) == [3]


def test_a_node_loader_takes_a_state_after_an_early_state_dict():
    def rest(prepare):
        source, loader = (nodes.Loader(nodes.IterableWrapper(range(3))) for _ in range(2))
        next(iter(source))
        loader.state_dict()
        loader.load_state_dict(source.state_dict())
        prepare(loader)
        return list(loader)

    assert rest(lambda loader: None) == [0, 1, 2]
    assert rest(stateful_loader.drop_early_iterator) == [1, 2]


def test_a_loaded_position_is_forgotten():
    source, loader = StatefulDataLoader(range(3)), StatefulDataLoader(range(3))
    next(iter(source))
    loader.load_state_dict(source.state_dict())
    stateful_loader.forget_position(loader)
    assert len(list(loader)) == 3
