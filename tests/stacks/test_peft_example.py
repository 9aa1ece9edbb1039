import runpy
import signal
import sys
from pathlib import Path

import pytest
import transformers

import trainhooks as th
from tests.stacks.peft_job import logits
from tests.training import assert_same, audit_findings, contents

EXAMPLE = Path(__file__).parents[2] / "examples/lora.py"


def test_distilgpt2_is_stopped_twice_and_its_output_gives_the_logits_of_an_unbroken_run(tmp_path, monkeypatch, caplog):
    def launch(folder, stop=None):
        def preempt(line, **_):
            if line.startswith(f"step {stop}:"):
                signal.raise_signal(signal.SIGTERM)

        monkeypatch.setattr(sys, "argv", ["lora.py", str(tmp_path / folder), "--epochs=1"])
        return runpy.run_path(str(EXAMPLE), {"print": preempt}, "__main__")

    try:
        transformers.AutoConfig.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    for stop in (1, 3):
        with pytest.raises(SystemExit, match="75"):
            launch("b", stop)
        (stopped,) = th.list_checkpoints(tmp_path / "b")
        assert stopped.progress.step == stop and stopped.size < 2e6
    assert_same(logits(launch("b")["tuned"]), logits(launch("a")["model"]))
    resumed, unbroken = contents(tmp_path / "b/output"), contents(tmp_path / "a/output")
    assert [name for name in unbroken if resumed[name] != unbroken[name]] == [".trainhooks.json"]
    assert audit_findings(caplog.text) == []
