import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from trainhooks import ResumableLoader
from trainhooks.compat import loader_starts


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader, ResumableLoader])
@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}])
def test_each_pass_is_counted_when_it_begins_and_not_at_its_later_batches(kind, options):
    loader = kind(range(3), **options)
    for _ in range(2):
        with loader_starts.counted() as counter:
            next(batches := iter(loader))
            at_the_start = counter.starts
            list(batches)
        assert counter.starts == at_the_start > 0


def test_torch_is_as_it_was_after_blocks_that_end_in_any_order():
    iterator_type = type(iter(DataLoader([]))).__base__
    before = dict(vars(iterator_type))
    first, second = loader_starts.counted(), loader_starts.counted()
    first.__enter__()
    counter = second.__enter__()
    first.__exit__(None, None, None)
    iter(DataLoader([]))
    second.__exit__(None, None, None)
    assert counter.starts == 1
    assert dict(vars(iterator_type)) == before
