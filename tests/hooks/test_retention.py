"""What a run prunes, and above all what it leaves."""

import shutil

import pytest
import torch

import trainhooks as th
from tests.training import Job, StopAt, names


def copy(source, target):
    for ending in (".pth", "_trainer_state.pth", ".json"):
        shutil.copy(f"{source}{ending}", f"{target}{ending}")


def odd_epochs(checkpoints):
    return [item for item in checkpoints if item.progress.epoch % 2]


def test_policy_keeps_what_it_returns_and_the_newest_stays_too(tmp_path):
    Job(tmp_path).train(6, [th.CheckpointHook(retention=odd_epochs)])
    assert names(tmp_path) == ["epoch_1", "epoch_3", "epoch_5", "epoch_6"]


def test_policy_adds_to_the_other_rules_the_best_and_the_pins(tmp_path):
    hook = th.CheckpointHook(keep_last=2, at_epochs=[2], retention=lambda checkpoints: checkpoints[:1])
    Job(tmp_path).train(7, [hook, th.BestCheckpointHook("score")], scores=[0, 0, 0, 9, 0, 0, 0])
    assert names(tmp_path) == ["epoch_1", "epoch_2", "epoch_4", "epoch_6", "epoch_7"]


def test_policy_sees_the_runs_own_checkpoints_oldest_first_across_launches(tmp_path):
    Job(tmp_path).train(2)
    copy(tmp_path / "epoch_1", tmp_path / "mine")
    seen = []

    def policy(checkpoints):
        seen.append([(item.name, item.is_finite, item.is_epoch_end) for item in checkpoints])
        yield from checkpoints

    Job(tmp_path).train(3, [th.CheckpointHook(retention=policy)])
    assert seen[-1] == [(f"epoch_{epoch}", True, True) for epoch in (1, 2, 3)]


@pytest.mark.parametrize("policy", [lambda _: None, lambda found: found[0], lambda found: [found[0].name], str])
def test_policy_that_returns_something_else_removes_nothing(tmp_path, policy):
    Job(tmp_path).train(2)
    with pytest.raises(th.UsageError, match="retention"):
        Job(tmp_path).train(3, [th.CheckpointHook(retention=policy)])
    assert names(tmp_path) == ["epoch_1", "epoch_2"]


def test_policy_that_raises_costs_no_checkpoint(tmp_path):
    with pytest.raises(IndexError):
        Job(tmp_path).train(3, [th.CheckpointHook(retention=lambda found: [found[5]])])
    assert names(tmp_path)[0] == "epoch_1"


def test_prune_does_not_guess_what_a_policy_would_keep(tmp_path, caplog):
    Job(tmp_path).train(4, [th.CheckpointHook(keep_last=1, retention=odd_epochs)])
    th.tools.prune(tmp_path, yes=True)
    assert names(tmp_path) == ["epoch_1", "epoch_3", "epoch_4"]
    th.tools.prune(tmp_path, retention=lambda found: found[:1], yes=True)
    assert names(tmp_path) == ["epoch_1", "epoch_4"]
    th.tools.prune(tmp_path, keep_last=1, yes=True)
    assert names(tmp_path) == ["epoch_4"]
    assert "odd_epochs" in caplog.text


@pytest.mark.parametrize("name", ["epoch_1-20250131", "epoch_1-1", "epoch_0", "iter_2"])
@pytest.mark.parametrize("by", ["run", "prune"])
def test_copy_stays_whatever_it_is_called(tmp_path, name, by):
    Job(tmp_path).train(2)
    copy(tmp_path / "epoch_1", tmp_path / name)
    if by == "run":
        Job(tmp_path).train(2, [th.CheckpointHook(keep_last=1)])
    else:
        th.tools.prune(tmp_path, keep_last=1, yes=True)
    assert set(names(tmp_path)) == {name, "epoch_2"}


def test_another_runs_checkpoint_stays_even_under_its_own_name(tmp_path):
    Job(tmp_path / "other").train(1, [StopAt(2)])
    Job(tmp_path / "run").train(1)
    copy(tmp_path / "other/iter_2", tmp_path / "run/iter_2")
    Job(tmp_path / "run").train(3, [th.CheckpointHook(keep_last=1)])
    assert names(tmp_path / "run") == ["iter_2", "epoch_3"]


def test_copy_under_a_name_that_the_run_comes_to_need_is_not_replaced(tmp_path):
    Job(tmp_path).train(1)
    copy(tmp_path / "epoch_1", tmp_path / "epoch_2")
    Job(tmp_path).train(2, [th.CheckpointHook(keep_last=1)])
    assert [(item.name, item.progress.epoch) for item in th.list_checkpoints(tmp_path)] == [
        ("epoch_2", 1),
        ("epoch_2-1", 2),
    ]


def test_moved_folder_goes_on_pruning_its_own(tmp_path):
    Job(tmp_path / "old").train(2)
    (tmp_path / "old").rename(tmp_path / "new")
    Job(tmp_path / "new").train(3, [th.CheckpointHook(keep_last=1)])
    assert names(tmp_path / "new") == ["epoch_3"]


