"""The tools as a Python program calls them. What they compute is tested through the commands, in tests/cli."""

import dataclasses
import inspect
import json
import os
import pickle
import re
import subprocess
import sys

import pytest
import torch

import trainhooks as th
from tests.cli import conftest
from tests.cli.commands import cli, frozen_run, saved
from tests.training import Job, assert_same, contents, flip_bit, names

finished_run, run = conftest.finished_run, conftest.run


def use_each(run, tmp_path, **arguments):
    first, *_, last = th.list_checkpoints(run)
    return [
        th.tools.inspect(first, **arguments),
        th.tools.verify(first, run / "output", **arguments),
        th.tools.diff(first, last, **arguments),
        th.tools.export(first, tmp_path / "folder", **arguments),
        th.tools.prune(str(run), keep_last=1, **arguments),
    ]


def test_the_best_is_exported_checked_and_compared(run, tmp_path):
    done = th.tools.export(run, tmp_path / "best.pth", pick="best", cast=torch.bfloat16)
    assert (done.sources, done.files) == ((str(run / "epoch_2"),), (done.path,))
    assert th.tools.verify(done.path).ok
    assert not th.tools.diff(run / "output_best", done.path).identical
    assert th.tools.diff(run / "output_best", done.path, rtol=0.01).identical
    found = th.tools.inspect(done.path, include="head.*")
    assert [(item.name, item.dtype) for item in found.tensors] == [
        ("head.weight", "bfloat16"),
        ("head.bias", "bfloat16"),
    ]


def test_damage_is_a_result_of_verify_and_an_error_elsewhere(run):
    flip_bit(run / "epoch_3.pth")
    (run / "epoch_1.json").unlink()
    found = th.tools.verify(run)
    assert not found.ok and found.without_manifest == (str(run / "epoch_1"),)
    assert [check.name for check in found.checks if check.status == "damaged"] == ["epoch_3"]
    assert "no manifest: epoch_1." in cli("verify", run, status=1).err
    with pytest.raises(th.DamageError):
        th.tools.inspect(run / "epoch_3")


def test_prune_removes_nothing_until_told_to(run):
    plan = th.tools.prune(run, keep_last=1)
    assert plan.dry_run and len(names(run)) == 5
    assert th.tools.prune(run, keep_last=1, yes=True).checkpoints == plan.checkpoints
    assert names(run) == [item.name for item in plan.checkpoints if item.action == "keep"] == ["epoch_2", "epoch_5"]


def test_prune_says_who_holds_the_folder(run):
    with Job(run).open(), pytest.raises(th.TrainhooksError, match="prunes for itself") as caught:
        th.tools.prune(run, keep_last=1, yes=True)
    assert pickle.loads(pickle.dumps(caught.value)).owner.startswith(f"process {os.getpid()} on ")


def test_records_are_frozen_throughout_and_can_be_pickled_or_written_as_json(run, tmp_path):
    for record in (records := use_each(run, tmp_path)):
        # Only a value with nothing mutable inside has a hash.
        assert hash(pickle.loads(pickle.dumps(record))) == hash(record)
        assert json.dumps(dataclasses.asdict(record))
        with pytest.raises(dataclasses.FrozenInstanceError):
            record.path = "elsewhere"
    with pytest.raises(TypeError):
        records[0].config["optim"]["lr"] = 1
    assert records[0].config == {"optim": {"lr": 0.05}}


def test_nothing_is_printed_warnings_are_logged_and_progress_is_reported(run, tmp_path, capfd, caplog):
    stages = {}
    use_each(run, tmp_path, progress=lambda label, done, total: stages.update({label: (done, total)}))
    assert capfd.readouterr() == ("", "")
    assert "No config.json" in caplog.text
    assert {"Looking for NaN and Inf", "Verifying", "Comparing", "Writing folder", "Verifying what stays"} < set(stages)
    assert all(total in (done, None) for done, total in stages.values())


def test_renames_are_mappings_or_pairs_and_expressions_come_last(run, tmp_path):
    arguments = {"rename": {"head": "top"}, "rename_regex": [(r"^top\.(.).*", r"\1")]}
    th.tools.export(run, tmp_path / "a.pth", include=["head.*"], **arguments)
    source = th.load_weights(run)
    assert_same(dict(th.load_weights(tmp_path / "a.pth")), {"w": source["head.weight"], "b": source["head.bias"]})


