"""Going back, by hand and by the hook, is as exact as any resume."""

import math
import random
import shutil

import pytest
import torch

import trainhooks as th
from tests.cli.commands import cli
from tests.journal.jobs import Reporting, to_the_end
from tests.training import StopAt, assert_same, contents, flip_bit, names
from trainhooks.tools import history, rollback, status

PROCESSORS = [th.CheckpointProcessor, th.ShardedProcessor]


class Without(Reporting):
    """What a user would write by hand to leave out the poisoned batches."""

    def batch(self, x, y, place):
        if place not in self.poison:
            super().batch(x, y, place)


def without(folder, places, epochs=3, **options):
    return Without(folder, dict.fromkeys(places), **options).train(epochs)


def assert_ends_alike(job, expected):
    assert_same((job.weights, job.optimizer.state_dict()), (expected.weights, expected.optimizer.state_dict()))
    assert history(job.directory) == history(expected.directory)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_next_start_goes_back_and_the_best_and_the_outputs_follow(tmp_path, processor):
    def launch(epochs, *hooks):
        hooks = [th.CheckpointHook(), th.BestCheckpointHook("score"), *hooks]
        return Reporting(tmp_path).train(epochs, hooks, [2, 1, 3], processor=processor())

    first, rows = launch(3), history(tmp_path)
    assert "epoch_3" in cli("rollback", tmp_path, "--to", "epoch_2").out
    assert names(tmp_path)[-1] == "epoch_3" and status(tmp_path).pending_rollback
    launch(2)
    assert names(tmp_path) == ["epoch_1", "epoch_2"] and history(tmp_path) == rows[:8]
    assert th.tools.diff(tmp_path / "output", tmp_path / "epoch_2").identical
    assert th.tools.diff(tmp_path / "output_best", tmp_path / "epoch_1").identical
    (aside,) = tmp_path.glob("set_aside/*")
    assert_same(dict(th.load_weights(aside)), first.weights)
    assert_same(launch(3).weights, first.weights)
    assert launch(3).run.resumed_from.endswith("epoch_3") and history(tmp_path) == rows
    assert (status(tmp_path).steps_done_twice, status(tmp_path).pending_rollback) == (3, None)


def test_best_from_after_the_checkpoint_leaves_its_output(tmp_path):
    hooks = [th.CheckpointHook(every_steps=1), th.BestCheckpointHook("score")]
    Reporting(tmp_path).train(1, hooks)
    rollback(tmp_path, "iter_1")
    Reporting(tmp_path).train(1, [*hooks, StopAt(2)])
    assert {path.name for path in tmp_path.glob("output_best/[!.]*")} == {"configuration.json"}


@pytest.mark.parametrize(
    ("to", "count", "places"),
    [("iter_2", 3, [(0, 2), (1, 0), (1, 1)]), ("iter_3", 1, [(1, 0)]), ("epoch_1", 3, [(1, 0), (1, 1), (1, 2)])],
)
def test_skipped_batches_reach_into_the_next_epoch_and_spare_the_validation(tmp_path, to, count, places):
    Reporting(tmp_path / "run", validates=True).train(2, [th.CheckpointHook(every_steps=1)])
    rollback(tmp_path / "run", to, skip_batches=9)
    rollback(tmp_path / "run", tmp_path / f"run/{to}.pth", skip_batches=count)
    jobs = to_the_end(lambda n: Reporting(tmp_path / "run", validates=True).train(3, [StopAt(epoch=n + 1)]))
    assert_ends_alike(jobs[-1], without(tmp_path / "expected", places, validates=True))
    assert sum(job.trained_on.count("validation") for job in jobs) == (4 if to == "epoch_1" else 6)


def test_bad_requests_change_nothing(tmp_path):
    Reporting(tmp_path).train(2)
    flip_bit(tmp_path / "epoch_1.pth")
    before = contents(tmp_path)
    assert "ending with epoch_1, epoch_2" in cli("rollback", tmp_path, "--to", "epoch_7", status=2).err
    assert "is no checkpoint" in cli("rollback", tmp_path, "--to", tmp_path, status=2).err
    assert "--skip-batches" in cli("rollback", tmp_path, "--to", "epoch_2", "--skip-batches=-1", status=2).err
    cli("rollback", tmp_path, "--to", "epoch_1", status=1)
    assert contents(tmp_path) == before


