import argparse
import io
import os
import pickle

import numpy as np
import pytest
import torch

from trainhooks.compat import placeholders


def saved(value):
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def test_the_scan_spells_names_as_torch_looks_them_up():
    value = [argparse.Namespace(), range(2), np.zeros(1), ValueError()]
    wanted = torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(saved(value)))
    assert "builtins.range" in wanted
    assert set(wanted) <= set(placeholders.scan(io.BytesIO(pickle.dumps(value, 2))).containers)


def test_the_names_that_torch_refuses_a_stand_in_for_are_the_disguised_ones():
    assert set(torch._weights_only_unpickler._blocklisted_modules) == set(placeholders._BLOCKED_MODULES)
    found = placeholders.scan(io.BytesIO(pickle.dumps(os.getcwd, 2)))
    assert list(found.containers) == ["Posix.getcwd"]


def test_torch_takes_the_stand_ins_and_numpy_arrays_keep_their_values():
    data = saved([argparse.Namespace(a=1), np.arange(3, dtype=">i4"), np.float32(2)])
    with placeholders.standing_in({"argparse.Namespace": None}):
        unknown, array, scalar = torch.load(io.BytesIO(data), weights_only=True)
    assert (repr(unknown), array.tolist(), scalar) == ("<placeholder for argparse.Namespace>", [0, 1, 2], 2)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(data), weights_only=True)


def test_an_array_without_values_is_refused():
    class Uninitialised:
        def __reduce__(self):
            return np.ndarray, ((1 << 20,),)

    with placeholders.standing_in({}), pytest.raises(ValueError, match="without its values"):
        torch.load(io.BytesIO(saved(Uninitialised())), weights_only=True)
