import pytest
import torch

from trainhooks.errors import FormatError
from trainhooks.formats.plain import TAG, decode


def nested(depth, width):
    value = []
    for _ in range(depth):
        value = [value] * width
    return value


def test_a_stored_value_that_is_nested_without_end_is_refused():
    circle = []
    circle.append(circle)
    for value in (nested(5000, 1), circle):
        with pytest.raises(FormatError, match="nested too deeply"):
            decode(value)


def test_a_list_that_is_stored_in_billions_of_places_is_decoded_once():
    first, second = decode(nested(60, 2))
    shared = first is second
    assert shared


@pytest.mark.parametrize(
    "record",
    [
        {TAG: "set", "items": {TAG: "range", "items": [1 << 40]}},
        {TAG: "deque", "items": [], "maxlen": 1 << 70},
        {TAG: "bytes", "data": torch.zeros(1, requires_grad=True)},
        {TAG: "ndarray", "data": torch.zeros(1), "dtype": "i4,(", "shape": []},
        {TAG: []},
    ],
)
def test_a_malformed_record_is_refused(record):
    with pytest.raises(FormatError, match="cannot be read"):
        decode(record)


def test_one_stored_byte_cannot_stand_for_many():
    with pytest.raises(FormatError, match="any number"):
        decode({TAG: "bytes", "data": torch.zeros(1, dtype=torch.uint8).expand(1 << 20)})
