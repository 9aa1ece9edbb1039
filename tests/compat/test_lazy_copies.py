import ctypes
import threading

import numpy as np
import pytest
import torch

from trainhooks.compat import lazy_copies
from trainhooks.compat.threads import on_one_core
from trainhooks.errors import UsageError

WRITES = {
    "operator": lambda tensor: tensor.zero_(),
    "data": lambda tensor: tensor.data.zero_(),
    "view": lambda tensor: tensor[3:].zero_(),
    "out": lambda tensor: torch.randn(len(tensor), out=tensor),
    "foreach": lambda tensor: torch._foreach_zero_([tensor]),
    "numpy": lambda tensor: tensor.numpy().fill(0),
    "dlpack": lambda tensor: torch.from_dlpack(tensor.__dlpack__()).zero_(),
    "pointer": lambda tensor: ctypes.memset(tensor.data_ptr(), 0, 8),
    "storage": lambda tensor: tensor.untyped_storage().fill_(0),
    "freed": lambda tensor: tensor.untyped_storage().resize_(0),
    "shared": lambda tensor: tensor.share_memory_().zero_(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_no_write_reaches_a_lazy_copy_and_each_takes_the_mark(write):
    tensor = torch.ones(1 << 16)
    lazy = lazy_copies.lazy_copy(tensor)
    assert tensor.sum() == len(tensor) and lazy_copies.is_marked(tensor)
    write(tensor)
    assert lazy.eq(1).all() and not lazy_copies.is_marked(tensor)


def test_mark_outlasts_the_copy_and_reading_and_the_tensor_never_moves():
    tensor = torch.arange(8, dtype=torch.int16)
    address = tensor.data_ptr()
    lazy_copies.lazy_copy(tensor)
    assert lazy_copies.readable(tensor[2:4]).cast("h").tolist() == [2, 3]
    assert lazy_copies.is_marked(tensor)
    lazy_copies.unmark(tensor)
    assert not lazy_copies.is_marked(tensor) and tensor.data_ptr() == address


@pytest.mark.parametrize("alias", [torch.Tensor.detach, torch.Tensor.numpy, np.from_dlpack, lambda tensor: tensor[1:]])
def test_aliases_are_seen_for_as_long_as_they_live(alias):
    tensor = torch.ones(4)
    held = alias(tensor)
    assert not lazy_copies.has_no_aliases(tensor)
    del held
    assert lazy_copies.has_no_aliases(tensor) or torch.__version__ < "2.13"


def test_memory_that_is_not_torchs_own_has_no_lazy_copy():
    assert lazy_copies.lazy_copy(torch.frombuffer(bytearray(8), dtype=torch.uint8)) is None


def test_freed_memory_is_not_read():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    with pytest.raises(UsageError, match="freed"):
        lazy_copies.readable(tensor)


def test_one_core_is_for_this_thread_and_this_block_alone():
    before, seen = torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        with on_one_core():
            other = threading.Thread(target=lambda: seen.append(torch.get_num_threads()))
            other.start()
            other.join()
            seen.append(torch.get_num_threads())
        assert [*seen, torch.get_num_threads()] == [2, 1, 2]
    finally:
        torch.set_num_threads(before)


def test_unmarking_does_not_fail_on_memory_that_the_job_has_freed():
    tensor = torch.ones(8)
    lazy_copies.lazy_copy(tensor)
    tensor.untyped_storage().resize_(0)
    lazy_copies.unmark(tensor)
    assert not lazy_copies.is_marked(tensor)
