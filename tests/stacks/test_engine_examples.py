import runpy
import sys
from pathlib import Path

import pytest

import trainhooks as th
from tests.training import alarms, assert_same

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("name", "metric"), [("ignite_engine", "val/loss"), ("mmengine_runner", "val/squares/mean")])
def test_example_carries_on_and_ends_with_the_best_weights(tmp_path, monkeypatch, capsys, caplog, name, metric):
    def launch(folder, epochs):
        monkeypatch.setattr(sys, "argv", [name, "--out", str(tmp_path / folder), "--epochs", str(epochs)])
        runpy.run_path(str(EXAMPLES / f"{name}.py"), run_name="__main__")
        return th.list_checkpoints(tmp_path / folder)

    caplog.set_level("INFO", "trainhooks")
    unbroken = launch("unbroken", 3)
    launch("resumed", 1)
    resumed = launch("resumed", 3)

    assert ("Resumed from" in caplog.text, alarms(caplog)) == (True, [])
    assert_same(dict(th.load_weights(resumed[-1])), dict(th.load_weights(unbroken[-1])))
    assert f"Best {metric}: {min(item.metrics[metric] for item in resumed):.4f}" in capsys.readouterr().out
