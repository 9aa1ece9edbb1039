import pytest
import torch

from trainhooks.tensors.digests import digests, word_sum


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8, torch.complex64])
@pytest.mark.parametrize("length", [1, 7, 64])
def test_the_sum_for_devices_shows_a_change_of_any_one_value(dtype, length):
    tensor = torch.ones(length + 1, dtype=dtype)[1:]
    before = word_sum(tensor)
    for index in range(length):
        tensor[index] = 2
        assert not torch.equal(word_sum(tensor), before)
        tensor[index] = 1


@pytest.mark.parametrize("sampled", [True, False])
def test_each_tensor_gets_a_digest_of_its_own(sampled):
    tensors = [torch.tensor(1.0), torch.empty(0), torch.ones(40, 50).T, torch.ones(3, dtype=torch.bool), torch.ones(9)]
    before = digests(tensors, sampled=sampled)
    tensors[2] += 1
    changed = [old != new for old, new in zip(before, digests(tensors, sampled=sampled), strict=True)]
    assert changed == [False, False, True, False, False]
