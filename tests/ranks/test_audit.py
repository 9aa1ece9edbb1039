"""The audit on two ranks: each gets back its own attributes, and a finding on one is told once."""

import itertools

import pytest
import torch.distributed as dist

import trainhooks as th
from tests.ranks.jobs import Replicated, Sharded, Tied, from_all
from tests.training import StopAt, alarms, assert_same

pytestmark = pytest.mark.ranks(2)


class Drifting(Tied):
    offset = 0.0

    def forward(self, x):
        self.offset += x.mean().item()
        return super().forward(x + self.offset)


class CountsOnRankOne(Tied):
    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()

    def forward(self, x):
        return super().forward(x + (next(self.numbers) if dist.get_rank() else 0))


@pytest.mark.parametrize("model", [Tied, Drifting])
@pytest.mark.parametrize("kind", [Replicated, Sharded])
def test_ddp_and_fsdp2_resume_exactly_and_hear_nothing(folder, caplog, kind, model):
    def train(name, *hooks):
        return kind(folder / name, model=model).train(2, [th.CheckpointHook(), *hooks], audit="error")

    expected = train("straight").everything
    assert train("run", StopAt(4)).exit_code == 75
    assert_same(train("run").everything, expected)
    assert alarms(caplog) == []


def test_a_finding_on_one_rank_is_told_by_the_leader_and_is_an_error_on_all(folder, caplog):
    Replicated(folder / "warn", model=CountsOnRankOne).train(1, [th.CheckpointHook()])
    assert from_all(["model.numbers has changed" in message for message in alarms(caplog)]) == [[True], []]
    with pytest.raises(th.UsageError, match="model.numbers has changed"):
        Replicated(folder / "error", model=CountsOnRankOne).train(1, [th.CheckpointHook()], audit="error")
