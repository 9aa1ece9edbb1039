"""The seams that adapters use."""

import ast
import contextlib
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import trainhooks as th
import trainhooks.integrations
from tests.training import Net, StopAt, alarms, assert_same
from trainhooks.integrations.toolkit import Attributes, RunFactory, scalars


def test_factory_builds_runs_that_store_the_users_components_and_the_adapters(tmp_path):
    def launch(value):
        mine, theirs = torch.tensor(value), SimpleNamespace(count=value, other=value, call=print)
        runs = RunFactory("toy", tmp_path, components={"count": mine}, hooks=iter([th.CheckpointHook()]))
        with runs.build({}, {"count": Attributes(theirs, left_out=["other"])}, model=Net()) as run:
            for _ in run.epochs(1):
                pass
        return mine.item(), theirs.count, theirs.other

    assert [launch(1), launch(2)] == [(1, 1, 1), (1, 1, 2)]


@pytest.mark.parametrize(
    ("arguments", "named"),
    [({"per_rank_components": {"toy/x": torch.zeros(1)}}, "'toy/x'"), ({"hooks": [print]}, "trainhooks.Hook")],
)
def test_factory_refuses_bad_arguments_at_once(tmp_path, arguments, named):
    with pytest.raises(th.UsageError, match=named):
        RunFactory("toy", tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_scalars_are_the_entries_of_one_number():
    metrics = {"a": 1, "b": torch.tensor(2.0), "c": np.float32(3), "matrix": torch.eye(2), "text": "4"}
    assert scalars(metrics, "val/") == {"val/a": 1.0, "val/b": 2.0, "val/c": 3.0}


def test_scalars_do_not_read_a_tensor_on_a_device():
    [kept] = scalars({"loss": torch.ones((), device="meta", requires_grad=True)}, "").values()
    assert kept.is_meta and not kept.requires_grad


class Noting(Net):
    notes = ()

    def get_extra_state(self):
        return list(self.notes)

    def set_extra_state(self, state):
        self.notes = state


def train(directory, *hooks):
    torch.manual_seed(0)
    model = Noting()
    model.head.weight.requires_grad_(False)
    with contextlib.suppress(SystemExit), th.Run(directory, model=model, hooks=[th.CheckpointHook(), *hooks]) as run:
        while run.progress.epoch < 2:
            model.notes = [run.epoch_start(2), *model.notes]
            for parameter in model.parameters():
                parameter.data.add_(torch.rand(()))
            for _ in run.batches(range(2)):
                run.step_end()
            model.head.bias.data.mul_(2)
            run.epoch_end()
    return run, model.state_dict()


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_code_around_the_batches_changes_the_parameters_once(tmp_path, caplog, step):
    train(tmp_path / "stopped", StopAt(step))
    assert_same(train(tmp_path / "stopped")[1], train(tmp_path / "whole")[1])
    assert alarms(caplog) == []


def test_only_a_checkpoint_in_its_folder_is_a_runs_own(tmp_path):
    other = th.LoadCheckpointHook(resume_from=tmp_path / "a")
    runs = [train(tmp_path / "a", StopAt(1)), train(tmp_path / "b", other), train(tmp_path / "b", other)]
    assert [run.resumed_own for run, _ in runs] == [False, False, True]


@pytest.mark.parametrize("name", ["ignite", "mmengine"])
def test_adapter_imports_public_names_and_its_own_librarys_private_ones(name):
    files = Path(trainhooks.integrations.__file__).with_name(name).glob("*.py")
    imports = [node for file in files for node in ast.walk(ast.parse(file.read_text())) if type(node) is ast.ImportFrom]
    own = (f"trainhooks.integrations.{name}.", f"trainhooks.compat.{name}_", "trainhooks.compat.patches")
    ours = [node for node in imports if node.module.startswith("trainhooks") and not node.module.startswith(own)]

    assert {node.module for node in ours} == {"trainhooks", "trainhooks.integrations.toolkit"}
    assert all(alias.name in sys.modules[node.module].__all__ for node in ours for alias in node.names)


@pytest.mark.parametrize("name", ["ignite", "mmengine"])
def test_import_without_the_library_names_the_extra(monkeypatch, name):
    for module in (f"trainhooks.integrations.{name}", f"{name}.engine"):
        monkeypatch.delitem(sys.modules, module, raising=False)
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=rf"trainhooks\[{name}\]"):
        __import__(f"trainhooks.integrations.{name}")