@pytest.mark.parametrize("name", ["inspect", "verify", "diff", "export", "prune"])
def test_every_flag_that_is_not_about_printing_is_a_documented_argument(name):
    flags = set(re.findall(r"(?m)^  --([\w-]+)", cli(name, "--help").out)) - {"json", "all", "depth"}
    function = getattr(th.tools, name)
    parameters = inspect.signature(function).parameters
    keywords = {key for key, item in parameters.items() if item.kind is item.KEYWORD_ONLY}
    # A function cannot be typed in a shell.
    assert keywords - {"retention"} == {flag.replace("-", "_") for flag in flags} | {"progress"}
    assert [key for key in parameters if f"{key}: " not in function.__doc__] == []


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("inspect", {"include": 3}),
        ("inspect", {"include": []}),
        ("inspect", {"exclude": "nothing.*"}),
        ("inspect", {"key": "ema"}),
        ("inspect", {"trusted": "no"}),
        ("verify", {"progress": True}),
        ("diff", {"atol": -1}),
        ("diff", {"rtol": "0.1"}),
        ("export", {"pick": "first"}),
        ("export", {"metric": "score"}),
        ("export", {"rule": "least", "pick": "best"}),
        ("export", {"average": 0}),
        ("export", {"cast": torch.int8}),
        ("export", {"format": "onnx"}),
        ("export", {"force": "no"}),
        ("export", {"base": "base.pth", "partial": True}),
        ("export", {"rename": "head=top"}),
        ("export", {"rename": {"body": "top"}}),
        ("export", {"rename": {"head": "backbone.0"}}),
        ("export", {"rename_regex": {"(": ""}}),
        ("export", {"max_shard_size": 0}),
        ("prune", {"keep_last": 0, "yes": True}),
        ("prune", {"keep_every_epochs": -1}),
        ("prune", {"keep_best": True}),
        ("prune", {"yes": "no", "keep_last": 1}),
    ],
    ids=str,
)
def test_a_wrong_argument_is_named_as_python_spells_it_and_changes_nothing(run, tmp_path, name, arguments):
    before, second = contents(tmp_path), {"diff": [run], "export": [tmp_path / "folder"]}.get(name, [])
    with pytest.raises(th.UsageError, match=f"^{next(iter(arguments))}=") as caught:
        getattr(th.tools, name)(run, *second, **arguments)
    assert " --" not in str(caught.value) and "Kernel" not in str(caught.value)
    assert contents(tmp_path) == before


def test_remedies_name_flags_in_the_shell_and_arguments_in_python(tmp_path):
    frozen_run(tmp_path / "run")
    both = saved(tmp_path / "both.pth", {"model": {"w": torch.ones(2)}, "model_ema": {"w": torch.ones(2)}})
    pickled, new = saved(tmp_path / "module.pth", torch.nn.Linear(2, 2)), tmp_path / "new.pth"
    for source, destination, flag, argument in [
        (both, new, "with --key.", "with key=."),
        (pickled, new, "pass --trusted", "pass trusted=True"),
        (tmp_path / "run", new, "or --partial to", "or partial=True to"),
        (pickled, both, "Pass --force to", "Pass force=True to"),
    ]:
        assert flag in cli("export", source, destination, status=2).err
        with pytest.raises(th.TrainhooksError, match=re.escape(argument)):
            th.tools.export(source, destination)


def test_our_own_folders_are_verified_and_pruned_without_torch(run):
    script = (
        "import sys, trainhooks as th\n"
        "assert th.tools.verify(sys.argv[1]).ok and th.tools.prune(sys.argv[1], keep_last=1, yes=True).checkpoints\n"
        "assert not {'torch', 'hydra', 'numpy', 'rich'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, run], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_results_cannot_be_mistaken_in_an_if(tmp_path):
    Job(tmp_path).train(1)
    assert th.tools.verify(tmp_path)
    with pytest.raises(TypeError, match=r"\.identical"):
        bool(th.tools.diff(tmp_path, tmp_path))
    flip_bit(tmp_path / "epoch_1.pth", 200)
    assert not th.tools.verify(tmp_path)
