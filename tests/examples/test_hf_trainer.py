import runpy
import sys
from pathlib import Path

from tests.training import names

EXAMPLE = Path(__file__).parents[2] / "examples" / "hf_trainer.py"


def test_example_carries_on_and_its_best_model_has_learned_to_count(tmp_path, monkeypatch, capsys, caplog):
    # The example sets this; here pytest puts it back.
    caplog.set_level("INFO", "trainhooks")
    for steps in (10, 60):
        monkeypatch.setattr(sys, "argv", [str(EXAMPLE), "--out", str(tmp_path), "--steps", str(steps)])
        runpy.run_path(str(EXAMPLE), run_name="__main__")

    assert f"Resumed from {tmp_path / 'iter_10'}" in caplog.text
    assert names(tmp_path) == ["iter_50", "iter_60"]
    assert "counts on from 5: [5, 6, 7, 8, 9]" in capsys.readouterr().out
