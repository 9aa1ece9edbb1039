import json
import os
import signal
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import trainhooks as th
from tests.config import commands
from tests.config.commands import TINY, python
from tests.config.own_code import Net, points
from tests.training import assert_same, contents, names

train = commands.train
SIGNAL = ["+hooks.signal._target_=mine.SignalAt", "+hooks.signal.step=13"]


def weights(folder):
    return dict(th.load_weights(f"{folder}/output"))


def saved_config(folder):
    return json.loads(Path(folder, "output/configuration.json").read_text())


@pytest.mark.parametrize(
    "choices",
    [
        ["processor=default", "scheduler=cosine"],
        ["processor=safetensors", "scheduler=plateau", "optimizer=sgd"],
        ["processor=sharded", "scheduler=none"],
        ["scheduler=step", "trainer.scheduler_interval=step", "trainer.mixed_precision=bf16", "loader.num_workers=1"],
    ],
    ids=" ".join,
)
def test_preempted_job_ends_like_an_unbroken_one(train, choices):
    assert train(*choices, "run_dir=whole")[0] == 0
    assert train(*choices, *SIGNAL)[0] == 75
    assert names("runs/default")[-1] == "iter_13"
    status, output = train(*choices, *SIGNAL)
    assert (status, "WARNING" in output) == (0, False), output
    assert_same(weights("runs/default"), weights("whole"))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_rollback_hook_skips_the_bad_batch_of_each_epoch(train):
    choices = ["hooks=[default,rollback]", "data._target_=mine.data_with_a_nan"]
    assert [train(*choices)[0] for _ in range(3)] == [75, 75, 0]
    losses = torch.tensor([row["loss"] for row in th.tools.history("runs/default") if "loss" in row])
    assert len(losses) == 18 and losses.isfinite().all()


@pytest.mark.parametrize("processor", ["default", "safetensors", "sharded"])
def test_skip_frozen_is_a_key_of_each_processor(train, processor):
    assert train("model._target_=mine.PartlyFrozen", f"processor={processor}", "processor.skip_frozen=true")[0] == 0
    assert set(weights("runs/default")) - set(th.load_weights("runs/default/epoch_2")) == {"0.weight", "0.bias"}


def test_own_processor_need_not_know_skip_frozen_unless_it_is_set(train):
    assert train("processor._target_=mine.OwnProcessor")[0] == 0
    status, output = train("processor._target_=mine.OwnProcessor", "processor.skip_frozen=true")
    assert status != 0 and "takes no such argument" in output


@pytest.mark.parametrize("workers", [0, 1])
def test_preempted_job_on_an_endless_stream_ends_like_an_unbroken_one(train, workers):
    base = [*TINY, "data._target_=mine.stream", "loader.batch_size=4", f"loader.num_workers={workers}"]
    base += ["trainer.max_steps=16", "trainer.validate_every_steps=5", "scheduler=cosine"]
    base += ["trainer.scheduler_interval=step"]
    status, output = train("run_dir=whole", base=base)
    assert (status, train(*SIGNAL, base=base)[0]) == (0, 75), output
    status, output = train(*SIGNAL, base=base)
    assert (status, "WARNING" in output, "Step 15/16: train/loss" in output) == (0, False, True), output
    assert_same(weights("runs/default"), weights("whole"))
    assert "Nothing to do: 16 of 16 steps" in train(base=base)[1]


def test_a_longer_cosine_and_a_new_rate_are_told_and_taken_with_override(train):
    def rate(folder, epoch):
        return torch.load(f"{folder}/epoch_{epoch}_trainer_state.pth")["optimizer"]["param_groups"][0]["lr"]

    old, new = ["scheduler=cosine", "run_dir=run"], ["trainer.max_epochs=4", "optimizer.lr=0.002"]
    assert train(*old)[0] == train(*old, *new, "run_dir=always")[0] == 0
    assert "override=" in train(*old, *new, "run_dir=fork", "hooks.load.resume_from=run")[1]
    status, output = train(*old, *new, "hooks.load.override=[lr,lr_scheduler]")
    assert (status, "WARNING" in output) == (0, False), output
    assert rate("run", 3) == rate("always", 3)
    assert "'ema' names none" in train("processor.output_from=ema")[1]


@pytest.mark.parametrize(
    ("settings", "length"),
    [([], 2), (["trainer.scheduler_interval=step", "trainer.accumulate_batches=3"], 8), (["scheduler.T_max=50"], 50)],
)
def test_cosine_is_as_long_as_the_run_unless_it_is_given_a_length(train, settings, length):
    status, output = train("scheduler=cosine", *settings)
    stored = torch.load("runs/default/epoch_2_trainer_state.pth")["lr_scheduler"]
    assert (status, "WARNING" in output, stored["T_max"]) == (0, False, length)


