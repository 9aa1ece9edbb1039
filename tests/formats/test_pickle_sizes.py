import io
import pickle

import pytest

from trainhooks.errors import DamageError
from trainhooks.formats import dcp, pickle_sizes


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_sound_pickle_passes_until_its_last_byte_is_cut_off(protocol):
    pickled = pickle.dumps([[str(n), n << n, n / 2, b"r\xff\xff\xff\xff" * n] for n in range(300)], protocol)
    pickle_sizes.check(pickled)
    with pytest.raises(ValueError, match="exhausted"):
        pickle_sizes.check(pickled[:-1])


@pytest.mark.parametrize(
    ("pickled", "cause"),
    [
        (b"\x80\x04}r\x00\x00\x00\x01.", "memo index"),
        (b"\x80\x02" + b"N0" * 40_000 + b"}r\x00\x00\x02\x00.", "memo index"),
        (b"\x80\x02\x82\x01.", "extension code"),
        (b"}p16777216\n.", "memo index"),
        (b"\x80\x05\x96\x00\x00\x00\x01\x00\x00\x00\x00.", "only 1 remain"),
        # The unpickler drops the two bytes that are left of the frame, and so finds a memo index within the string.
        (b"\x80\x04\x95\x03" + bytes(7) + b"J\0\0\0\0C\x06r\0\0\0\x01..", "end of its frame"),
        (b"\x80\x04\x95\x0a" + bytes(7) + b"\x95\x02" + bytes(7) + b"NN.", "end of its frame"),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_damaged_size_in_dcp_metadata_is_refused_before_memory_is_taken_for_it(pickled, cause):
    with pytest.raises(DamageError, match=cause):
        dcp.read_metadata(io.BytesIO(pickled), ".metadata")
