import ast
import contextlib
import copy
import io
import itertools
import math
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.optim.lr_scheduler import CosineAnnealingLR, OneCycleLR, ReduceLROnPlateau, StepLR
from torch.utils.data import DataLoader, IterableDataset

import trainhooks as th
from tests.config.commands import forget_accelerate
from tests.training import Augmented, Job, StopAt, StopEverywhere, alarms, assert_same, names


@pytest.fixture(autouse=True)
def fresh_accelerate():
    forget_accelerate()
    yield
    forget_accelerate()


def trainer(job, **arguments):
    defaults = {"model": job.model, "optimizer": job.optimizer, "train_loader": job.loader, "max_epochs": 2}
    return th.EpochTrainer(job.directory, **{**defaults, "loss": mse_loss, "background": False, **arguments})


def history(job):
    return [(item.name, repr(item.metrics)) for item in th.list_checkpoints(job.directory) if "epoch" in item.name]


@pytest.mark.parametrize(
    ("scheduler", "options"),
    [
        (lambda optimizer: StepLR(optimizer, 1, 0.5), {"validate_every": 2, "mixed_precision": "bf16"}),
        (lambda optimizer: OneCycleLR(optimizer, 0.1, total_steps=6), {"scheduler_interval": "step"}),
        (lambda optimizer: ReduceLROnPlateau(optimizer, patience=0, threshold=0.9), {"max_grad_norm": 0.1}),
    ],
    ids=["epoch", "step", "plateau"],
)
def test_stop_at_any_step_gives_the_same_weights_and_metrics(tmp_path, scheduler, options):
    def launch(folder, *hooks):
        job = Job(tmp_path / folder)
        hooks = [th.CheckpointHook(), th.BestCheckpointHook("val/loss", "min"), *hooks]
        objects = {"lr_scheduler": scheduler(job.optimizer), "val_loader": DataLoader(Augmented(5), 2), "hooks": hooks}
        trainer(job, max_epochs=3, accumulate_batches=2, **objects, **options).fit()
        return job

    whole = launch("whole")
    assert whole.optimizer.param_groups[0]["lr"] < 0.05
    for step in range(1, 7):
        with pytest.raises(SystemExit):
            launch("broken", StopAt(step))
    resumed = launch("broken")
    assert_same(resumed.weights, whole.weights)
    assert history(resumed) == history(whole)


class Stream(IterableDataset):
    def __init__(self, size=None):
        self.size = size

    def __iter__(self):
        return itertools.islice(((torch.randn(4), torch.randn(2)) for _ in itertools.count()), self.size)


def plateau(optimizer):
    return {"lr_scheduler": ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)}


def cosine(optimizer):
    return {"lr_scheduler": lambda length: CosineAnnealingLR(optimizer, length), "scheduler_interval": "step"}


def by_steps(folder, *hooks, data=None, schedule=plateau, **arguments):
    """Two steps in an epoch of the job's own data, the second with one batch."""
    job = Job(folder)
    job.loader = job.loader if data is None else DataLoader(data, 4)
    hooks = [th.CheckpointHook(every_steps=1), th.BestCheckpointHook("val/loss", "min"), *hooks]
    settings = {"accumulate_batches": 2, "validate_every_steps": 3, "val_loader": DataLoader(Augmented(5), 2)}
    trainer(job, hooks=hooks, **schedule(job.optimizer), **settings | arguments).fit()
    return job


def reports(job):
    return [(item.name, repr(item.metrics)) for item in th.list_checkpoints(job.directory)]


@pytest.mark.parametrize("schedule", [plateau, cosine])
@pytest.mark.parametrize("data", [None, Stream(12), Stream()], ids=["data set", "stream", "endless stream"])
def test_run_of_max_steps_that_is_stopped_everywhere_gives_the_same_weights_and_metrics(
    tmp_path, caplog, data, schedule
):
    whole = by_steps(tmp_path / "whole", data=data, schedule=schedule, max_steps=7)
    for _ in range(11):
        with contextlib.suppress(SystemExit):
            resumed = by_steps(tmp_path / "broken", StopEverywhere(), data=data, schedule=schedule, max_steps=7)

    assert whole.optimizer.param_groups[0]["lr"] < 0.01
    assert_same(resumed.weights, whole.weights)
    assert (reports(resumed), alarms(caplog)) == (reports(whole), [])
    scores = {item.name: item.metrics.get("val/loss", math.nan) for item in th.list_checkpoints(whole.directory)}
    assert [name for name, score in scores.items() if not math.isnan(score)] == ["iter_3", "iter_6", "iter_7"]


def test_raising_max_steps_carries_on_as_a_longer_run_would(tmp_path):
    for steps in (1, 2, 3, 3, 7):
        raised = by_steps(tmp_path / "raised", max_steps=steps)
    assert_same(raised.weights, by_steps(tmp_path / "whole", max_steps=7).weights)


def test_last_checkpoint_of_max_steps_keeps_the_place_within_the_epoch(tmp_path):
    def launch(folder, steps):
        job = Job(tmp_path / folder)
        trainer(job, max_steps=steps).fit()
        return job.weights

    launch("raised", 1)
    assert_same(launch("raised", 5), launch("whole", 5))


def test_report_at_a_step_has_the_mean_since_the_last(tmp_path):
    job = Job(tmp_path)
    trainer(job, max_steps=4, validate_every_steps=2, hooks=[th.CheckpointHook(None, every_steps=1)]).fit()
    *_, third, fourth = (item.metrics for item in th.list_checkpoints(tmp_path))
    assert fourth["train/loss"] == pytest.approx((third["loss"] + fourth["loss"]) / 2)


