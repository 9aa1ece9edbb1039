"""Each manifest says where its checkpoint came from."""

import json

import torch

import trainhooks as th
from tests.training import Job


def origin(prefix):
    return json.loads(prefix.with_suffix(".json").read_text())["origin"]


def test_launches_of_a_run_share_its_id_and_a_fork_names_its_parent(tmp_path):
    for epochs in (1, 2):
        Job(tmp_path / "run").train(epochs)
    for epochs in (3, 4):
        Job(tmp_path / "fork").train(epochs, [th.CheckpointHook(), th.LoadCheckpointHook(resume_from=tmp_path / "run")])
    first, second, third, fourth = (
        origin(tmp_path / name) for name in ("run/epoch_1", "run/epoch_2", "fork/epoch_3", "fork/epoch_4")
    )
    assert first["run"] == second["run"] != third["run"] == fourth["run"]
    assert [item["launch"] for item in (first, second, third, fourth)] == [1, 2, 1, 2]
    assert [item["resumed_from"] for item in (first, second, third, fourth)] == [None, "epoch_1", None, "epoch_3"]
    assert (second["parent"], third["parent"], fourth["parent"]) == (None, *[str(tmp_path / "run/epoch_2")] * 2)
    assert first["versions"]["torch"] == torch.__version__
    assert th.tools.inspect(tmp_path / "fork").trainer_state["origin"]["launch"] == 2
