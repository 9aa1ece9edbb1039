"""Tiny Hugging Face jobs, and ways to stop them."""

import random
import signal

import torch
from torch.utils.data import Dataset, IterableDataset
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed
from transformers.trainer_callback import ExportableState, PrinterCallback

from tests.training import assert_same
from trainhooks.integrations.transformers import attach

SETTINGS = {
    "per_device_train_batch_size": 2,
    "num_train_epochs": 2,
    "learning_rate": 0.02,
    "logging_steps": 3,
    "save_steps": 4,
    "use_cpu": True,
    "disable_tqdm": True,
    "report_to": [],
}


class Tokens(Dataset):
    """With ``noise``, each sample draws from the global generators as it is loaded."""

    def __init__(self, count, seed=0, noise=False):
        self.rows, self.noise = torch.randint(32, (count, 6), generator=torch.Generator().manual_seed(seed)), noise

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index].clone()
        if self.noise:
            row[random.randrange(6)] = torch.randint(32, ())
        return {"input_ids": row, "labels": row}


class Stream(IterableDataset):
    def __init__(self, count, noise=True):
        self.tokens = Tokens(count, noise=noise)

    def __iter__(self):
        return (self.tokens[index] for index in range(len(self.tokens)))


def tiny_gpt2():
    config = GPT2Config(vocab_size=32, n_positions=16, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    return GPT2LMHeadModel(config)


def trainer_for(folder, *, data=None, callbacks=(), model=tiny_gpt2, kind=Trainer, **settings):
    set_seed(0)
    trainer = kind(
        model=model(),
        args=TrainingArguments(str(folder), **SETTINGS | settings),
        train_dataset=Tokens(9, noise=True) if data is None else data(),
        eval_dataset=Tokens(4, seed=1),
        callbacks=[make() for make in callbacks],
    )
    trainer.remove_callback(PrinterCallback)
    return trainer


class Tally(TrainerCallback, ExportableState):
    """Counts the epochs that have begun, and slows the training by that count."""

    def on_train_begin(self, args, state, control, **_):
        self.epochs = 0

    def on_epoch_begin(self, args, state, control, **_):
        self.epochs += 1

    def on_pre_optimizer_step(self, args, state, control, optimizer, **_):
        optimizer.param_groups[0]["lr"] /= self.epochs

    def state(self):
        return {"args": {}, "attributes": {"epochs": getattr(self, "epochs", 0)}}


class Preempt(TrainerCallback):
    """Sends this process a SIGTERM after the steps ``at``; without those, after every step and every epoch."""

    def __init__(self, *at):
        self.at = at

    def on_step_end(self, args, state, control, **_):
        if not self.at or state.global_step in self.at:
            signal.raise_signal(signal.SIGTERM)

    def on_epoch_end(self, args, state, control, **_):
        if not self.at:
            signal.raise_signal(signal.SIGTERM)


def until_done(build, *at, signalled=True, **options):
    """Launch the job again and again, as a scheduler would. Return the last trainer and the number of stops."""
    for stops in range(60):
        trainer = build()
        if signalled:
            trainer.add_callback(Preempt(*at))
        attach(trainer, **{name: make() for name, make in options.items()})
        try:
            trainer.train()
        except SystemExit as exit:
            assert exit.code == 75
        else:
            return trainer, stops
    raise AssertionError("The job makes no progress.")


def outcome(trainer):
    """All that a training leaves behind, times aside. Take it before anything else draws a random number."""
    times = ("_runtime", "_per_second", "_time")
    return {
        "weights": dict(trainer.model.state_dict()),
        "optimizer": trainer.optimizer.state_dict()["state"],
        "random": (torch.get_rng_state(), random.getstate()),
        "state": [getattr(trainer.state, name) for name in ("global_step", "epoch", "best_metric", "best_global_step")],
        "log": [
            {key: type(value).__name__ if key.endswith(times) else value for key, value in entry.items()}
            for entry in trainer.state.log_history
        ],
    }


def trained(trainer):
    trainer.train()
    return outcome(trainer)


def assert_exact_at_every_stop(build, folder, *, signalled=True, **options):
    """``build`` makes the trainer for a folder. Return the last one."""
    expected = trained(build(folder / "plain"))

    unbroken, _ = until_done(lambda: build(folder / "unbroken"), signalled=False, **options)
    assert_same(outcome(unbroken), expected)

    resumed, stops = until_done(lambda: build(folder / "resumed"), signalled=signalled, **options)
    assert_same(outcome(resumed), expected)
    assert stops >= resumed.state.global_step
    return resumed
