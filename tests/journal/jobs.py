"""A job that reports its loss, and some of whose batches may be poisoned."""

import os
import signal
import sys

import torch
from torch import nn

import trainhooks as th
from tests.training import Job


class Reporting(Job):
    """``poison`` maps an epoch and a batch's number in it to a factor for the loss. A step takes ``every`` batches."""

    def __init__(self, directory, poison=(), every=1, validates=False):
        super().__init__(directory)
        self.poison, self.every, self.validates, self.trained_on = dict(poison), every, validates, []
        self.pending = {"batches": 0, "loss": 0.0}

    def train(self, epochs, hooks=None, scores=None, **arguments):
        self.exit_code = None
        try:
            with self.open(hooks, components={"pending": self.pending}, **arguments) as self.run:
                for epoch in self.run.epochs(epochs):
                    for x, y in self.run.batches(self.loader):
                        self.batch(x, y, (epoch, self.run.progress.batch))
                    for _ in self.run.batches([0, 1] if self.validates else []):
                        self.trained_on.append("validation")
                    self.scheduler.step()
                    self.run.epoch_end({"score": scores[epoch] if scores else self.model.head.bias.sum()})
        except SystemExit as stop:
            self.exit_code = stop.code
        return self

    def batch(self, x, y, place):
        self.trained_on.append(place)
        loss = nn.functional.mse_loss(self.model(x), y) * self.poison.get(place, 1)
        loss.backward()
        self.pending.update(batches=self.pending["batches"] + 1, loss=self.pending["loss"] + loss.item())
        if self.pending["batches"] == self.every:
            total = torch.tensor(self.pending["loss"])
            self.pending.update(batches=0, loss=0.0)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.run.step_end({"loss": total})


class Do(th.Hook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, context):
        if context.step == self.step:
            self.action()


def crash_at(step):
    def crash():
        raise RuntimeError("out of memory")

    return Do(step, crash)


def to_the_end(launch):
    """Run the same command until it ends well, and return the launches."""
    jobs = [launch(0)]
    while jobs[-1].exit_code is not None:
        assert jobs[-1].exit_code == 75 and len(jobs) < 20
        jobs.append(launch(len(jobs)))
    return jobs


if __name__ == "__main__":

    def wait_and_die():
        print("here", flush=True)
        sys.stdin.readline()
        os.kill(os.getpid(), signal.SIGKILL)

    Reporting(sys.argv[1]).train(3, [th.CheckpointHook(), Do(int(sys.argv[2]), wait_and_die)], background=False)
