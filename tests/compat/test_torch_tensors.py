import pickle
from collections import OrderedDict

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

from trainhooks.compat.torch_tensors import local_shard, pickled_parts, quick_reduction, storage_id


def test_views_share_a_storage_id_and_empty_tensors_do_not():
    whole, first, second = torch.ones(4), torch.ones(0), torch.ones(0)
    assert storage_id(whole.untyped_storage()) == storage_id(whole[2:].detach().untyped_storage())
    assert storage_id(first.untyped_storage()) != storage_id(second.untyped_storage())


@pytest.mark.filterwarnings("error")
def test_the_storage_in_a_pickled_tensor_gives_its_memory_and_class():
    tensor = torch.ones(2, dtype=torch.bfloat16)
    _, (typed, *_) = tensor.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    memory, dtype, kind = pickled_parts(typed)
    assert dtype == torch.bfloat16
    assert (memory.data_ptr(), kind) == (tensor.data_ptr(), torch.BFloat16Storage)


def test_the_local_shard_is_the_same_tensor_each_time(mesh):
    tensor = distribute_tensor(torch.zeros(2), mesh, [Shard(0)])
    assert local_shard(tensor) is local_shard(tensor)
    local_shard(tensor).add_(1)
    assert tensor.to_local().tolist() == [1, 1]


def test_only_ordinary_tensors_are_reduced_quickly_and_each_is_loaded_with_hooks_of_its_own():
    plain, noted = torch.ones(2), torch.ones(2)
    noted.note = "kept"
    negated = torch.ones(2, dtype=torch.cfloat).conj().imag
    others = [plain.to_sparse(), plain.to("meta"), negated, noted, torch.ones(2, requires_grad=True), "text"]
    assert [quick_reduction(value) for value in others] == [None] * len(others)
    hooks = pickle.loads(pickle.dumps([quick_reduction(plain)[1][-1] for _ in range(2)]))
    assert hooks == [OrderedDict()] * 2 and type(hooks[0]) is OrderedDict and hooks[0] is not hooks[1]
