"""Run folders in format 2, of the same job. Every later version must resume them exactly, so never make them again."""

import shutil
from pathlib import Path

import pytest

import trainhooks as th
from tests.test_format_1 import CASES, EXPECTED, train
from tests.training import names
from trainhooks import tools

FIXTURES = Path(__file__).parent / "data" / "format_2"


@pytest.mark.parametrize("case", CASES)
def test_format_2_resumes_exactly_with_its_history(tmp_path, case):
    folder = shutil.copytree(FIXTURES / case, tmp_path / "run")
    assert names(folder) == ["epoch_1", "iter_7"]
    assert train(case, folder, seed=1) == EXPECTED[case]
    assert names(folder) == ["epoch_1", "epoch_3"]
    assert th.load_weights(folder / "output_best")["calls"] == 4
    assert [(row["step"], row["score"]) for row in tools.history(folder)] == [(4, 0), (8, -1), (12, -2)]


def test_a_rollback_that_was_carried_out_and_one_that_was_not_both_hold(tmp_path):
    folder = shutil.copytree(FIXTURES / "rolled_back", tmp_path / "run")
    assert train("default", folder, seed=1) == [-141.6640625, -223.8671875, -112.125]
    assert [row["step"] for row in tools.history(folder)] == [4, 6, 10]
