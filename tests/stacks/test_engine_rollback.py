"""The history and rollbacks, through Ignite and mmengine."""

import itertools

import pytest
import torch
from ignite.engine import Engine, Events
from mmengine.model import BaseModel
from torch.utils.data import DataLoader

import trainhooks as th
from tests.rollbacks import Echo, column, history_despite_stops, steps_with, values
from tests.stacks.mmengine_job import Error, QuickRunner
from trainhooks.integrations.ignite import attach
from trainhooks.integrations.mmengine import TrainhooksHook

_launches = itertools.count()


def ignite(data, output=lambda loss: loss, **arguments):
    def launch(folder, hooks):
        model = Echo()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

        def step(engine, batch):
            optimizer.zero_grad()
            (loss := model(batch)).backward()
            optimizer.step()
            return output(loss.detach())

        engine, evaluator = Engine(step), Engine(lambda own, _: own.state.metrics.update(weight=model.weight.item()))
        engine.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))
        attach(engine, folder, model=model, optimizer=optimizer, evaluator=evaluator, hooks=hooks, background=False)
        return engine.run(data, max_epochs=2, **arguments).iteration, model.state_dict()

    return launch


@pytest.mark.parametrize(
    ("bad", "options", "losses"),
    [
        ([], {}, [1, 2, 3, 4, 1, 2, 3, 4]),
        ([2], {"watch": "loss"}, [1, 3, 4, 1, 3, 4, 1, 3]),
        ([4], {"watch": "loss"}, [1, 2, 3, 1, 2, 3, 1, 2]),
        ([], {"skip": (4, 1), "saves_every": 1}, [1, 2, 3, 4, 2, 3, 4, 1]),
        ([], {"skip": (3, 10)}, [1, 2, 3, 2, 3, 4, 1, 2]),
    ],
)
def test_ignite_keeps_the_length_of_its_epochs(tmp_path, bad, options, losses):
    history = history_despite_stops(ignite(DataLoader(values(4, bad))), tmp_path, **options)
    assert (column(history, "loss"), steps_with(history, "val/weight")) == (losses, [4, 8])


def test_ignite_reports_the_numbers_of_an_output_that_is_a_mapping(tmp_path):
    ignite(DataLoader(values(2)), lambda loss: {"error": loss, "y": torch.ones(2)})(tmp_path, [th.CheckpointHook()])
    assert th.tools.history(tmp_path)[0] == {"step": 1, "epoch": 0, "error": 1}


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(values(4, [2]))


def test_ignite_needs_the_epoch_length_of_a_stream(tmp_path):
    with pytest.raises(th.UsageError, match="Pass epoch_length"):
        ignite(DataLoader(Stream()))(tmp_path / "refused", [th.RollbackHook("loss")])
    history = history_despite_stops(ignite(DataLoader(Stream()), epoch_length=3), tmp_path, watch="loss")
    assert column(history, "loss") == [1, 3, 4] * 2


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.echo = Echo()

    def forward(self, x, mode):
        return {"loss_of_the_decoder": self.echo(x)} if mode == "loss" else [{"error": self.echo.weight.item()}]


def mmengine(data, loop):
    def launch(folder, hooks):
        runner = QuickRunner(
            Model(),
            str(folder.parent / "logs"),
            train_dataloader=DataLoader(torch.utils.data.TensorDataset(data)),
            val_dataloader=DataLoader(torch.utils.data.TensorDataset(values(1))),
            train_cfg=dict(loop),
            val_cfg={},
            val_evaluator=[Error()],
            optim_wrapper={"optimizer": {"type": "SGD", "lr": 0.1}, "accumulative_counts": 2},
            randomness={"seed": 0},
            default_hooks={"checkpoint": None},
            custom_hooks=[TrainhooksHook(folder, hooks=hooks, background=False)],
            log_level="ERROR",
            experiment_name=f"rollback{next(_launches)}",
        )
        return runner.train().state_dict(), runner.iter

    return launch


EPOCHS, ITERATIONS = {"by_epoch": True, "max_epochs": 2}, {"by_epoch": False, "max_iters": 4, "val_interval": 2}


@pytest.mark.parametrize(
    ("loop", "bad", "options", "losses", "validated"),
    [
        (EPOCHS, [3], {"watch": "loss"}, [1, 2, 1, 2], [2, 4]),
        (EPOCHS, [], {"skip": (1, 3)}, [1, 2, 3], [1, 3]),
        (ITERATIONS, [2], {"watch": "loss"}, [1, 3, 1, 3], [2, 4]),
        (ITERATIONS, [], {"skip": (2, 5)}, [1, 2, 2, 3], [2, 4]),
    ],
)
def test_mmengine(tmp_path, loop, bad, options, losses, validated):
    history = history_despite_stops(mmengine(values(3, bad), loop), tmp_path, **options)
    assert column(history, "loss") == column(history, "loss_of_the_decoder") == losses
    assert steps_with(history, "val/fit/error") == validated
    assert {name for row in history for name in row} == {
        "step",
        "epoch",
        "loss",
        "loss_of_the_decoder",
        "val/fit/error",
    }
