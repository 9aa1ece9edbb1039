"""An attached Trainer that is stopped at every step and every epoch ends as a plain one that never was."""

import functools
import time

import datasets
import pytest
import torch
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback

import trainhooks as th
from tests.stacks.trainer_job import (
    Preempt,
    Stream,
    Tally,
    Tokens,
    assert_exact_at_every_stop,
    outcome,
    trained,
    trainer_for,
    until_done,
)
from tests.training import assert_same
from trainhooks.integrations.transformers import attach

BY_STEPS = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}
BY_EPOCHS = dict.fromkeys(("eval_strategy", "save_strategy", "logging_strategy"), "epoch")


def shuffled_stream():
    rows = Tokens(10).rows.tolist()
    stream = datasets.Dataset.from_dict({"input_ids": rows, "labels": rows}).to_iterable_dataset(num_shards=2)
    return stream.shuffle(seed=0, buffer_size=4)


class Average(TrainerCallback):
    """Keeps a running sum, which exists only once the training has begun, and puts it in the model at the end."""

    def on_train_begin(self, args, state, control, model, **_):
        self.sum = torch.zeros_like(model.lm_head.weight)

    def on_step_end(self, args, state, control, model, **_):
        self.sum += model.lm_head.weight.detach()

    def on_train_end(self, args, state, control, model, **_):
        model.lm_head.weight.data = self.sum / state.global_step

    def state_dict(self):
        return {"sum": self.sum}

    def load_state_dict(self, state):
        self.sum = state["sum"]


class Perturb(TrainerCallback):
    def on_train_begin(self, args, state, control, model, **_):
        model.lm_head.weight.data += torch.randn(8) / 10

    on_epoch_begin = on_epoch_end = on_train_begin


class Patience(TrainerCallback):
    """Declares no state, and holds on to more than it should."""

    def on_train_begin(self, args, state, control, optimizer, **_):
        self.losses, self.optimizer, self.began = [], optimizer, time.time()

    def on_log(self, args, state, control, logs, **_):
        self.losses.append(logs.get("loss"))

    def on_pre_optimizer_step(self, args, state, control, **_):
        self.optimizer.param_groups[0]["lr"] /= 1 + len(self.losses)


class RunningMean(Trainer):
    """The Trainer's code has the word `mean` too, and TRL's trainers have a `_metrics`."""

    mean, _metrics = 1.0, 0

    def compute_loss(self, *arguments, **options):
        loss = super().compute_loss(*arguments, **options)
        self.mean = 0.5 * self.mean + 0.5 * loss.item()
        self._metrics += 1
        return loss / (self.mean + self._metrics)


class ShortEpochs(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        control.should_epoch_stop = state.global_step % 3 == 0


JOBS = {
    "dropout": {},
    "accumulation": {"gradient_accumulation_steps": 2, "include_num_input_tokens_seen": "all"},
    "workers": {"dataloader_num_workers": 2, "gradient_accumulation_steps": 3},
    "max_steps within an epoch": {"max_steps": 7, "eval_on_start": True, **BY_STEPS},
    "evaluation by epochs": {"num_train_epochs": 1.5, "load_best_model_at_end": True, **BY_EPOCHS},
    "a best that the trainer does not save": {**BY_STEPS, "eval_steps": 1, "save_steps": 3},
    "save_strategy best": {**BY_STEPS, "save_strategy": "best", "save_total_limit": 1},
    "save_strategy no": {"save_strategy": "no", "max_steps": 3},
    "plateau": {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}, **BY_STEPS},
    "a stream": {"data": lambda: Stream(9), "max_steps": 8, "gradient_accumulation_steps": 2, **BY_EPOCHS},
    "a shuffled stream": {"data": shuffled_stream, "max_steps": 8},
    "grouped by length": {"train_sampling_strategy": "group_by_length", "neftune_noise_alpha": 5, "bf16": True},
    "stateful callbacks": {"callbacks": [Tally, Average]},
    "state that nobody declared": {"callbacks": [Patience], "kind": RunningMean},
    "callbacks that change the model": {"callbacks": [Perturb]},
    "a callback that cuts epochs short": {"callbacks": [ShortEpochs], **BY_EPOCHS},
}


@pytest.mark.parametrize("job", JOBS)
def test_a_job_stopped_everywhere_ends_as_the_plain_trainer(tmp_path, caplog, job):
    assert_exact_at_every_stop(functools.partial(trainer_for, **JOBS[job]), tmp_path)

    said = [record.getMessage() for record in caplog.records if record.name.startswith("trainhooks")]
    assert [message for message in said if not message.startswith(("Stopped by SIGTERM", "Got SIGTERM"))] == []