def test_finished_job_run_again_changes_no_file(train, tmp_path):
    train()
    before = contents(tmp_path)
    for _ in range(2):
        status, output = train()
        assert (status, "Nothing to do" in output) == (0, True)
    assert contents(tmp_path) == before
    assert sorted(os.listdir()) == ["mine.py", "runs"]


def test_hooks_are_changed_and_removed_by_name(train):
    assert train("hooks.checkpoint.every_steps=3", "hooks.checkpoint.keep_last=2", "~hooks.best")[0] == 0
    assert names("runs/default") == ["iter_18", "epoch_2"]
    assert not os.path.exists("runs/default/output_best")


def test_default_folder_refuses_another_experiment_but_takes_more_epochs(train):
    train()
    status, output = train("seed=1")
    assert (status, "seed: 0 -> 1" in output, "run_dir=" in output) == (2, True, True)
    assert train("trainer.max_epochs=3", "hooks.checkpoint.keep_last=1", base=TINY[:-1])[0] == 0
    assert names("runs/default")[-1] == "epoch_3"
    status, output = train("seed=1", "run_dir=runs/default")
    assert (status, "seed: 0 -> 1" in output) == (0, True)


def test_empty_used_and_mistyped_folders_are_each_stated(train):
    assert "Starting afresh" in train("run_dir=a")[1]
    assert "Resumed from" in train("run_dir=a")[1]
    assert "Starting from the weights" in train("run_dir=b", "hooks.load={resume_from:a,load_all_state:false}")[1]
    status, output = train("run_dir=c", "hooks.load.resume_from=typo")
    assert (status != 0, "typo" in output) == (True, True)


def test_preempted_sweep_carries_on_and_its_members_stay_apart(train):
    sweep = ["--multirun", "run_dir=sweep", "seed=0,1,2", *SIGNAL, "+hooks.signal.folder=seed-1"]
    Path("conf").mkdir()
    Path("conf/tiny.yaml").write_text(
        "defaults: [trainhooks, _self_]\nmodel: {_target_: mine.Net}\ndata: {_target_: mine.data}\n"
        "loader: {batch_size: 4}\n"
    )
    base = ["--config-dir", "conf", "--config-name", "tiny"]
    assert train(*sweep, "trainer.max_epochs=2", base=base)[0] == 75
    assert sorted(os.listdir("sweep")) == ["seed-0", "seed-1"]
    assert train(*sweep, "trainer.max_epochs=3", base=base)[0] == 0
    assert [names(f"sweep/{name}")[-1] for name in os.listdir("sweep")] == ["epoch_3"] * 3
    train("run_dir=alone", "seed=1", "trainer.max_epochs=3", base=base)
    assert_same(weights("sweep/seed-1"), weights("alone"))
    assert "Nothing to do" in train("-m", "run_dir=sweep", "seed=2", "trainer.max_epochs=3", base=base)[1]


def test_each_member_of_a_sweep_has_a_mirror_of_its_own(train):
    assert train("-m", "run_dir=first", "seed=0,1", "trainer.mirror=safe")[0] == 0
    status, output = train("-m", "run_dir=second", "seed=0,1", "trainer.mirror=safe")
    assert (status, output.count("Resumed from")) == (0, 2)
    assert sorted(os.listdir("safe")) == sorted(os.listdir("second"))


def test_sweep_over_any_setting_keeps_members_apart_and_outlives_a_failure(train):
    status, output = train("-m", "hooks.checkpoint.keep_last=0,1,2", "trainer.mixed_precision=no,bf16")
    assert (status, "Member 1 of the sweep failed" in output) == (2, True)
    assert len(os.listdir("runs/default")) == 4


def test_signal_before_training_starts_also_exits_75(train):
    base = [TINY[0], "data._target_=mine.signalled_data"]
    assert [train(base=base)[0], train(base=base)[0]] == [75, 0]


