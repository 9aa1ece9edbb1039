"""The history and rollbacks, through the Hugging Face Trainer."""

import pytest
import torch
from transformers import Trainer

import trainhooks as th
from tests.rollbacks import Echo, column, history_despite_stops, steps_with, values
from tests.stacks.trainer_job import trainer_for
from trainhooks.integrations.transformers import attach


class Model(Echo):
    def forward(self, labels):
        return {"loss": super().forward(labels)}


class InOrder(Trainer):
    def _get_train_sampler(self, train_dataset=None):
        return torch.utils.data.SequentialSampler(self.train_dataset)


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


def build(folder, data, wrap=list, **settings):
    settings = {"per_device_train_batch_size": 1, "eval_strategy": "epoch", "logging_steps": 2, **settings}
    trainer = trainer_for(
        folder, model=Model, kind=InOrder, data=lambda: wrap([{"labels": x} for x in data]), **settings
    )
    trainer.eval_dataset = [{"labels": torch.ones(())}]
    return trainer


def train(data, **settings):
    def launch(folder, hooks):
        attach(trainer := build(folder, data, **settings), hooks=hooks, background=False)
        trainer.train()
        assert trainer.state.global_step == trainer.state.max_steps
        return trainer.model.state_dict(), trainer.state.epoch, len(trainer.state.log_history)

    return launch


@pytest.mark.parametrize(
    ("bad", "options", "settings", "losses", "evaluated"),
    [
        ([], {}, {}, [1, 2, 3, 1, 2, 3], [3, 6]),
        ([2], {"watch": "loss"}, {"max_steps": 5}, [1, 3, 1, 3, 1], [2, 4]),
        ([3], {"watch": "grad_norm"}, {}, [1, 2, 1, 2, 1, 2], [2, 4, 6]),
        ([1], {"watch": "loss"}, {"gradient_accumulation_steps": 2, "max_steps": 3}, [3, 3, 3], [1, 2, 3]),
        ([], {"skip": (2, 1)}, {"gradient_accumulation_steps": 2}, [1.5, 3, 2.5, 1.5], [2, 3]),
        ([], {"skip": (2, 5)}, {}, [1, 2, 2, 3, 1, 2], [2, 2, 4]),
        ([2], {"watch": "loss"}, {"wrap": Stream, "max_steps": 4}, [1, 3, 1, 3], [2]),
    ],
)
def test_every_planned_step_is_made_without_the_skipped_batches(tmp_path, bad, options, settings, losses, evaluated):
    history = history_despite_stops(train(values(3, bad), **settings), tmp_path, **options)
    assert column(history, "loss") == losses
    assert steps_with(history, "eval_loss")[: len(evaluated)] == evaluated
    assert steps_with(history, "eval_loss")[-1] == len(losses)
    names = {"step", "epoch", "loss", "grad_norm", "train/loss", "learning_rate", "eval_loss"}
    assert {name for row in history for name in row} == names


def test_a_score_that_the_trainer_passes_over_is_still_in_the_history(tmp_path):
    trainer = build(tmp_path, values(2), eval_strategy="steps", eval_steps=1, metric_for_best_model="loss")
    attach(trainer)
    trainer.train()
    assert steps_with(th.tools.history(tmp_path), "unranked/eval_loss") == [1, 2, 3, 4]


def test_a_bad_first_step_after_the_trainers_own_checkpoint(tmp_path):
    build(tmp_path, values(4), max_steps=2, eval_strategy="no").train()
    launch = train(values(4, [3]), max_steps=4, eval_strategy="no")
    with pytest.raises(SystemExit):
        launch(tmp_path, [th.CheckpointHook(), th.RollbackHook("loss")])
    launch(tmp_path, [th.CheckpointHook(), th.RollbackHook("loss")])
    assert column(th.tools.history(tmp_path), "loss") == [4, 1]
