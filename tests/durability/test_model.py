"""Any sequence of steps, scores, crashes and restarts keeps the checkpoints that a simple model predicts."""

import contextlib
import itertools
import math
import os
import shutil
from dataclasses import dataclass
from unittest import mock

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trainhooks as th
from tests.durability import faults
from tests.training import names
from trainhooks.folder import outputs


@dataclass(frozen=True)
class Saved:
    name: str
    step: int
    epoch: int
    score: float
    finite: bool

    @property
    def moment(self):
        """An epoch's end and its last step hold the same weights."""
        return self.step, self.epoch - self.name.startswith("epoch")


def once_each(saves):
    return [save for index, save in enumerate(saves) if save.moment not in [other.moment for other in saves[:index]]]


class Model:
    def __init__(self, keep_last, keep_best, rule):
        self.keep_last, self.keep_best, self.sign = keep_last, keep_best, 1 if rule == "min" else -1
        self.kept, self.now = [], Saved("", 0, 0, math.nan, True)

    def best(self, saves):
        scored = [save for save in saves if not math.isnan(save.score)]
        return once_each(sorted(scored, key=lambda save: self.sign * save.score))[: self.keep_best]

    def act(self, kind, score, finite):
        step, epoch = self.now.step + (kind == "step"), self.now.epoch + (kind == "epoch")
        self.now = Saved(f"iter_{step}" if kind == "step" else f"epoch_{epoch}", step, epoch, score, finite)
        saves = [*self.kept, self.now]
        best = self.best(self.kept)
        ranks = self.sign * score < self.sign * best[-1].score if len(best) == self.keep_best else score == score
        if kind == "epoch" or step % 2 == 0 or ranks:
            wanted = (
                once_each(saves[::-1])[: self.keep_last]
                + self.best(saves)
                + [save for save in saves if save.finite][-1:]
            )
            self.kept = [save for save in saves if save in wanted or len(saves) <= self.keep_last]

    def restart(self):
        self.now = self.kept[-1] if self.kept else Saved("", 0, 0, math.nan, True)


SCORES = st.sampled_from([math.nan, math.nan, -math.inf, 0.1, 0.2, 0.3, 0.4])
# A step or an epoch, its score, whether the weights are finite, and at which storage call the process dies.
ACTIONS = st.tuples(
    st.sampled_from(["step", "step", "epoch"]),
    SCORES,
    st.sampled_from([True, True, False]),
    st.sampled_from([None, None, "after", "during", "during"]),
    st.sampled_from(range(0, 110, 3)),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(
    st.integers(1, 3), st.integers(1, 2), st.sampled_from(["min", "max"]), st.lists(ACTIONS, min_size=5, max_size=12)
)
def test_folder_holds_what_the_model_predicts(tmp_path_factory, keep_last, keep_best, rule, actions):
    scratch, model, net = tmp_path_factory.mktemp("model"), Model(keep_last, keep_best, rule), torch.nn.Linear(1, 1)
    folder, left = scratch / "run", scratch / "left"

    def launch():
        hooks = [
            th.CheckpointHook(every_steps=2, keep_last=keep_last, save_last=False),
            th.BestCheckpointHook("score", rule, keep_best),
        ]
        return stack.enter_context(th.Run(folder, model=net, hooks=hooks, background=False))

    def photograph(calls, moment):
        def fault(call, path):
            if next(calls) == moment:
                # The other file's writer carries on meanwhile, so its temporary file may go.
                with contextlib.suppress(shutil.Error):
                    shutil.copytree(folder, left)

        return faults.failing(fault)

    with contextlib.ExitStack() as stack, mock.patch.object(os, "fsync"):
        run = launch()
        for kind, score, finite, crash, moment in actions:
            before = model.kept
            model.act(kind, score, finite)
            net.bias.data.fill_(model.now.step + model.now.epoch / 100 if finite else math.nan)
            with photograph(itertools.count(), moment if crash == "during" else None):
                (run.step_end if kind == "step" else run.epoch_end)({"score": score})
            if crash:
                stack.close()
                if left.exists():
                    shutil.rmtree(folder)
                    left.rename(folder)
                    if not (folder / f"{model.now.name}.json").exists():
                        model.kept = before
                model.restart()
                run = launch()
                assert (run.progress.step, run.progress.epoch) == (model.now.step, model.now.epoch)
                if model.kept and model.now.finite:
                    assert net.bias == torch.tensor(model.now.step + model.now.epoch / 100)
            assert names(folder) == [save.name for save in model.kept]
            newest = [save for save in model.kept if save.finite][-1:] or model.kept[-1:]
            for name, source in (("output", newest), ("output_best", model.best(model.kept))):
                assert outputs.output_source(str(folder / name)) == (source[0].name if source else None)
        others = {"output", "output_best", "journal", ".trainhooks.lock"}
        assert len(set(os.listdir(folder)) - others) == 3 * len(model.kept)
