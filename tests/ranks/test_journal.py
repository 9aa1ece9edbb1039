"""The leader keeps the journal, and one rank's bad step takes all of them back."""

import math

import pytest
import torch.distributed as dist

import trainhooks as th
from tests.journal.jobs import Reporting, to_the_end
from tests.journal.test_rollback import Without, assert_ends_alike
from tests.training import StopAt


@pytest.mark.ranks(2)
def test_spike_on_one_rank_rolls_all_back_alike(folder, rank):
    poison = {(1, 1): 1e5, (2, 0): math.nan}

    def launch(number):
        hooks = [th.CheckpointHook(), th.RollbackHook("loss", spike=50), StopAt(4 if number == 0 else None)]
        return Reporting(folder / "run", poison if rank == 1 else {}).train(3, hooks)

    jobs = to_the_end(launch)
    expected = Without(folder / "expected", poison).train(3)
    dist.barrier()
    assert len(jobs) == 4
    assert_ends_alike(jobs[-1], expected)
    assert {job.run.id for job in jobs} == {th.tools.status(folder / "run").id}
