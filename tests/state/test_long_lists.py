"""Long lists take a short cut through a save, and must come back as short ones do."""

import collections
import zipfile

import numpy as np
import pytest
import torch

import trainhooks as th
from tests.state.jobs import Box, Job, assert_exact, warnings_in
from tests.state.test_round_trip import exactly, round_trip
from trainhooks.errors import FormatError, UsageError
from trainhooks.formats import long_lists
from trainhooks.formats.long_lists import LONG
from trainhooks.formats.plain import TAG
from trainhooks.weights import load_checkpoint_and_apply_kernels


def observation(number):
    return np.full(4, number, dtype="float32")


def lists():
    numbers = range(LONG)
    odd = [np.zeros(0), np.arange(9000), np.arange(6).reshape(2, 3).T, np.float64(1), np.str_("a"), b"a", {1}, None]
    return {
        "atoms": [*numbers, None, True, -0.0, "a", 1j, torch.half],
        "huge": [*numbers, -(1 << 3000)],
        "dicts": [{"step": n, "loss": n / 7} for n in numbers],
        "other keys": [{n: 1, (n,): 2} for n in numbers],
        "rows": [[n, "a"] for n in numbers],
        "tuples": [(n, 1 << 3000) for n in numbers],
        "buffer": collections.deque(((observation(n), np.int8(1), {"done": np.True_}) for n in numbers), LONG),
        "mixed": [*map(observation, numbers), *odd, np.arange(3, dtype=">i2"), torch.arange(3)],
        "nested": [*numbers, list(numbers), list(map(observation, numbers))],
    }


@pytest.mark.parametrize(
    ("background", "processor"),
    [(True, th.CheckpointProcessor), (False, th.CheckpointProcessor), (True, th.ShardedProcessor)],
)
def test_they_come_back_with_the_same_types_and_bits(background, processor, caplog):
    expected = lists()
    expected["mixed"][LONG + 3 : LONG + 5] = 1.0, "a"
    assert exactly(round_trip(lists(), background, processor)) == exactly(expected)
    assert not warnings_in(caplog)


def test_a_file_has_plain_lists_as_they_are_and_one_record_for_all_small_arrays(tmp_path):
    box = Box(**{name: lists()[name] for name in ("dicts", "buffer")})
    with th.Run(tmp_path, model=torch.nn.Linear(1, 1), per_rank_components={"box": box}, hooks=[]) as run:
        run.save()
        box.dicts[0]["step"], box.buffer[0][0][:] = "later", -1
    (path,) = tmp_path.glob("*_trainer_state.pth")
    assert torch.load(path, weights_only=True)["ranks"][0]["components"]["box"]["dicts"] == lists()["dicts"]
    with zipfile.ZipFile(path) as archive:
        assert len(archive.namelist()) < 20
    stored = load_checkpoint_and_apply_kernels(path, ckpt_state_dict_keys=["ranks", 0, "components", "box"])
    assert exactly(stored["buffer"]) == exactly(lists()["buffer"])


class Tallies(Job):
    """Rows and arrays of long lists are also held by the script, by another component and by their own list."""

    def prepare(self):
        rows, arrays = [{"hits": 0} for _ in range(LONG)], list(map(observation, range(LONG)))
        twice = [{"hits": 0} for _ in range(LONG)]
        self.held, twice[1] = rows[7], twice[0]
        self.components["before"] = Box(array=arrays[2])
        self.components["lists"] = Box(rows=rows, arrays=arrays, twice=twice, losses=[0.5] * LONG)
        self.components["after"] = Box(row=rows[9], array=arrays[3])

    def step(self, x):
        super().step(x)
        before, own, after = self.components.values()
        for row in (self.held, after.row, own.twice[1]):
            row["hits"] += 1
        before.array += 1
        after.array += 1
        own.losses.append(float(x.sum()))

    def result(self):
        own = self.components["lists"]
        return own.rows, own.twice, own.losses, torch.tensor(np.stack(own.arrays))


def test_their_items_stay_shared_with_whoever_else_holds_them(tmp_path, caplog):
    assert_exact(Tallies, tmp_path, caplog)


@pytest.mark.parametrize(
    ("last", "cause"),
    [({"a": print}, rf"\[{LONG}\]\['a'\]"), ({TAG: 1}, "reserved key"), (np.array([None]), "NumPy ndarray of object")],
)
def test_an_item_that_cannot_be_stored_is_refused(last, cause):
    with pytest.raises(UsageError, match=cause):
        round_trip([*({"a": 1} for _ in range(LONG)), last], background=False)


@pytest.mark.parametrize(
    "damage",
    [
        {"data": torch.zeros(3, dtype=torch.uint8)},
        {"form_of": torch.ones(1, dtype=torch.int32)},
        {"form_of": torch.zeros(1, dtype=torch.int32).expand(1 << 40)},
        {"items": [{TAG: 1}]},
    ],
)
def test_a_record_whose_parts_do_not_fit_is_refused(damage):
    record = {TAG: "packed", "items": [{TAG: 0}], "forms": [["ndarray", "<f4", [1]]]}
    record |= {"form_of": torch.zeros(1, dtype=torch.int32), "data": torch.zeros(4, dtype=torch.uint8)}
    assert long_lists.unpacked(record)[0]["shape"] == [1]
    with pytest.raises(FormatError, match="'packed' cannot be read"):
        long_lists.unpacked(record | damage)