def test_secrets_reach_neither_the_run_folder_nor_the_log(train, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_SETTING", "hunter2-env")
    secrets = ["+model.hub_token=hunter2-a,hunter2-b", "+model.extras=${oc.env:MY_SETTING}", "+db.password=hunter2"]
    status, output = train("-m", *secrets)
    assert (status, len(os.listdir("runs/default"))) == (0, 2)
    files = contents(tmp_path / "runs")
    assert "hunter2" not in output + "".join(files)
    assert not any(b"hunter2" in data for data in files.values())


@pytest.mark.parametrize(
    ("overrides", "warnings"),
    [
        (["run_dir='runs/${now:%Y-%m-%d_%H-%M-%S}'"], 1),
        (["run_dir='runs/${now:%H%M}'"], 1),
        (["+stamp='${now:%b%d}'", "run_dir='runs/${stamp}'"], 1),
        (["hydra.run.dir='out/${now:%M%S}'", "run_dir='${hydra:runtime.output_dir}/run'"], 1),
        (["hydra.run.dir=out", "run_dir='${hydra:runtime.output_dir}/run'"], 0),
        (["run_dir='runs/seed${seed}'"], 0),
    ],
)
def test_folder_named_after_the_launch_warns_once(train, overrides, warnings):
    status, output = train(*overrides)
    assert (status, output.count("named after this launch")) == (0, warnings)


def test_hydra_changing_folder_does_not_move_the_run(train):
    assert train("hydra.job.chdir=true", "hydra.run.dir='out/${now:%f}'")[0] == 0
    assert names("runs/default")[-1] == "epoch_2"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("trainer.max_epoch=3", "Did you mean 'max_epochs'?"),
        ("hooks.checkpoint.keep_lst=3", "Did you mean 'keep_last'?"),
        ("+hooks.checkpoint.keep_lst=3", "Did you mean 'keep_last'?"),
        ("+hooks.checkpont.keep_last=3", "Did you mean 'checkpoint'?"),
        ("+loader.num_worker=3", "Did you mean 'num_workers'?"),
        ("+model.widht=3", "Did you mean 'width'?"),
        ("~hooks.bset", "hooks.bset"),
        ("processor=safetensor", "safetensors"),
        ("hooks.checkpoint.keep_last=-1", "hooks.checkpoint: keep_last must be"),
        ("trainer.accumulate_batches=many", "accumulate_batches must be"),
        ("optimizer.lr=-1", "optimizer: Invalid learning rate"),
        ("optimizer.lr=fast", "optimizer"),
        ("optimizer.lr=${nothing}", "optimizer.lr"),
        ("optimizer.lr=???", "lr"),
        ("scheduler.gamma=steep", "scheduler"),
        ("loss._target_=nowhere.Loss", "cannot import 'nowhere.Loss'"),
        ("loss._target_=mine.Nothing", "cannot import 'mine.Nothing'"),
        ("+trainer.hooks=3", "trainer.hooks"),
        ("seed=abc", "seed must be"),
        ("seed=1,2", "--multirun"),
        ("seed", "key=value"),
        ("run_dir=null", "run_dir must be"),
        ("~optimizer", "no value for optimizer"),
        ("--config-name=absent", "absent"),
        ("--config-dir=absent", "not a folder"),
    ],
)
def test_bad_config_gives_a_short_message(train, arguments, expected):
    status, output = train(arguments)
    assert (status, expected in output) == (2, True), output
    assert len(output.splitlines()) <= 3
    assert len(output) < 500


def test_misspelt_metric_gives_a_short_message_after_the_save(train):
    status, output = train("hooks.best.metric_key=val/los")
    *_, saved, message = output.splitlines()
    assert status == 2 and "Saved" in saved and "'val/loss'" in message and "Traceback" not in output
    assert len(message) < 500


def test_bug_in_the_users_code_keeps_its_traceback(train):
    with pytest.raises(ValueError, match="a bug of my own") as caught:
        train(base=["model._target_=mine.Buggy"])
    assert caught.traceback[-1].path.name == "mine.py"
    Path("broken.py").write_text("import no_such_package\n")
    with pytest.raises(ImportError, match="no_such_package"):
        train(base=["model._target_=broken.Net"])


def test_data_without_validation_names_the_hook_to_remove(train):
    base = [TINY[0], "data._target_=mine.points", "+data.size=8"]
    status, output = train(base=base)
    assert (status, "~hooks.best" in output) == (2, True)
    assert train("~hooks.best", base=base)[0] == 0


@pytest.mark.parametrize(
    ("shape", "message"), [("three", "3 data sets"), ("named", "'validation'"), ("empty", "no samples")]
)
def test_data_of_another_shape_is_refused_at_the_start(train, shape, message):
    Path(f"shape_{shape}.py").write_text(
        "import torch\ndata = torch.utils.data.TensorDataset(torch.zeros(4, 2))\n"
        "three, empty = lambda: (data,) * 3, lambda: (data, [])\nnamed = lambda: {'train': data, 'validation': data}\n"
    )
    status, output = train(f"data._target_=shape_{shape}.{shape}")
    assert (status, message in output) == (2, True), output


def test_setting_added_at_the_wrong_level_gets_a_warning(train):
    assert "Did you mean 'trainer.max_epochs'" in train("+max_epochs=3")[1]
    assert "WARNING" not in train("+max_epochs=2", "trainer.max_epochs=${max_epochs}")[1]


def test_help_shows_examples_and_cfg_shows_the_settings(train):
    status, output = train("--help")
    assert (status, "trainhooks train --multirun" in output) == (0, True)
    status, output = train("--cfg", "job")
    assert (status, "max_overhead: null" in output, os.listdir()) == (0, True, ["mine.py"])


