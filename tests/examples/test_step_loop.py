import runpy
import sys
from pathlib import Path

import pytest

import trainhooks as th
from tests.training import StopAt, assert_same

SCRIPT = Path(__file__).parents[2] / "examples" / "step_loop.py"


def test_step_loop_stopped_at_every_step_ends_with_the_same_bits(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(sys, "argv", [SCRIPT.name, str(tmp_path / "a")])
    example = runpy.run_path(str(SCRIPT), run_name="__main__")
    for step in range(1, example["STEPS"] + 1):
        with pytest.raises(SystemExit):
            example["train"](tmp_path / "b", [StopAt(step)])
    assert_same(example["train"](tmp_path / "b").state_dict(), th.load_weights(tmp_path / "a"))
    unbroken, stopped = (th.list_checkpoints(tmp_path / name)[-1] for name in "ab")
    assert stopped.metrics["val/loss"] == unbroken.metrics["val/loss"] < 1
    assert [
        record for record in caplog.records if record.levelname == "WARNING" and "Stopped" not in record.message
    ] == []