def test_early_stopping_ends_at_the_same_step_and_stays_ended(tmp_path, caplog):
    build = functools.partial(trainer_for, callbacks=[lambda: EarlyStoppingCallback(2)], max_steps=40, **BY_STEPS)

    assert assert_exact_at_every_stop(build, tmp_path).state.global_step < 40
    assert "A callback has ended this run" in caplog.text


def test_persistent_workers_are_warned_of_and_exact_if_the_data_draws_nothing(tmp_path, caplog):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "eval_strategy": "epoch"}
    build = functools.partial(trainer_for, data=lambda: Tokens(4), **workers)

    def launch(folder, *callbacks, attached=True):
        trainer = build(tmp_path / folder, callbacks=callbacks)
        if attached:
            attach(trainer)
        try:
            return trained(trainer)
        finally:
            # Left to the garbage collector, each worker takes seconds to end.
            for loader in (trainer.callback_handler.train_dataloader, trainer.get_eval_dataloader()):
                loader.base_dataloader._iterator._shutdown_workers()

    class AtEpochEnd(Preempt):
        on_step_end = TrainerCallback.on_step_end

    expected = launch("plain", attached=False)
    with pytest.raises(SystemExit):
        launch("run", AtEpochEnd)

    assert_same(launch("run"), expected)
    assert "persistent workers" in caplog.text


def test_hooks_of_the_users_own_resume_as_exactly(tmp_path):
    def hooks():
        return {"save": th.CheckpointHook(every_steps=3, keep_last=1), "stop": th.PreemptionHook()}

    assert_exact_at_every_stop(functools.partial(trainer_for, max_steps=7, **BY_STEPS), tmp_path, hooks=hooks)


def test_a_crash_goes_back_to_the_last_periodic_save(tmp_path):
    class Crash(TrainerCallback):
        def on_optimizer_step(self, args, state, control, **_):
            if state.global_step == 6:
                raise MemoryError

    expected = trained(trainer_for(tmp_path / "plain"))
    with pytest.raises(MemoryError):
        until_done(lambda: trainer_for(tmp_path / "run", callbacks=[Crash]), signalled=False)
    assert [item.name for item in th.list_checkpoints(tmp_path / "run")] == ["iter_4"]

    assert_same(outcome(until_done(lambda: trainer_for(tmp_path / "run"), signalled=False)[0]), expected)


@pytest.mark.parametrize("data", [None, lambda: Stream(9)], ids=["map", "stream"])
@pytest.mark.parametrize("first", [3, 5])
def test_a_higher_max_steps_carries_on_from_the_next_batch(tmp_path, data, first):
    build = functools.partial(trainer_for, data=data, lr_scheduler_type="constant")
    expected = trained(build(tmp_path / "plain", max_steps=8))

    for max_steps in (first, 8):
        trainer, _ = until_done(functools.partial(build, tmp_path / "run", max_steps=max_steps), signalled=False)

    assert_same(outcome(trainer)["weights"], expected["weights"])


def test_a_hook_ends_the_training_for_good_wherever_it_is_stopped(tmp_path):
    class Enough(th.Hook):
        def after_step(self, context):
            if context.step == 3:
                context.request_stop("enough")

    def hooks():
        return [Enough(), th.CheckpointHook(), th.PreemptionHook()]

    build = functools.partial(trainer_for, eval_strategy="epoch")
    expected = outcome(until_done(lambda: build(tmp_path / "unbroken"), signalled=False, hooks=hooks)[0])
    resumed, _ = until_done(lambda: build(tmp_path / "resumed"), hooks=hooks)

    assert_same(outcome(resumed), expected)
    assert resumed.state.global_step == 3


def test_callbacks_see_where_the_job_resumed_and_where_its_epoch_began(tmp_path):
    seen = []

    class Watch(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            seen.append(("train", state.global_step))

        def on_epoch_begin(self, args, state, control, **_):
            seen.append(("epoch", state.epoch))

    until_done(lambda: trainer_for(tmp_path, callbacks=[Watch]), 7)

    assert seen == [("train", 0), ("epoch", 0), ("epoch", 1), ("train", 7), ("epoch", 1)]


def test_another_batch_size_is_refused_within_an_epoch_and_warned_of_at_its_end(tmp_path, caplog):
    for folder, max_steps in (("within", 3), ("at_end", 5)):
        until_done(functools.partial(trainer_for, tmp_path / folder, max_steps=max_steps), signalled=False)
    within, at_end = (trainer_for(tmp_path / name, per_device_train_batch_size=1) for name in ("within", "at_end"))
    attach(within)
    attach(at_end)

    with pytest.raises(th.MismatchError, match="changes the batch size from 2 to 1"):
        within.train()
    assert at_end.train().global_step == 5 + 9
    assert "changes the batch size from 2 to 1" in caplog.text
