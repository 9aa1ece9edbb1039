"""Marks for the tests that the oldest supported versions cannot run."""

import pytest
import torch

fsdp_on_cpu = pytest.mark.skipif(torch.__version__ < "2.7", reason="FSDP2 does not run on a CPU in this torch")
workers_end_at_once = pytest.mark.skipif(
    torch.__version__ < "2.7", reason="With this torch, a loader's workers may outlive their pass"
)
