"""Take a trainer through rollbacks, stops and crashes. Its loss is its batch's value, so the history names them."""

import contextlib
import math

import torch

import trainhooks as th
from tests.training import StopAt, StopEverywhere, assert_same


class Echo(torch.nn.Module):
    """Gives the mean of its input, with a random gradient."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.weight = torch.nn.Parameter(torch.ones(()))

    def forward(self, x):
        return x.mean() * (1 + (self.weight - self.weight.detach()) * torch.rand(()))


def values(count, bad=()):
    """The batches 1, 2, ..., with NaN in the place of the ``bad`` ones."""
    return torch.tensor([math.nan if value in bad else float(value) for value in range(1, count + 1)])


class Crash(Exception):
    pass


class CrashOnceAtEachStep(th.Hook):
    def __init__(self, done):
        self.trainhooks_ignore, self.done = ["done"], done

    def after_step(self, context):
        if context.step not in self.done:
            self.done.add(context.step)
            raise Crash


def history_despite_stops(launch, folder, *, watch=None, skip=None, saves_every=2):
    """The history, which must be the same with a stop or a crash at every step, as must what ``launch`` returns.

    ``launch(folder, hooks)`` runs the job once. ``watch`` is a RollbackHook's metric. ``skip`` is a step, and the
    number of batches that a rollback by hand leaves out after it.
    """

    def finish(directory, more_hooks):
        def hooks():
            return [th.CheckpointHook(every_steps=saves_every), *([th.RollbackHook(watch)] if watch else [])]

        if skip:
            with contextlib.suppress(SystemExit):
                launch(directory, [*hooks(), StopAt(skip[0])])
            th.tools.rollback(directory, f"iter_{skip[0]}", skip_batches=skip[1])
        for _ in range(40):
            try:
                return launch(directory, [*hooks(), *more_hooks()]), th.tools.history(directory)
            except SystemExit as stop:
                assert stop.code == 75
            except Crash:
                pass
        raise AssertionError("The job makes no progress.")

    crashed = set()
    outcome, history = finish(folder / "unbroken", list)
    for name, more_hooks in (
        ("stops", lambda: [StopEverywhere()]),
        ("crashes", lambda: [CrashOnceAtEachStep(crashed)]),
    ):
        other_outcome, other_history = finish(folder / name, more_hooks)
        assert other_history == history, name
        assert_same(other_outcome, outcome)
    return history


def column(history, name):
    return [row[name] for row in history if name in row]


def steps_with(history, name):
    return [row["step"] for row in history if name in row]