def test_damaged_decision_is_refused_and_not_passed_over(tmp_path):
    Reporting(tmp_path).train(2)
    rollback(tmp_path, "epoch_1", skip_batches=2)
    flip_bit(tmp_path / "rollback.decision")
    with pytest.raises(th.DamageError, match="which batches the run leaves out"):
        Reporting(tmp_path).train(2)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("every", "poison", "places"),
    [
        (1, {(0, 0): math.nan}, [(0, 0)]),
        (1, {(1, 2): math.inf, (2, 0): 1e4}, [(1, 2), (2, 0)]),
        (2, {(1, 0): math.nan}, [(0, 2), (1, 0)]),
    ],
    ids=["first step", "two in a row", "step across epochs"],
)
def test_hook_ends_the_same_whatever_other_stops_come_between(tmp_path, every, poison, places, seed):
    dice = random.Random(seed)

    def launch(number):
        stop = [StopAt(dice.randint(1, 7), dice.randint(1, 2))] if seed and number < 6 else []
        hooks = [th.CheckpointHook(keep_last=1), th.RollbackHook("loss", spike=50), *stop]
        return Reporting(tmp_path / "run", poison, every, validates=True).train(3, hooks)

    jobs = to_the_end(launch)
    assert_ends_alike(jobs[-1], without(tmp_path / "expected", places, every=every, validates=True))
    assert len({job.run.id for job in jobs}) == 1


def test_past_the_limit_it_is_an_error_at_every_launch(tmp_path):
    def launch(limit):
        hooks = [th.CheckpointHook(every_steps=1), th.RollbackHook("loss", max_rollbacks=limit)]
        return Reporting(tmp_path, {(0, 1): math.nan, (1, 1): math.nan}).train(2, hooks)

    assert launch(1).exit_code == 75 and "loss is nan at step 2" in status(tmp_path).cause
    for _ in range(2):
        with pytest.raises(th.TrainhooksError, match="used up its 1 rollback"):
            launch(1)
    assert all(item.is_finite for item in th.list_checkpoints(tmp_path))
    assert [launch(2).exit_code for _ in range(2)] == [75, None]


def test_hook_refuses_what_it_cannot_serve(tmp_path):
    with pytest.raises(th.UsageError, match="'los', which no step has given.*'loss'"):
        Reporting(tmp_path / "typo").train(2, [th.RollbackHook("los")])
    hooks = [th.RollbackHook("loss")]
    with (
        pytest.raises(th.UsageError, match=r"run\.batches"),
        th.Run(tmp_path / "bare", model=torch.nn.Linear(1, 1), hooks=hooks) as run,
    ):
        run.step_end({"loss": 1.0})
    for wrong in ({"spike": 0.5}, {"spike": "10"}, {"max_rollbacks": -1}):
        with pytest.raises(th.UsageError, match=next(iter(wrong))):
            th.RollbackHook("loss", **wrong)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_without_the_hook_diverged_weights_warn_and_stay_out_of_the_output(tmp_path, processor, caplog):
    hooks = [th.CheckpointHook(keep_last=1)]
    Reporting(tmp_path, {(1, 1): math.nan}).train(3, hooks, processor=processor())
    assert caplog.text.count("Training has diverged") == 1
    assert th.tools.diff(tmp_path / "output", tmp_path / "epoch_1").identical
    assert "NaN" in cli("status", tmp_path).line("newest")


def passes(folder, plan):
    """Each epoch of ``plan`` is a list of passes: "train" or "check". Returns the batches that they gave."""
    seen, hooks = [], [th.CheckpointHook(every_steps=1)]
    with th.Run(folder, model=torch.nn.Linear(1, 1), hooks=hooks) as run:
        for epoch in run.epochs(len(plan)):
            for kind in plan[epoch]:
                for batch in run.batches(range(3) if kind == "train" else "abc"):
                    seen.append(batch)
                    if kind == "train":
                        run.step_end()
    return seen


