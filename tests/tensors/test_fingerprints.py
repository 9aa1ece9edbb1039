import io
import struct
import threading
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import xxhash
from torch import nn

from tests.weights.models import Tied
from trainhooks.errors import UsageError
from trainhooks.tensors.fingerprints import fingerprint, fingerprints


@dataclass
class Recipe:
    margin: int


def test_the_stored_scheme_is_the_documented_one():
    tensor = xxhash.xxh3_128_hexdigest(b"float32 1,2\n" + struct.pack("<2f", 1, 2))
    number = xxhash.xxh3_128_hexdigest(b"int\n7")
    assert fingerprint(torch.tensor([[1.0, 2.0]])) == fingerprint(np.array([[1, 2]], "float32")) == tensor
    assert fingerprint([torch.tensor([[1.0, 2.0]]), 7]) == xxhash.xxh3_128_hexdigest(f"list\n{tensor}{number}".encode())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.bool, torch.int64, torch.complex64])
def test_the_layout_in_memory_makes_no_difference(dtype):
    base = torch.arange(24.0).reshape(4, 6).to(dtype)
    for view in (base.T, base[::2, 1::3], base[:1, 2], base[1, 1], base[:0], base[0].expand(3, 6), base.conj()):
        assert fingerprint(view) == fingerprint(view.clone(memory_format=torch.contiguous_format))


def test_a_large_strided_tensor_is_hashed_in_pieces_to_the_same_result():
    tensor = torch.arange(9_000_000, dtype=torch.int32).reshape(-1, 2).T
    assert fingerprint(tensor) == xxhash.xxh3_128_hexdigest(b"int32 2,4500000\n" + tensor.numpy().tobytes())


def test_different_values_have_different_fingerprints():
    zeros = torch.zeros(4)
    values = [zeros, -zeros, zeros.reshape(2, 2), zeros.int(), zeros.to("meta"), nn.UninitializedParameter()]
    values += [torch.eye(2).to_sparse(), torch.eye(2).flip(0).to_sparse(), None, 0, 0.0, False, "0", b"0", [], {}]
    values += [["a", "b"], ["ab"], {"a": 1}, {"a": 2}, {1}, Recipe(1), Recipe(2), torch.float16, torch.bfloat16]
    assert len({fingerprint(value) for value in values}) == len(values)


def test_equal_extra_state_is_equal_however_it_was_built():
    def state():
        return {"nan": float("nan"), "blob": io.BytesIO(b"x"), "recipe": Recipe(1), "tags": {"a", "b"}}

    assert fingerprint(state()) == fingerprint(dict(reversed(state().items())))
    assert fingerprint(torch.sparse_coo_tensor([[1, 0]], [2.0, 1.0], check_invariants=True)) == fingerprint(
        torch.tensor([1.0, 2.0]).to_sparse()
    )


def test_state_with_no_stable_form_is_named():
    with pytest.raises(UsageError, match="a._extra_state: A lock"):
        fingerprints({"a._extra_state": threading.Lock()}, ["a._extra_state"])


def test_ties_share_a_fingerprint_and_other_views_of_one_storage_do_not():
    state = Tied().state_dict()
    state["first"], state["second"] = state["embed.weight"][:2]
    assert fingerprints(state, state) == {name: fingerprint(value.clone()) for name, value in state.items()}
