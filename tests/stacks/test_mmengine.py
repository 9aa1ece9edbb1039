import os
import signal

import psutil
import pytest
import torch
from mmengine.config import Config
from mmengine.hooks import Hook
from mmengine.optim import OptimWrapper, OptimWrapperDict
from mmengine.registry import HOOKS
from mmengine.runner import EpochBasedTrainLoop, FlexibleRunner, loops
from torch.utils.data import DataLoader

import trainhooks as th
from tests.stacks.mmengine_job import EPOCHS, ITERATIONS, Launch, Model, in_pieces, loader
from tests.training import Augmented, StopAt, alarms, assert_same, contents, names
from trainhooks.integrations.mmengine import TrainhooksHook


@pytest.fixture(autouse=True)
def no_pause_between_passes(monkeypatch):
    monkeypatch.setattr(loops, "time", type("Clock", (), {"sleep": lambda seconds: None}))


class TwoOptimizers(Model):
    latest = None

    def __init__(self):
        super().__init__()
        TwoOptimizers.latest = self

    @classmethod
    def wrappers(cls):
        parts = {"backbone": cls.latest.net.backbone, "head": cls.latest.net.head}
        return OptimWrapperDict(
            **{
                name: OptimWrapper(torch.optim.AdamW(part.parameters(), 0.05), accumulative_counts=count)
                for count, (name, part) in enumerate(parts.items(), 1)
            }
        )

    def train_step(self, data, optim_wrapper):
        for wrapper in optim_wrapper.values():
            wrapper.update_params(self(*data, "loss")["loss"])
        return {}


def shuffled(kind=DataLoader, **arguments):
    return lambda: kind(Augmented(), 4, shuffle=True, **arguments)


ONE_CYCLE = [{"type": "OneCycleLR", "eta_max": 0.1, "total_steps": 9, "end": 9, "by_epoch": False}]
JOBS = {
    "epochs": {},
    "epochs with workers": {
        "loop": {**EPOCHS, "max_epochs": 2},
        "train_dataloader": loader(num_workers=1),
        "val_dataloader": loader(size=4, num_workers=1, persistent_workers=True, dataset=[Augmented()[0]] * 4),
    },
    "one cycle and dynamic intervals": {
        "loop": {**EPOCHS, "val_interval": 5, "dynamic_intervals": [(3, 1)]},
        "param_scheduler": ONE_CYCLE,
    },
    "two optimizers": {"model": TwoOptimizers, "optim_wrapper": TwoOptimizers.wrappers, "param_scheduler": ONE_CYCLE},
    "early stopping": {"loop": {**EPOCHS, "max_epochs": 9}, "patience": 1},
    "iterations": {"loop": ITERATIONS},
    "iterations that stop early": {"loop": ITERATIONS, "patience": 1},
    "iterations of an endless sampler": {"loop": ITERATIONS, "train_dataloader": loader("InfiniteSampler")},
    "iterations with workers": {"loop": ITERATIONS, "train_dataloader": loader("InfiniteSampler", num_workers=1)},
    "iterations of torch's loader": {"loop": ITERATIONS, "train_dataloader": shuffled()},
    "iterations of torch's loader with workers": {"loop": ITERATIONS, "train_dataloader": shuffled(num_workers=1)},
    "iterations of ResumableLoader": {"loop": ITERATIONS, "train_dataloader": shuffled(th.ResumableLoader)},
}


@pytest.mark.parametrize("name", JOBS)
def test_with_the_hook_and_stopped_everywhere_a_runner_ends_as_a_plain_one(tmp_path, caplog, name):
    plain = Launch(tmp_path / "plain", False, **JOBS[name]).train()
    assert_same(Launch(tmp_path / "whole", [th.CheckpointHook()], **JOBS[name]).train().outcome, plain.outcome)

    resumed, stops = in_pieces(tmp_path / "pieces", **JOBS[name])

    assert stops == plain.runner.iter + plain.runner.epoch
    assert_same(resumed.outcome, plain.outcome)
    assert alarms(caplog) == []


@pytest.mark.parametrize(
    ("short", "long", "saved"),
    [
        ({**EPOCHS, "max_epochs": 2}, EPOCHS, ["epoch_1", "epoch_2", "epoch_3"]),
        ({**ITERATIONS, "max_iters": 4}, ITERATIONS, ["iter_2", "iter_4", "iter_6", "iter_7"]),
    ],
)
def test_finished_run_changes_no_checkpoint_and_carries_on_when_given_more(tmp_path, short, long, saved):
    def launch(folder, hooks, loop):
        return Launch(folder, hooks, loop=loop, param_scheduler=ONE_CYCLE).train()

    launch(tmp_path, None, short)
    before = contents(tmp_path / "checkpoints")
    launch(tmp_path, None, short)
    assert contents(tmp_path / "checkpoints") == before

    longer = launch(tmp_path, None, long)

    assert names(tmp_path / "checkpoints") == saved
    assert_same(longer.outcome["weights"], launch(tmp_path / "plain", False, long).outcome["weights"])


