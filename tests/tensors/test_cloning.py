import torch

from trainhooks.tensors.cloning import cloning_on_every_core
from trainhooks.tensors.equality import same_bits


def test_clones_made_on_every_core_are_those_that_torch_makes():
    large, wide = torch.rand(4_200_001), torch.rand(300, 300, dtype=torch.cfloat)
    tensors = [large, large[3:], large[::2], wide.t(), wide.conj(), wide[:2], torch.empty(0)]
    with cloning_on_every_core() as clone:
        copies = list(map(clone, tensors))
    for copy, tensor in zip(copies, tensors, strict=True):
        assert same_bits(copy, tensor.clone()) and copy.stride() == tensor.clone().stride()
        assert copy.untyped_storage().resizable() and copy.untyped_storage() is not tensor.untyped_storage()
