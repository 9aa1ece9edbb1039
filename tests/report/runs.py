"""Runs that have been through a lot."""

import contextlib
import math
import random

import torch

import trainhooks as th
from trainhooks.journal import lines


class CrashError(Exception):
    pass


class Interrupt(th.Hook):
    def __init__(self, preempt=None, fail=None, text="the test"):
        self.preempt, self.fail, self.text = preempt, fail, text

    def after_step(self, context):
        if context.step == self.preempt:
            context.request_stop(self.text, exit_code=75)
        if context.step == self.fail:
            raise CrashError(self.text)


def launch(folder, *hooks, epochs=6, config=None, loss="loss", score="val/loss", bad_batch=None, offset=0.0):
    """Ten steps an epoch. The loss is 1 / step, and the score is best after the fourth epoch."""
    torch.manual_seed(0)
    hooks = [th.CheckpointHook(keep_last=2), th.BestCheckpointHook(score, rule="min"), *hooks]
    loader = torch.utils.data.DataLoader(range(10))
    with (
        contextlib.suppress(SystemExit, CrashError),
        th.Run(folder, model=torch.nn.Linear(1, 1), hooks=hooks, config=config) as run,
    ):
        for epoch in run.epochs(epochs):
            for batch in run.batches(loader):
                is_bad = (epoch, int(batch)) == bad_batch
                run.step_end({loss: math.nan if is_bad else offset + 1 / (run.progress.step + 1)})
            run.epoch_end({score: offset + 1 + abs(epoch - 3)})


def as_if_killed(folder):
    """Take the last launch's parting word out of the journal."""
    path = sorted((folder / "journal").iterdir())[-1]
    *kept, last = path.read_bytes().splitlines(keepends=True)
    beat = lines.decode_event(last)
    path.write_bytes(b"".join(kept) + lines.encode(lines.Beat(beat.time, beat.step, beat.epoch)))


def write_journal(folder, rows):
    """One finished launch with these rows, without the time that training would take."""
    (folder / "journal").mkdir(parents=True)
    with open(lines.path_of(str(folder), 1, 0), "wb") as file:
        file.write(lines.encode(lines.Launched(1.7e9, 0, 0, "id", 1)))
        for row in rows:
            file.write(lines.encode(row))
        file.write(lines.encode(lines.Beat(1.7e9 + 9000, row["step"], row["epoch"], ending="finished")))


def noisy_rows(steps, odd):
    noise = random.Random(0).random
    return ({"step": step, "epoch": 0, "loss": odd.get(step, 1 + noise())} for step in range(1, steps + 1))