@pytest.mark.parametrize(
    ("plan", "to", "expected"),
    [
        ([["check", "train"], ["train", "check"]], "epoch_1", [2, *"abc"]),
        ([["train", "check"], ["check", "train"]], "iter_3", [*"abcabc", 2]),
        ([["train", "train"]], "iter_2", [1, 2]),
    ],
)
def test_skip_finds_the_training_loader_wherever_it_stands_in_the_epoch(tmp_path, plan, to, expected, caplog):
    passes(tmp_path, plan)
    rollback(tmp_path, to, skip_batches=2)
    assert passes(tmp_path, plan) == expected and "only" not in caplog.text


def test_skip_that_finds_no_loader_is_told(tmp_path, caplog):
    passes(tmp_path, [["train"]])
    rollback(tmp_path, "epoch_1", skip_batches=2)
    with th.Run(tmp_path, model=torch.nn.Linear(1, 1)) as run:
        run.step_end()
    assert "to leave out 2 batches after step 3, and only 0 were" in caplog.text


def test_users_copy_of_an_output_is_left_alone(tmp_path):
    Reporting(tmp_path).train(2)
    before = contents(shutil.copytree(tmp_path / "output", tmp_path / "output_release"))
    rollback(tmp_path, "epoch_1")
    Reporting(tmp_path).train(1)
    assert contents(tmp_path / "output_release") == before


def test_new_run_in_the_folder_takes_over_no_skip(tmp_path):
    hooks = [th.CheckpointHook(keep_last=1), th.RollbackHook("loss")]
    old = to_the_end(lambda _: Reporting(tmp_path, {(0, 1): math.nan}).train(1, hooks))[-1]
    th.CheckpointProcessor().remove_checkpoints(tmp_path / "epoch_1")
    new = Reporting(tmp_path).train(1)
    assert (len(old.trained_on), len(new.trained_on)) == (2, 3) and new.run.id != old.run.id


def test_decision_that_a_starting_job_missed_does_not_undo_its_work(tmp_path, caplog):
    Reporting(tmp_path).train(2)
    rollback(tmp_path, "epoch_1", skip_batches=1)
    missed = (tmp_path / "rollback.decision").rename(tmp_path / "unseen")
    Reporting(tmp_path).train(3)
    missed.rename(tmp_path / "rollback.decision")
    assert Reporting(tmp_path).train(3).run.resumed_from.endswith("epoch_3") and "is dropped" in caplog.text


def test_hook_does_not_throw_away_epochs_for_a_step_that_began_before_the_oldest_checkpoint(tmp_path):
    hooks = [th.CheckpointHook(keep_last=1), th.RollbackHook("loss")]
    with pytest.raises(th.TrainhooksError, match="began before the oldest checkpoint, epoch_3"):
        Reporting(tmp_path, {(3, 0): math.nan}, every=2).train(4, hooks)


def test_target_of_a_pending_rollback_is_kept_and_never_stood_in_for(tmp_path):
    Reporting(tmp_path).train(3)
    rollback(tmp_path, "epoch_2")
    th.tools.prune(tmp_path, keep_last=1, yes=True)
    assert names(tmp_path) == ["epoch_2", "epoch_3"] and "would take epoch_2" in cli("ls", tmp_path).out
    th.CheckpointProcessor().remove_checkpoints(tmp_path / "epoch_2")
    with pytest.raises(th.UsageError, match="epoch_2, which is gone"):
        Reporting(tmp_path).train(3)
    rollback(tmp_path, "epoch_3")
    assert Reporting(tmp_path).train(3).run.resumed_from.endswith("epoch_3")


def test_mistakes_in_changing_course_are_told(tmp_path, caplog):
    Reporting(tmp_path).train(2)
    Reporting(tmp_path).train(2, [th.LoadCheckpointHook(resume_from=tmp_path / "epoch_1", override="lr")])
    assert "with --to epoch_1" in caplog.text and "this launch has none" in caplog.text
    rollback(tmp_path, "epoch_1", skip_batches=200)
    Reporting(tmp_path).train(2)
    assert "every batch up to the end of the run" in caplog.text
