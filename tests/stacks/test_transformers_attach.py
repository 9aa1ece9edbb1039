"""What an attached Trainer saves, what it refuses, and how it takes over from the Trainer's own checkpoints."""

import functools
import shutil

import pytest
import torch
from transformers import (
    AutoModelForCausalLM,
    EarlyStoppingCallback,
    MixtralConfig,
    MixtralForCausalLM,
    Trainer,
    TrainerCallback,
)

import trainhooks as th
from tests.stacks.trainer_job import Stream, Tally, Tokens, outcome, tiny_gpt2, trained, trainer_for, until_done
from tests.training import assert_same, contents, names
from trainhooks.integrations.transformers import attach

BEST = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2, "load_best_model_at_end": True}


def finish(folder, **settings):
    return until_done(lambda: trainer_for(folder, **settings), signalled=False)[0]


def tiny_mixtral():
    """Its files and its live model have different names for the experts' weights."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    return MixtralForCausalLM(MixtralConfig(vocab_size=32, num_hidden_layers=1, num_local_experts=2, **sizes))


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({}, ["iter_4", "iter_8", "epoch_2"]),
        ({"save_total_limit": 2}, ["iter_8", "epoch_2"]),
        ({"save_steps": 0.3, "max_steps": 9}, ["iter_3", "iter_6", "iter_9"]),
        ({"save_strategy": "epoch"}, ["epoch_1", "epoch_2"]),
        ({"save_strategy": "no"}, ["epoch_2"]),
    ],
)
def test_the_trainers_arguments_say_what_is_saved(tmp_path, settings, kept):
    finish(tmp_path, **settings)

    assert names(tmp_path) == kept
    assert not list(tmp_path.glob("checkpoint-*"))


@pytest.mark.parametrize("model", [tiny_gpt2, tiny_mixtral])
def test_from_pretrained_opens_the_last_model_and_the_best(tmp_path, model):
    last = trained(trainer_for(tmp_path / "plain", model=model, **BEST | {"load_best_model_at_end": False}))
    trainer = finish(tmp_path / "run", model=model, save_total_limit=1, **BEST)

    assert trainer.state.best_global_step < trainer.state.global_step
    assert trainer.state.best_model_checkpoint == str(tmp_path / "run" / "output_best")
    for name, weights in (("output", last["weights"]), ("output_best", trainer.model.state_dict())):
        assert_same(dict(AutoModelForCausalLM.from_pretrained(tmp_path / "run" / name).state_dict()), dict(weights))


def test_hooks_a_folder_and_components_of_the_users_own(tmp_path):
    def launch(generator):
        trainer = trainer_for(tmp_path / "unused", eval_strategy="epoch", model=lambda: None, kind=with_model_init)
        hooks = [th.CheckpointHook(every_epochs=None, every_steps=3), th.BestCheckpointHook("eval_loss", rule="min")]
        attach(trainer, tmp_path / "run", hooks=hooks, processor=th.CheckpointProcessor(), components={"g": generator})
        return trainer.train()

    def with_model_init(model, **arguments):
        return Trainer(model_init=tiny_gpt2, **arguments)

    first, generator = launch(torch.Generator().manual_seed(7)), torch.Generator()

    assert launch(generator).training_loss == first.training_loss
    assert generator.initial_seed() == 7
    assert names(tmp_path / "run") == ["iter_3", "epoch_1", "iter_6", "iter_9", "epoch_2"]
    assert (tmp_path / "run" / "output_best" / "pytorch_model.bin").exists()
    assert not list((tmp_path / "unused").iterdir())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({"ignore_data_skip": True}, "ignore_data_skip"),
        ({"enable_jit_checkpoint": True}, "enable_jit_checkpoint"),
        ({"optim": "galore_adamw_layerwise"}, "galore_adamw_layerwise"),
        ({"is_fsdp_enabled": True}, "FSDP"),
        ({"is_distributed_loading_by_transformers": True}, "sharded"),
    ],
)
def test_what_cannot_be_resumed_is_refused_by_name(tmp_path, settings, message):
    trainer = trainer_for(tmp_path)
    # Set afterwards, since most of these need other packages or a GPU.
    for name, value in settings.items():
        setattr(trainer if name.startswith("is_") else trainer.args, name, value)

    with pytest.raises(th.UsageError, match=message):
        attach(trainer)


def test_wrong_calls_are_refused_before_anything_is_written(tmp_path):
    trainer = trainer_for(tmp_path, **BEST)
    for arguments, message in [
        ({"components": {"trainer": torch.Generator()}}, "kept for the trainer's own state"),
        ({"hooks": [th.BestCheckpointHook("eval_loss", rule="min")]}, "restore_best=True"),
        ({"hooks": [TrainerCallback()]}, "instance of trainhooks.Hook"),
    ]:
        with pytest.raises(th.UsageError, match=message):
            attach(trainer, **arguments)
    attach(trainer)
    for call, message in [
        (lambda: attach(trainer.model), "takes a transformers.Trainer"),
        (lambda: attach(trainer), "attached already"),
        (lambda: trainer.train(True), "Leave out resume_from_checkpoint"),
        (lambda: trainer.train(resume_from_checkpoint="checkpoint-4"), "Leave out resume_from_checkpoint"),
        (lambda: trainer.train(trial={"seed": 1}), "hyperparameter_search"),
    ]:
        with pytest.raises(th.UsageError, match=message):
            call()

    assert not list(tmp_path.iterdir())


def test_a_trainer_with_a_loop_of_its_own_is_refused(tmp_path):
    class OwnLoop(Trainer):
        def train(self):
            self.callback_handler.on_train_begin(self.args, self.state, self.control)

    with pytest.raises(th.UsageError, match="OwnLoop has a training loop of its own"):
        finish(tmp_path, kind=OwnLoop)


def test_state_that_cannot_be_stored_is_named(tmp_path):
    class Schedule(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                self.rates = (1 / step for step in range(1, 99))

        def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
            if state.global_step > 2:
                optimizer.param_groups[0]["lr"] = next(self.rates)

    trainer = trainer_for(tmp_path, callbacks=[Schedule])
    attach(trainer, audit="error")

    with pytest.raises(th.UsageError, match=r"Schedule\.rates"):
        trainer.train()


def test_a_run_of_another_folder_is_trained_on_even_if_a_callback_had_ended_it(tmp_path):
    stopped = finish(tmp_path / "first", callbacks=[lambda: EarlyStoppingCallback(1)], **BEST)
    trainer = trainer_for(tmp_path / "second")
    attach(trainer, hooks=[th.LoadCheckpointHook(resume_from=tmp_path / "first"), th.CheckpointHook()])

    assert stopped.state.global_step < trainer.train().global_step == 10
    assert trainer.state.log_history[0] == stopped.state.log_history[0]


def left_by_the_plain_trainer(build, folder, last_step):
    """Return the outcome of the whole training, and leave the checkpoints of a job that died after ``last_step``."""
    expected = trained(build(folder))
    for checkpoint in folder.glob("checkpoint-*"):
        if int(checkpoint.name.partition("-")[2]) > last_step:
            shutil.rmtree(checkpoint)
    return expected


@pytest.mark.parametrize(
    ("settings", "last_step"),
    [
        ({"save_steps": 5, "logging_steps": 5}, 5),
        ({"save_steps": 2, "logging_steps": 2, "gradient_accumulation_steps": 2, "callbacks": [Tally]}, 4),
        ({"logging_steps": 2, "callbacks": [lambda: EarlyStoppingCallback(3)], "max_steps": 30, **BEST}, 6),
        ({"logging_steps": 2, "max_steps": 8, "data": lambda: Stream(9, noise=False), "save_steps": 6}, 6),
        ({"logging_steps": 2, "max_steps": 8}, 8),
    ],
    ids=["at an epoch's end", "within an epoch", "early stopping", "a stream's second pass", "finished"],
)
def test_the_trainers_own_checkpoints_are_carried_on_from(tmp_path, settings, last_step):
    build = functools.partial(trainer_for, **{"data": lambda: Tokens(9)} | settings)
    expected = left_by_the_plain_trainer(build, tmp_path, last_step)
    theirs = contents(tmp_path)

    trainer, stops = until_done(lambda: build(tmp_path))

    found = outcome(trainer)
    # As in the Trainer's own resume, the closing train_loss covers only the steps since its checkpoint.
    del found["log"][-1]["train_loss"], expected["log"][-1]["train_loss"]
    assert_same(found, expected)
    assert stops >= trainer.state.global_step - last_step
    assert theirs.items() <= contents(tmp_path).items()


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[data.index(next(iter(torch.load(file)["state"].values()))["exp_avg"].numpy().tobytes())] ^= 1
    file.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("trainer_state.json", lambda file: file.unlink()),
        ("trainer_state.json", lambda file: file.write_text("")),
        ("model.safetensors", lambda file: file.write_bytes(file.read_bytes()[:-9])),
        ("optimizer.pt", flip_a_bit),
        ("rng_state.pth", lambda file: file.unlink()),
        ("checkpoint-is-incomplete.txt", lambda file: file.touch()),
    ],
)
def test_a_torn_or_damaged_checkpoint_of_the_trainers_is_passed_over(tmp_path, caplog, name, damage):
    build = functools.partial(trainer_for, data=lambda: Tokens(9))
    expected = left_by_the_plain_trainer(build, tmp_path, 8)
    damage(tmp_path / "checkpoint-8" / name)
    caplog.set_level("INFO", "trainhooks")

    trainer, _ = until_done(lambda: build(tmp_path), signalled=False)

    assert_same(outcome(trainer)["weights"], expected["weights"])
    assert f"Passing over one of the Trainer's checkpoints: {tmp_path / 'checkpoint-8'}" in caplog.text
    assert f"Carrying on from the Trainer's own {tmp_path / 'checkpoint-4'}" in caplog.text


def test_the_trainers_checkpoints_are_not_trained_over_when_none_can_be_resumed(tmp_path):
    trainer_for(tmp_path / "weights_alone", save_only_model=True).train()
    trainer_for(tmp_path / "renamed", model=tiny_mixtral).train()

    with pytest.raises(th.DamageError, match="lacks optimizer.pt"):
        finish(tmp_path / "weights_alone")
    with pytest.raises(th.MismatchError, match="weights that this model does not have"):
        finish(tmp_path / "renamed", model=tiny_mixtral)