EXPERIMENT = """\
# @package _global_
run_dir: ~/café runs/a
optimizer:
  lr: 1e-3
trainer:
  mixed_precision: no
hooks:
  checkpoint:
    every_steps: 1e3
  best:
    rule: MIN
"""


def save_experiment(data):
    Path("conf/experiment").mkdir(parents=True)
    Path("conf/experiment/a.yaml").write_bytes(data)
    return "--config-dir=conf", "+experiment=a"


def test_config_as_people_type_it(train, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert train(*save_experiment(EXPERIMENT.replace("\n", "\r\n").encode()))[0] == 0
    assert saved_config("home/café runs/a")["optimizer"]["lr"] == 0.001
    assert "Resumed from" in train("run_dir=~/lr=1", "hooks.load.resume_from=~/café runs/a")[1]
    assert os.path.isdir("home/lr=1")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (EXPERIMENT.encode("utf-8-sig"), "byte-order mark"),
        (EXPERIMENT.encode("utf-16"), "UTF-8"),
        (EXPERIMENT.encode("cp1252"), "UTF-8"),
        (EXPERIMENT.replace("  lr", "\tlr").encode(), "line 4"),
    ],
    ids=["bom", "utf-16", "cp1252", "tab"],
)
def test_config_that_hydra_would_misread_names_the_file_and_the_cause(train, data, cause):
    status, output = train(*save_experiment(data))
    assert (status, cause in output, "a.yaml" in output) == (2, True, True), output


def test_own_group_file_with_a_bom_replaces_the_shipped_one(train):
    Path("conf/optimizer").mkdir(parents=True)
    Path("conf/optimizer/adamw.yaml").write_text("_target_: torch.optim.AdamW\nlr: 0.5\n", encoding="utf-8-sig")
    assert train("--config-dir", "conf")[0] == 0
    assert saved_config("runs/default")["optimizer"] == {"_target_": "torch.optim.AdamW", "lr": 0.5}


@pytest.mark.parametrize(("ranks", "data"), [(2, "data"), (3, "loaders")])
def test_ranks_share_one_folder_and_resume_exactly(train, tmp_path, ranks, data):
    def torchrun(*arguments):
        launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"]
        job = [TINY[0], f"data._target_=mine.{data}", *TINY[2:]]
        return python(*launcher, "-m", "trainhooks", "train", *job, *arguments, cwd=tmp_path)

    # Each rank reads another clock, down to the microsecond. Five batches leave each epoch a short last step.
    options = ["trainer.accumulate_batches=2", "hooks.best.restore_best=true", "+hooks.signal._target_=mine.SignalAt"]
    sweep = ["-m", "+variant=a,b", "+hooks.signal.step=4", "+hooks.signal.folder=b", *options]
    Path("conf").mkdir()
    Path("conf/ranks.yaml").write_text("defaults: [trainhooks, _self_]\nrun_dir: runs/${now:%f}\n")
    first = torchrun(*sweep, "--config-dir=conf", "--config-name=ranks")
    whole, stopped = sorted(Path("runs").glob("*/*"), key=lambda path: path.name)
    assert (first.stdout.count("named after this launch"), first.stdout.count("Epoch 1/2")) == (2, 2), first.stdout
    assert (len(os.listdir("runs")), names(stopped)[-1]) == (2, "iter_4")
    second = torchrun(*options, "+hooks.signal.step=4", f"run_dir={stopped}")
    assert (second.returncode, second.stdout.count("Resumed from")) == (0, 1), second.stdout
    assert_same(weights(stopped), weights(whole))
    metrics = th.list_checkpoints(stopped)[-1].metrics
    assert metrics == th.list_checkpoints(whole)[-1].metrics

    # Nine samples do not split evenly, and each still counts once.
    model, (inputs, targets) = Net().eval(), points(9).tensors
    model.load_state_dict(weights(stopped))
    assert metrics["val/loss"] == pytest.approx(cross_entropy(model(inputs), targets).item(), rel=1e-5)


def test_sweep_under_submitit_exits_75_and_carries_on(train):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    sweep = ["-m", "hydra/launcher=submitit_local", "seed=3", *SIGNAL]
    assert train(*sweep)[0] == 75
    assert train(*sweep)[0] == 0
    (member,) = Path("runs/default").iterdir()
    train("seed=3", "run_dir=alone")
    assert_same(weights(member), weights("alone"))


@pytest.mark.parametrize(
    ("keys", "fails", "is_told"),
    [([], False, True), (["trainer.audit=error"], True, True), (["trainer.audit=off"], False, False)],
)
def test_audit_is_a_key_of_the_trainer(train, keys, fails, is_told):
    status, output = train("model._target_=mine.Counting", *keys)
    assert (bool(status), "model.numbers" in output) == (fails, is_told), output
