"""Deferred state on two ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import trainhooks as th
from tests.saving.deferring import Wide, needs_deferral, raw_eraser, writer_held
from tests.training import assert_same, names
from trainhooks.compat.lazy_copies import is_marked
from trainhooks.saving import deferral
from trainhooks.tensors.identity import local_part

pytestmark = [pytest.mark.ranks(2), needs_deferral]


@pytest.mark.parametrize("is_torn", [False, True])
def test_shards_are_deferred_and_one_ranks_torn_copy_drops_the_save_on_all(folder, monkeypatch, is_torn):
    def sharded():
        job = Wide(folder)
        fully_shard(job.model)
        job.optimizer, job.processor = torch.optim.AdamW(job.model.parameters()), th.ShardedProcessor()
        return job

    monkeypatch.setattr(deferral, "_LEAST_BYTES", 1024)
    job = sharded()
    with job.open() as run:
        job.steps(1)
        erase = raw_eraser(local_part(job.moment))
        with writer_held():
            expected = job.steps(1)
            assert is_marked(local_part(job.moment))
            if dist.get_rank() == 1:
                erase() if is_torn else job.moment.zero_()
        run.wait()
        later = job.steps(1)
    assert names(folder) == ["iter_3" if is_torn else "iter_2"]
    job = sharded()
    with job.open():
        stored = (later if is_torn else expected)[1]["state"][2]["exp_avg"]
        assert_same(local_part(job.moment), local_part(stored))
