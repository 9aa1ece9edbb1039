"""These tests need CUDA, and skip without it."""

import os

import pytest
import torch

# cuBLAS reads this as it starts, and is not deterministic without it.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")


@pytest.fixture(autouse=True)
def _deterministic_cuda():
    if not torch.cuda.is_available():
        pytest.skip("no CUDA device")
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)
