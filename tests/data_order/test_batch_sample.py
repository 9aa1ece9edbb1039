from dataclasses import dataclass

import numpy as np
import pytest
import torch

from trainhooks.data import batch_sample


class Image(torch.Tensor):
    pass


@dataclass
class Batch:
    tokens: torch.Tensor


def ramp(start):
    return torch.arange(start, start + 6000)


BATCHES = {
    "scalar": torch.tensor,
    "bfloat16": lambda start: ramp(start).bfloat16(),
    "mask": lambda start: ramp(start) % 2 == 0,
    "transposed": lambda start: ramp(start).to(torch.uint16).view(60, 100).T,
    "one column": lambda start: ramp(start).view(1, -1)[:, 0],
    "conjugate": lambda start: (ramp(start) * 1j).conj(),
    "subclass": lambda start: ramp(start).as_subclass(Image),
    "array": lambda start: np.arange(start, start + 6000).reshape(60, 100).T,
    "nested": lambda start: {"text": [f"line {start}"], "empty": (torch.empty(0), torch.eye(2).to_sparse())},
    "object": lambda start: Batch(ramp(start)),
}


@pytest.mark.parametrize("name", BATCHES)
def test_a_batch_is_recognised_and_told_from_another(name):
    first, again, other = (batch_sample.digest(batch_sample.take(BATCHES[name](start))) for start in (0, 0, 1))
    assert first == again != other


def test_the_sample_is_small_and_outlives_changes_to_the_batch():
    batch = ramp(0).repeat(100)
    sample = batch_sample.take(batch)
    before = batch_sample.digest(sample)
    batch.zero_()
    assert batch_sample.digest(sample) == before
    assert sample[0].untyped_storage().nbytes() < batch.nbytes / 100
