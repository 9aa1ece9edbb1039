import ctypes

import numpy as np
import pytest

from trainhooks.compat import numpy_state


def test_the_twister_lies_in_memory_as_its_words_and_then_its_position():
    bits = np.random.MT19937(3)
    bits.random_raw(5)
    state = bits.state["state"]
    memory = memoryview(ctypes.string_at(bits.ctypes.state_address, 4 * 625)).cast("I")
    assert memory.tolist() == [*state["key"], state["pos"]]


@pytest.mark.parametrize("normals_before", [0, 1])
def test_undo_repeats_the_draws_with_or_without_a_cached_normal(normals_before):
    np.random.seed(1)
    np.random.randn(normals_before)
    undo = numpy_state.undo_point()
    expected = np.random.randn(701)
    undo()
    assert np.array_equal(np.random.randn(701), expected)