def test_saves_by_hand_stay_when_the_folder_holds_nothing_else(tmp_path):
    job = Job(tmp_path)
    for name in ("baseline", "epoch_0"):
        th.CheckpointProcessor().save_checkpoints(job.state, tmp_path / name)
    Job(tmp_path).train(2, [th.CheckpointHook(keep_last=1)])
    assert names(tmp_path) == ["baseline", "epoch_0", "epoch_2"]


def test_save_under_a_numbered_name_is_still_the_runs_to_prune(tmp_path):
    (tmp_path / "epoch_1.pth").write_text("mine")
    Job(tmp_path).train(1)
    assert names(tmp_path) == ["epoch_1-1"]
    Job(tmp_path).train(2, [th.CheckpointHook(keep_last=1)])
    assert names(tmp_path) == ["epoch_2"]


def test_step_that_was_saved_twice_counts_once(tmp_path):
    Job(tmp_path / "two").train(3, [th.CheckpointHook(every_steps=3, keep_last=2)])
    assert names(tmp_path / "two") == ["epoch_2", "epoch_3"]
    Job(tmp_path / "all").train(3, [th.CheckpointHook(every_steps=3)])
    done = th.tools.export(tmp_path / "all", tmp_path / "mean.pth", average=2)
    second, third = (th.load_weights(tmp_path / "all" / name)["head.bias"] for name in ("epoch_2", "epoch_3"))
    torch.testing.assert_close(th.load_weights(done.path)["head.bias"], (second + third) / 2)


def test_rules_cannot_change_once_the_run_has_started(tmp_path):
    class Late(th.Hook):
        def after_step(self, context):
            context.retain(keep_last=1)

    with pytest.raises(th.UsageError, match="before_run"):
        Job(tmp_path).train(1, [Late()])


def test_another_runs_checkpoint_is_not_resumed_ranked_averaged_or_obeyed(tmp_path, caplog):
    best, run = th.BestCheckpointHook("score"), tmp_path / "run"
    Job(tmp_path / "other").train(9, [th.CheckpointHook(keep_last=1), best], scores=range(91, 100))
    Job(run).train(3, [th.CheckpointHook(), best], scores=[1, 2, 3])
    copy(tmp_path / "other/epoch_9", run / "baseline")
    th.tools.prune(run, yes=True)
    job = Job(run).train(4, [th.CheckpointHook(), best], scores=[1, 2, 3, 50])
    assert job.run.resumed_from.endswith("epoch_3") and "come from another run" in caplog.text
    assert names(run) == ["epoch_1", "epoch_2", "epoch_3", "epoch_4", "baseline"]
    assert th.tools.diff(run / "output_best", run / "epoch_4").identical
    assert th.tools.export(run, tmp_path / "mean.pth", average=2).sources == (f"{run}/epoch_3", f"{run}/epoch_4")


def test_moved_folder_with_two_runs_in_it_loses_neither(tmp_path):
    Job(tmp_path / "other").train(3)
    Job(tmp_path / "old").train(2)
    copy(tmp_path / "other/epoch_3", tmp_path / "old/epoch_3")
    (tmp_path / "old").rename(tmp_path / "new")
    Job(tmp_path / "new").train(5, [th.CheckpointHook(keep_last=1)])
    assert names(tmp_path / "new") == ["epoch_1", "epoch_2", "epoch_3", "epoch_5"]


def test_save_by_hand_over_one_of_an_open_runs_names_stays(tmp_path):
    job = Job(tmp_path)
    with job.open([th.CheckpointHook(keep_last=1)], background=False) as run:
        run.epoch_end()
        th.CheckpointProcessor().save_checkpoints(job.state, tmp_path / "epoch_1")
        run.epoch_end()
    assert names(tmp_path) == ["epoch_1", "epoch_2"]


def test_processor_may_rename_the_runs_checkpoints_and_keep_a_copy_of_its_own(tmp_path):
    class Renaming(th.CheckpointProcessor):
        def save_checkpoints(self, state, prefix):
            checkpoint = super().save_checkpoints(state, f"{prefix}_mine")
            super().save_checkpoints(state, tmp_path / "latest")
            return checkpoint

    for epochs in (2, 4):
        Job(tmp_path).train(epochs, [th.CheckpointHook(keep_last=2)], processor=Renaming())
    assert names(tmp_path) == ["epoch_3_mine", "epoch_4_mine", "latest"]


def test_nothing_goes_while_the_run_is_within_keep_last(tmp_path):
    Job(tmp_path).train(2, [th.CheckpointHook(every_steps=3, keep_last=4)])
    assert names(tmp_path) == ["iter_3", "epoch_1", "iter_6", "epoch_2"]


def test_prune_removes_through_the_users_processor(tmp_path):
    removed = []

    class Noting(th.CheckpointProcessor):
        def remove_checkpoints(self, path):
            removed.append(path.name)
            super().remove_checkpoints(path)

    Job(tmp_path).train(2)
    th.tools.prune(tmp_path, keep_last=1, processor=Noting(), yes=True)
    assert (removed, names(tmp_path)) == (["epoch_1"], ["epoch_2"])
