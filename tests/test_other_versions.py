"""A run that one environment stopped carries on in another. `make test-floors` gives the other as OTHER_PYTHON."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

import trainhooks as th
from tests.test_format_1 import CASES, EXPECTED, train

OTHER = os.environ.get("OTHER_PYTHON")
pytestmark = pytest.mark.skipif(not OTHER, reason="OTHER_PYTHON names no second environment")


def in_the_other(code, folder):
    script = (
        f"import sys, torch, trainhooks as th\nfrom tests.test_format_1 import *\nfolder = Path(sys.argv[1])\n{code}"
    )
    done = subprocess.run([OTHER, "-c", script, folder], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_run_goes_there_and_back_with_each_processor(tmp_path, caplog):
    for case in CASES:
        with pytest.raises(SystemExit):
            train(case, tmp_path / case, seed=0, stop=3)
    in_the_other(
        "import contextlib\n"
        "for case in CASES:\n"
        "    with contextlib.suppress(SystemExit):\n"
        "        train(case, folder / case, seed=1, stop=7)",
        tmp_path,
    )
    for case in CASES:
        assert th.list_checkpoints(tmp_path / case)[-1].name == "iter_7"
        assert train(case, tmp_path / case, seed=2) == EXPECTED[case]
    assert "the torch version was" in caplog.text


@pytest.mark.skipif(hasattr(torch, "float8_e8m0fnu"), reason="this torch has the dtype")
def test_dtype_of_a_newer_torch_is_named_and_is_no_damage(tmp_path):
    in_the_other(
        "model = torch.nn.Linear(1, 1)\n"
        "model.register_buffer('scale', torch.ones(2).to(torch.float8_e8m0fnu))\n"
        "for case, (processor, *_) in CASES.items():\n"
        "    processor().save_checkpoints(th.TrainingState(model), folder / case)",
        tmp_path,
    )
    for case in CASES:
        with pytest.raises(th.FormatError, match="newer torch") as refusal:
            th.load_weights(tmp_path / case)
        assert not isinstance(refusal.value, th.DamageError)
