import math
import os
import signal
import struct
import subprocess
import sys
from collections import defaultdict

import pytest
from hydra import compose, initialize_config_dir
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.compat.proto.event_pb2 import Event

import trainhooks as th
from tests.cli.commands import bucket
from tests.config.commands import ROOT
from tests.report.runs import Interrupt, launch
from tests.training import Net
from trainhooks import tools
from trainhooks.config import build_hooks
from trainhooks.integrations.tensorboard import TensorBoardHook

# It is killed once TensorBoard could see steps that no checkpoint has.
KILLED = """
import os, signal, sys, time
from pathlib import Path
from tests.integrations.test_tensorboard import TensorBoardHook, launch, raw, th
class Kill(th.Hook):
    def before_step(self, context):
        if context.step == 27:
            while len(raw(Path(sys.argv[1], "tensorboard"))["loss"]) < 27:
                time.sleep(0.01)
            os.kill(os.getpid(), signal.SIGKILL)
launch(sys.argv[1], TensorBoardHook(), Kill())
"""


def raw(folder):
    """Every value in every file, with none of TensorBoard's purging."""
    curves = defaultdict(list)
    for path in sorted(folder.glob("*tfevents*")):
        data, start = path.read_bytes(), 0
        while start + 8 <= len(data) and (end := start + 16 + struct.unpack_from("<Q", data, start)[0]) <= len(data):
            event, start = Event.FromString(data[start + 12 : end - 4]), end
            for value in event.summary.value:
                curves[value.tag].append((event.step, value.simple_value))
    return curves


def accumulated(reader):
    reader.Reload()
    if isinstance(reader, event_accumulator.EventAccumulator):
        return {tag: [(item.step, item.value) for item in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}
    tags = reader.Tags()["tensors"]
    return {tag: [(item.step, item.tensor_proto.float_val[0]) for item in reader.Tensors(tag)] for tag in tags}


def readers(folder):
    """The second is the one behind TensorBoard's server."""
    return [module.EventAccumulator(str(folder)) for module in (event_accumulator, plugin_event_accumulator)]


def expected(run):
    rows = tools.history(run)
    return {
        key: [(row["step"], pytest.approx(row[key], nan_ok=True)) for row in rows if key in row]
        for key in ("loss", "val/loss")
    }


def test_curves_are_the_history_after_every_kind_of_stop(tmp_path):
    run = tmp_path / "run"
    watching = []

    def check(steps):
        # Those that were open during the earlier launches stand for a TensorBoard that was left running.
        watching.extend(readers(run / "tensorboard"))
        assert [step for step, _ in raw(run / "tensorboard")["loss"]] == list(range(1, steps + 1))
        assert raw(run / "tensorboard") == expected(run)
        for reader in watching:
            assert accumulated(reader) == expected(run)

    launch(run, TensorBoardHook(), Interrupt(preempt=13))
    check(13)
    assert subprocess.run([sys.executable, "-c", KILLED, run], cwd=ROOT).returncode == -signal.SIGKILL
    check(27)
    launch(run, TensorBoardHook(), Interrupt(fail=24), offset=1)
    check(tools.history(run)[-1]["step"])
    launch(run, TensorBoardHook(), Interrupt(preempt=38), offset=2)
    check(38)
    tools.rollback(run, "epoch_3")
    launch(run, TensorBoardHook(), Interrupt(preempt=32), offset=3)
    check(32)
    for steps in (45, 59):
        launch(run, TensorBoardHook(), th.RollbackHook("loss"), bad_batch=(4, 4))
        check(steps)
    launch(run, TensorBoardHook())
    check(59)


def test_a_run_on_an_object_store_needs_a_local_folder_which_may_be_new_at_each_launch(tmp_path):
    with bucket() as url:
        launch(url, Interrupt(preempt=13))
        with pytest.raises(th.UsageError, match="local log_dir"):
            launch(url, TensorBoardHook())
        launch(url, TensorBoardHook(tmp_path / "a"), Interrupt(preempt=25))
        launch(url, TensorBoardHook(tmp_path / "b"))
        assert len(raw(tmp_path / "b")["loss"]) == 60 and raw(tmp_path / "b") == expected(url)


def test_only_the_runs_own_files_are_replaced(tmp_path, caplog):
    logs = tmp_path / "logs"
    launch(tmp_path / "other", TensorBoardHook(logs), epochs=1, loss="other", score="val/other")
    (logs / "events.out.tfevents.1.mine").touch()
    before = {path: path.read_bytes() for path in logs.iterdir()}
    for epochs in (1, 2):
        launch(tmp_path / "run", TensorBoardHook(logs), epochs=epochs)
    assert {path: path.read_bytes() for path in before} == before
    assert raw(logs)["loss"] == expected(tmp_path / "run")["loss"]
    assert "another run's curves" in caplog.text


def test_a_run_that_was_moved_has_no_overlap(tmp_path):
    launch(tmp_path / "a", TensorBoardHook(), epochs=1)
    os.rename(tmp_path / "a", tmp_path / "b")
    launch(tmp_path / "b", TensorBoardHook(), epochs=2)
    assert raw(tmp_path / "b" / "tensorboard") == expected(tmp_path / "b")


def test_no_curve_has_two_values_at_a_step(tmp_path):
    with th.Run(tmp_path / "both", model=Net(), hooks=[TensorBoardHook()]) as run:
        for _ in run.epochs(2):
            run.step_end({"loss": 1.0})
            run.epoch_end({"loss": 1e300})
    assert raw(tmp_path / "both" / "tensorboard") == {
        "loss": [(1, 1), (2, 1)],
        "loss/epoch": [(1, math.inf), (2, math.inf)],
    }
    with th.Run(tmp_path / "epochs", model=Net(), hooks=[TensorBoardHook()]) as run:
        for epoch in run.epochs(2):
            run.epoch_end({"größe\udcff": epoch})
    assert raw(tmp_path / "epochs" / "tensorboard") == {"größe\\udcff": [(1, 0), (2, 1)]}


def test_the_hydra_config_builds_it(tmp_path):
    with initialize_config_dir(str(ROOT / "configs"), version_base=None):
        config = compose("trainhooks", ["hooks=[default,tensorboard]", f"hooks.tensorboard.log_dir={tmp_path}"])
    assert build_hooks(config)["tensorboard"].log_dir == str(tmp_path)


def test_bad_input_is_named_before_training(tmp_path, monkeypatch):
    for log_dir in ("s3://bucket/logs", "", 3):
        with pytest.raises(th.UsageError, match="local folder"):
            TensorBoardHook(log_dir)
    (tmp_path / "file").touch()
    with pytest.raises(th.StorageError, match="cannot make its folder"):
        launch(tmp_path / "run", TensorBoardHook(tmp_path / "file"))
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(th.UsageError, match=r"\[tensorboard\]"):
        TensorBoardHook()
