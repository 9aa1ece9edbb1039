import pytest
import torch.distributed as dist


@pytest.fixture
def mesh(monkeypatch):
    """A device mesh over a process group of this one process."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.DeviceMesh("cpu", [0])
    dist.destroy_process_group()
