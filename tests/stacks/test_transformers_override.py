"""``override`` through the Hugging Face Trainer, whose schedule is a function of the run's length."""

import contextlib

import trainhooks as th
from tests.stacks.trainer_job import trainer_for
from tests.training import StopAt, alarms
from trainhooks.integrations.transformers import attach


def rates(folder, *hooks, **settings):
    trainer = trainer_for(folder, lr_scheduler_type="cosine", warmup_steps=2, logging_steps=1, **settings)
    attach(trainer, hooks=[th.CheckpointHook(), *hooks])
    with contextlib.suppress(SystemExit):
        trainer.train()
    return [entry["learning_rate"] for entry in trainer.state.log_history if "learning_rate" in entry]


def test_a_new_rate_and_more_epochs_are_told_and_then_taken(tmp_path, caplog):
    new, both = {"learning_rate": 0.005, "num_train_epochs": 3}, th.LoadCheckpointHook(override=("lr", "lr_scheduler"))
    for stop in (2, 3):
        rates(tmp_path / "run", StopAt(stop))
    assert not alarms(caplog)
    rates(tmp_path / "run", StopAt(4), **new)
    rates(tmp_path / "run", both, StopAt(7), **new)
    assert rates(tmp_path / "run", both, **new)[4:] == rates(tmp_path / "always", **new)[4:]
    told = alarms(caplog)
    assert len(told) == 1 and "num_training_steps: 10 -> 15" in told[0] and "lr: 0.02 -> 0.005" in told[0]