@pytest.mark.parametrize(
    ("interval", "arguments", "expected"),
    [
        ("epoch", {"max_epochs": 3}, 3),
        ("step", {"max_epochs": 3}, 6),
        ("epoch", {"max_steps": 5}, 3),
        ("step", {"max_steps": 5, "train_loader": DataLoader(Stream())}, 5),
    ],
)
def test_scheduler_is_sized_from_the_length_of_the_run(tmp_path, interval, arguments, expected):
    job, lengths = Job(tmp_path), []
    trainer(job, lr_scheduler=lengths.append, scheduler_interval=interval, accumulate_batches=2, **arguments)
    assert lengths == [expected]


def test_length_that_is_unknown_is_refused_and_a_cosine_that_would_rise_again_is_named(tmp_path, caplog):
    with pytest.raises(th.UsageError, match="max_steps"):
        by_steps(tmp_path, data=Stream(12), schedule=cosine)
    for steps in (2, 3):
        by_steps(tmp_path, schedule=cosine, max_steps=steps)
    assert ["ends after 2 of the run's 3 steps" in message for message in alarms(caplog)] == [False, True]
    assert all("override" in message for message in alarms(caplog))


def test_validation_leaves_training_as_it_is_and_frozen_parts_in_eval_mode(tmp_path):
    results = []
    for val_loader in (None, DataLoader(Augmented(), 4, shuffle=True)):
        job = Job(tmp_path / str(len(results)))
        job.model.backbone.eval()
        trainer(job, val_loader=val_loader).fit()
        results.append(job.weights)
        assert (job.model.backbone.training, job.model.dropout.training) == (False, True)
    assert_same(*results)


def test_accumulated_batches_step_like_large_ones_also_at_the_epochs_end(tmp_path):
    job, data, initial = Job(tmp_path), Augmented(), nn.Linear(4, 2)
    samples, results = list(zip(data.x, data.y, strict=True)), []
    for size, accumulate in ((8, 1), (4, 2)):
        job.directory, job.model, job.loader = tmp_path / str(size), copy.deepcopy(initial), DataLoader(samples, size)
        job.optimizer = torch.optim.SGD(job.model.parameters(), 0.1)
        trainer(job, accumulate_batches=accumulate).fit()
        results.append(job.weights)
    torch.testing.assert_close(*results)


def test_clipping_bounds_the_step(tmp_path):
    job = Job(tmp_path)
    before = nn.utils.parameters_to_vector(job.model.parameters())
    job.optimizer, job.loader = torch.optim.SGD(job.model.parameters(), 1.0), DataLoader(Augmented(), 12)
    trainer(job, max_epochs=1, max_grad_norm=0.01).fit()
    assert (nn.utils.parameters_to_vector(job.model.parameters()) - before).norm().item() == pytest.approx(0.01, 1e-3)


def test_metrics_are_means_over_samples(tmp_path):
    job, data = Job(tmp_path), Augmented(5)
    metrics = {"error": lambda output, target: (output - target).abs().mean()}
    trainer(job, val_loader=DataLoader(list(zip(data.x, data.y, strict=True)), 3), metrics=metrics).fit()
    expected = (job.model.eval()(data.x) - data.y).abs().mean().item()
    assert th.list_checkpoints(tmp_path)[-1].metrics["val/error"] == pytest.approx(expected)


def test_model_may_take_keywords_and_return_its_loss(tmp_path):
    class OwnLoss(nn.Linear):
        def forward(self, x, labels):
            return {"loss": mse_loss(super().forward(x), labels)}

    job = Job(tmp_path)
    job.model, job.loader = OwnLoss(4, 2), DataLoader([{"x": x, "labels": y} for x, y in job.loader.dataset], 4)
    trainer(job, optimizer=torch.optim.SGD(job.model.parameters(), 0.1), loss=None).fit()
    assert list(th.list_checkpoints(tmp_path)[-1].metrics) == ["train/loss"]


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_bar_shows_on_a_terminal_only(tmp_path, monkeypatch, terminal):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setenv("TERM", "xterm")
    trainer(Job(tmp_path)).fit()
    assert ("Epoch 2/2  loss" in screen.getvalue(), names(tmp_path)[-1]) == (terminal, "epoch_2")


@pytest.mark.parametrize(
    "arguments",
    [
        {"max_epochs": 1.5},
        {"max_epochs": None},
        {"max_steps": -1},
        {"validate_every": 0},
        {"validate_every_steps": 0.5},
        {"max_grad_norm": "1"},
        {"mixed_precision": "half"},
        {"scheduler_interval": "batch"},
        {"train_loader": []},
    ],
    ids=str,
)
def test_bad_argument_is_named(tmp_path, arguments):
    with pytest.raises(th.UsageError, match=next(iter(arguments))):
        trainer(Job(tmp_path), **arguments).fit()


def test_trainer_imports_only_public_names():
    files = Path(sys.modules[th.EpochTrainer.__module__].__file__).parent.glob("*.py")
    imports = [node for file in files for node in ast.walk(ast.parse(file.read_text())) if type(node) is ast.ImportFrom]
    ours = [node for node in imports if "trainhooks" in node.module and "trainhooks.trainer." not in node.module]
    assert {node.module for node in ours} == {"trainhooks"}
    assert {alias.name for node in ours for alias in node.names} <= set(th.__all__)
