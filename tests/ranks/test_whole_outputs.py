"""The leader writes a sharded model's output with one tensor in memory at a time."""

import weakref

import pytest
import torch

import trainhooks as th
from tests.ranks.jobs import Gathered, Sharded, from_all, whole
from tests.training import assert_same
from trainhooks.formats import dcp
from trainhooks.saving import whole_weights

pytestmark = pytest.mark.ranks(2)


@pytest.fixture
def most_at_once(monkeypatch):
    """How many whole tensors were alive as each was put together."""
    made, counts = [], []

    def counting(original):
        def make(*arguments):
            if isinstance(tensor := original(*arguments), torch.Tensor):
                made.append(weakref.ref(tensor.untyped_storage()))
                counts.append(sum(memory() is not None for memory in made))
            return tensor

        return make

    monkeypatch.setattr(dcp, "read_value", counting(dcp.read_value))
    monkeypatch.setattr(whole_weights, "gathered", counting(whole_weights.gathered))
    return counts


@pytest.mark.parametrize(
    ("kind", "processor"),
    [
        (Sharded, th.ShardedProcessor()),
        (Sharded, th.ShardedProcessor(["backbone.*", "head.*"], output_from="average")),
        (Gathered, th.SafetensorsProcessor(["backbone.*", "head.*"])),
    ],
    ids=["plain", "average", "safetensors"],
)
def test_no_more_than_two_whole_tensors_are_alive(folder, rank, most_at_once, kind, processor):
    job = kind(folder, frozen=True)
    job.model.head.requires_grad_(False)
    job.train(1, processor=processor)
    if rank == 0:
        assert len(most_at_once) > 5
        assert max(most_at_once) <= 2
    expected = from_all(job.weights)[0]
    if processor.output_from:
        expected |= whole(job.average.values)
        expected["second.weight"] = expected["first.weight"]
    stored = th.load_weights(folder / "output")
    assert_same(dict(stored), expected)
    assert stored["first.weight"].data_ptr() == stored["second.weight"].data_ptr()


def test_a_failure_of_the_leader_reaches_the_ranks_that_wait_to_give_their_shards(folder, monkeypatch):
    def fail(*_):
        raise th.UsageError("no room")

    monkeypatch.setattr(dcp, "read_value", fail)
    with pytest.raises(th.UsageError, match="no room"):
        Sharded(folder, frozen=True).train(1, processor=th.ShardedProcessor("backbone.*"))