@pytest.mark.parametrize("loop", [EPOCHS, ITERATIONS], ids=["epochs", "iterations"])
def test_validation_scores_the_checkpoint_that_it_measured(tmp_path, loop):
    job = Launch(tmp_path, [th.BestCheckpointHook("val/fit/error", "min", keep=9)], loop=loop).train()

    scores = {entry[1]: entry[-1]["fit/error"] for entry in job.diary.entries if isinstance(entry[-1], dict)}
    checkpoints = th.list_checkpoints(tmp_path / "checkpoints")
    assert {item.progress.step: item.metrics["val/fit/error"] for item in checkpoints} == scores


def test_sigterm_to_the_trainer_and_its_workers_saves_the_iteration_loop(tmp_path, caplog):
    class Signal(Hook):
        def before_train_iter(self, runner, batch_idx, data_batch=None):
            if runner.iter == 2:
                for process in [*psutil.Process().children(), psutil.Process()]:
                    if process.name() == "pt_data_worker" or process.pid == os.getpid():
                        process.send_signal(signal.SIGTERM)

    job = Launch(tmp_path, None, more_hooks=lambda: [Signal()], **JOBS["iterations with workers"]).train()

    assert (job.exit_code, names(tmp_path / "checkpoints"), alarms(caplog)) == (75, ["iter_2", "iter_3"], [])


def test_hook_is_built_from_a_config_file_and_leaves_validation_alone(tmp_path):
    (tmp_path / "config.py").write_text(
        "custom_imports = dict(imports=['trainhooks.integrations.mmengine'])\n"
        "custom_hooks = [dict(type='TrainhooksHook', processor=dict(type='SafetensorsProcessor'),\n"
        "    hooks=[dict(type='CheckpointHook', every_epochs=None, every_steps=4, save_last=False)])]\n"
    )
    hooks = Config.fromfile(tmp_path / "config.py").custom_hooks
    job = Launch(tmp_path, False, more_hooks=lambda: [HOOKS.build(hook) for hook in hooks])

    job.diary.note = lambda *values: None
    job.runner.val()
    assert not (tmp_path / "checkpoints").exists()
    job.train()
    assert sorted(path.name for path in tmp_path.glob("checkpoints/iter*.safetensors")) == [
        "iter_4.safetensors",
        "iter_8.safetensors",
    ]


def test_what_a_resume_would_lose_is_named(tmp_path, caplog):
    class Counting(Hook):
        def before_save_checkpoint(self, runner, checkpoint):
            checkpoint["count"] = 1

    best = {"checkpoint": {"type": "CheckpointHook", "save_best": "fit/error", "rule": "less"}}
    hooks = [StopAt(1), th.BestCheckpointHook("val/fit/error")]
    Launch(tmp_path, hooks, default_hooks=best, more_hooks=lambda: [Counting()]).train()
    assert [message.split()[0] for message in alarms(caplog)] == ["EMAHook", "Counting", "CheckpointHook"]

    Launch(tmp_path, [StopAt(2)], randomness={"seed": 1}).train()
    assert "The seed was 0 and is now 1" in caplog.text


def test_load_from_gives_the_first_weights_and_not_those_of_a_resume(tmp_path):
    torch.manual_seed(1)
    torch.save({"state_dict": Model().state_dict()}, tmp_path / "start.pth")
    job = {"load_from": str(tmp_path / "start.pth"), "loop": {**EPOCHS, "max_epochs": 1}}

    resumed, _ = in_pieces(tmp_path / "pieces", **job)

    assert_same(resumed.outcome, Launch(tmp_path / "plain", False, **job).train().outcome)


def test_persistent_training_workers_are_named(tmp_path, caplog):
    job = Launch(tmp_path, [StopAt(1)], train_dataloader=loader(num_workers=1, persistent_workers=True)).train()
    job.runner.train_dataloader._iterator = None
    assert ["persistent" in message for message in alarms(caplog)] == [True]


def test_flexible_runner_is_refused(tmp_path):
    settings = {"train_dataloader": loader(), "train_cfg": dict(EPOCHS), "log_level": "ERROR"}
    settings |= {"optim_wrapper": {"optimizer": {"type": "SGD", "lr": 0.1}}, "custom_hooks": [TrainhooksHook()]}
    with pytest.raises(th.UsageError, match="FlexibleRunner"):
        FlexibleRunner(Model(), work_dir=str(tmp_path), **settings).train()


class OwnLoop(EpochBasedTrainLoop):
    def run_epoch(self):
        super().run_epoch()


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"randomness": {"seed": None}}, "randomness=dict"),
        ({"resume": True}, "resume=True"),
        ({"loop": {"type": OwnLoop, "max_epochs": 1}}, "OwnLoop"),
        ({"more_hooks": lambda: [TrainhooksHook()]}, "one TrainhooksHook"),
        ({"default_hooks": {}, "run": {"directory": "."}}, "checkpoint=None"),
        ({"run": {"components": {"mmengine": torch.zeros(1)}}}, "'mmengine'"),
        ({"run": {"processor": {"type": "Safetensors"}}}, "'Safetensors'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_could_not_resume_is_refused_by_name(tmp_path, monkeypatch, arguments, named):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(th.UsageError, match=named):
        Launch(tmp_path, None, **arguments).train()
    assert not list(tmp_path.rglob("*.pth"))
