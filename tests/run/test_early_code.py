"""Code that a resumed launch runs before its first batch counts once, or is named."""

import pytest
import torch
from torch import nn

import trainhooks as th
from tests.state.jobs import Box, Job, assert_exact, resumed, warnings_in
from tests.training import StopAt


class Early(Job):
    """Nine steps. ``set_up`` runs once within the block, and ``at_step_top`` ahead of each ``next``."""

    def __init__(self, loop="epochs", **parts):
        super().__init__()
        self.loop, self.best = getattr(self, loop), Box(value=0)
        self.components["best"] = self.best
        for name, part in parts.items():
            setattr(self, name, part.__get__(self))

    def make_model(self):
        return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Linear(4, 2))

    def set_up(self):
        pass

    at_step_top = at_step_end = set_up

    def work(self, x):
        self.step(x)
        self.best.value += 1
        self.at_step_end()
        self.run.step_end()

    def fetch(self, batches, until):
        while self.run.progress.step < until:
            self.at_step_top()
            self.work(next(batches))

    def forever(self):
        while True:
            yield from self.run.batches(self.data())

    def epochs(self):
        for epoch in self.run.epochs(3):
            self.at_top(epoch)
            for x in self.run.batches(self.data()):
                self.work(x)

    def one_pass(self):
        for x in self.run.batches(self.data().repeat(3, 1, 1)):
            self.work(x)

    def late_for(self):
        for _ in self.run.epochs(3):
            batches = self.run.batches(self.data())
            self.at_step_top()
            for _, x in enumerate(batches):
                self.work(x)

    def next_of_pass(self):
        self.fetch(iter(self.run.batches(self.data().repeat(3, 1, 1))), 9)

    def next_of_generator(self):
        self.fetch(self.forever(), 9)

    def next_in_epochs(self):
        for epoch in self.run.epochs(3):
            self.at_top(epoch)
            self.fetch(iter(self.run.batches(self.data())), 3 * epoch + 3)

    def train(self, folder, stop=None, **arguments):
        try:
            with self.open(folder, [StopAt(stop), th.CheckpointHook(every_steps=100)], **arguments) as self.run:
                self.set_up()
                self.loop()
        except SystemExit:
            assert stop is not None
        return self


BY_NEXT = ["next_of_pass", "next_of_generator", "next_in_epochs"]


def train_and_thaw(job):
    job.model.train()
    job.model[0].requires_grad_(True)
    job.model[2].p = job.run.progress.step / 10


def evaluate_and_freeze(job):
    job.model.eval()
    job.model[0].requires_grad_(False)


def reset_best(job):
    job.best.value = 0


def set_rate(job):
    job.optimizer.param_groups[0]["lr"] = 0.1 / (job.run.progress.step + 1)


@pytest.mark.parametrize("loop", BY_NEXT)
def test_what_a_step_sets_ahead_of_its_batch_counts(tmp_path, caplog, loop):
    def make():
        return Early(loop, at_step_top=train_and_thaw, at_step_end=evaluate_and_freeze)

    assert_exact(make, tmp_path, caplog, stops=(1, 3, 5), audit="error")


def freeze_statistics_once(job):
    if job.run.progress.step == 1:
        job.model[1].eval()


@pytest.mark.parametrize("loop", ["epochs", "one_pass", "next_of_pass", "next_in_epochs"])
def test_a_flag_that_the_setup_sets_is_still_undone(tmp_path, caplog, loop):
    parts = {"set_up": lambda job: job.model.train(), "at_step_end": freeze_statistics_once}
    assert_exact(lambda: Early(loop, **parts), tmp_path, caplog)


def test_a_flag_that_is_set_ahead_of_a_for_is_undone(tmp_path, caplog):
    parts = {"at_step_top": lambda job: job.model.train(), "at_step_end": freeze_statistics_once}
    assert_exact(lambda: Early("late_for", **parts), tmp_path, caplog, stops=[2])


def test_a_flag_that_may_be_the_setups_or_the_steps_is_named(tmp_path, caplog):
    parts = {"set_up": lambda job: job.model.train(), "at_step_end": freeze_statistics_once}
    resumed(lambda: Early("next_of_generator", **parts), tmp_path, stops=[4])
    (said,) = warnings_in(caplog)
    assert "model.1.training" in said and "the next step has not done so" in said


@pytest.mark.parametrize("loop", ["epochs", "one_pass", *BY_NEXT])
def test_a_component_that_the_setup_resets_is_named(tmp_path, caplog, loop):
    resumed(lambda: Early(loop, set_up=reset_best), tmp_path / "warn", stops=[4])
    (said,) = warnings_in(caplog)
    assert "components['best']['value']" in said
    with pytest.raises(th.UsageError, match=r"components\['best'\]\['value'\]"):
        resumed(lambda: Early(loop, set_up=reset_best), tmp_path / "error", stops=[4], audit="error")


@pytest.mark.parametrize(
    ("set_up", "key"),
    [
        (lambda job: nn.init.zeros_(job.model[3].bias), "model.3.bias"),
        (lambda job: job.model(job.data()[0]), "model.1.running_mean"),
        (lambda job: job.optimizer.state.clear(), "optimizer.state"),
    ],
)
def test_other_state_that_the_setup_changes_is_named_and_the_remedy_works(tmp_path, caplog, set_up, key):
    resumed(lambda: Early(set_up=set_up), tmp_path / "told", stops=[4])
    (said,) = warnings_in(caplog)
    assert key in said
    caplog.clear()
    assert_exact(lambda: Early(set_up=lambda job: job.run.resumed_from or set_up(job)), tmp_path, caplog)


def test_a_rate_that_the_setup_changes_stands_and_is_never_an_error(tmp_path, caplog):
    job = resumed(lambda: Early(set_up=set_rate), tmp_path, stops=[4], audit="error")
    assert job.optimizer.param_groups[0]["lr"] == 0.1 / 5
    (said,) = warnings_in(caplog)
    assert "optimizer.param_groups[0]['lr']" in said


@pytest.mark.parametrize("loop", ["next_of_pass", "next_of_generator"])
@pytest.mark.parametrize("at_step_top", [set_rate, reset_best])
def test_state_that_each_step_sets_ahead_of_its_batch_hears_nothing(tmp_path, caplog, loop, at_step_top):
    assert_exact(lambda: Early(loop, at_step_top=at_step_top), tmp_path, caplog)


@pytest.mark.parametrize(
    ("loop", "at_step_top", "named"),
    [("next_of_pass", lambda job: torch.rand(1), "random state"), ("next_in_epochs", set_rate, "['lr']")],
)
def test_what_a_resume_would_undo_is_named_in_the_first_launch(tmp_path, caplog, loop, at_step_top, named):
    Early(loop, at_step_top=at_step_top).train(tmp_path)
    (said,) = warnings_in(caplog)
    assert named in said and "Fetch the batch first" in said


def test_optimizer_state_that_the_top_of_an_epoch_clears_is_named(tmp_path, caplog):
    resumed(lambda: Early(at_top=lambda job, epoch: job.optimizer.state.clear()), tmp_path, stops=[4])
    (said,) = warnings_in(caplog)
    assert "optimizer.state" in said
