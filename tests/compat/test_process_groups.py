from datetime import timedelta

import pytest
import torch.distributed as dist

from trainhooks.compat.process_groups import job_timeout


@pytest.mark.parametrize(("given", "seconds"), [(timedelta(seconds=77), 77), (None, 1800)])
def test_the_timeout_is_the_one_that_the_job_gave(given, seconds, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=given)
    try:
        assert job_timeout().total_seconds() == seconds
    finally:
        dist.destroy_process_group()
