import json
import math

import numpy as np
import pytest
import torch

import trainhooks as th
from tests.training import Job, StopAt, assert_same, contents, flip_bit, names


def hooks(*extra, **arguments):
    return [th.CheckpointHook(keep_last=1), th.BestCheckpointHook("score", **arguments), *extra]


def same_file(first, second):
    return first.samefile(second)


def test_last_and_best_each_hold_their_own_epoch(tmp_path):
    Job(tmp_path).train(5, hooks(), [1, 5, 2, 3, np.float32(4)])
    assert names(tmp_path) == ["epoch_2", "epoch_5"]
    assert same_file(tmp_path / "output_best/pytorch_model.bin", tmp_path / "epoch_2.pth")
    assert same_file(tmp_path / "output/pytorch_model.bin", tmp_path / "epoch_5.pth")
    assert json.loads((tmp_path / "output_best/eval_result.json").read_text()) == {"score": 5}


@pytest.mark.parametrize(("rule", "best"), [("max", "epoch_3"), ("MIN", "epoch_2")])
def test_nan_score_is_never_best(tmp_path, rule, best):
    Job(tmp_path).train(1, hooks(rule=rule), [math.nan])
    assert names(tmp_path) == ["epoch_1"] and not (tmp_path / "output_best").exists()
    Job(tmp_path).train(4, hooks(rule=rule), [math.nan, 0.5, 0.7, math.nan])
    assert names(tmp_path) == [best, "epoch_4"]


def test_top_k_takes_a_score_that_is_no_new_best_and_the_earlier_of_a_tie(tmp_path):
    Job(tmp_path).train(6, [th.BestCheckpointHook("score", keep=2)], [9, 1, 5, 5, 2, 0])
    assert names(tmp_path) == ["epoch_1", "epoch_3"]


def test_best_outlasts_a_restart(tmp_path):
    scores = [1, 2, 5, 3, 6]
    Job(tmp_path / "a").train(5, hooks(), scores)
    Job(tmp_path / "b").train(5, hooks(StopAt(10)), scores)
    Job(tmp_path / "b").train(5, hooks(StopAt(epoch=4)), scores)
    assert same_file(tmp_path / "b/output_best/pytorch_model.bin", tmp_path / "b/epoch_3.pth")
    Job(tmp_path / "b").train(5, hooks(), scores)
    assert contents(tmp_path / "b").keys() == contents(tmp_path / "a").keys()


def test_each_metric_has_its_hook_and_a_flat_folder(tmp_path):
    both = [th.BestCheckpointHook("val/loss", "min"), th.BestCheckpointHook("../val/top 1")]
    scores = [{"val/loss": loss, "../val/top 1": top} for loss, top in [(1, 0), (2, 9), (3, 1)]]
    Job(tmp_path).train(3, [th.CheckpointHook(keep_last=1), *both], scores)
    assert same_file(tmp_path / "output_best/pytorch_model.bin", tmp_path / "epoch_1.pth")
    assert same_file(tmp_path / "output_best__val_top_1/pytorch_model.bin", tmp_path / "epoch_2.pth")


def test_metric_at_a_step_ranks_too(tmp_path):
    with Job(tmp_path).open([th.BestCheckpointHook("val/loss", "min")]) as run:
        for score in (None, 2.0, None, 1.0, None, 3.0):
            run.step_end({"loss": 0.0} if score is None else {"val/loss": torch.tensor(score)})
    assert names(tmp_path) == ["iter_4"]


@pytest.mark.parametrize("key", ["val/los", "accuracy"])
def test_misspelt_metric_is_an_error_at_the_first_epoch_that_lists_those_reported(tmp_path, key):
    job = Job(tmp_path)
    with pytest.raises(th.UsageError, match="Reported: 'train/loss', 'val/loss'"):
        job.train(9, [th.BestCheckpointHook(key)], [{"val/loss": 1, "train/loss": 2}] * 9)
    assert job.run.progress.epoch == 1


def test_epoch_that_shows_a_misspelt_metric_is_saved_and_ranks_once_the_name_is_mended(tmp_path):
    scores = [3, 1, 2]
    with pytest.raises(th.UsageError, match="Reported: 'score'.*saved at step 3"):
        Job(tmp_path / "a").train(3, [th.BestCheckpointHook("scroe")], scores)
    mended = Job(tmp_path / "a", seed=1).train(3, hooks(), scores)
    assert_same(mended.weights, Job(tmp_path / "b").train(3, hooks(), scores).weights)
    assert names(tmp_path / "a") == names(tmp_path / "b") == ["epoch_1", "epoch_3"]
    assert same_file(tmp_path / "a/output_best/pytorch_model.bin", tmp_path / "a/epoch_1.pth")


def test_metric_that_never_comes_is_an_error_once_the_work_is_saved(tmp_path):
    with pytest.raises(th.UsageError, match="Reported: nothing"):
        Job(tmp_path).train(2, hooks())
    assert names(tmp_path) == ["epoch_2"]


def test_validation_may_come_every_few_epochs(tmp_path):
    scores = [{"train/loss": 1}, {"score": None, "other": 1}, {"score": 2}, {"other": 1}, {}]
    Job(tmp_path).train(5, hooks(), scores)
    assert names(tmp_path) == ["epoch_3", "epoch_5"]


def test_restore_best_changes_the_model_and_not_the_last_checkpoint(tmp_path):
    last = Job(tmp_path / "a").train(3).weights
    for seed in (0, 1):
        job = Job(tmp_path / "b", seed).train(3, hooks(restore_best=True), [1, 3, 2])
        assert_same(job.weights, dict(torch.load(tmp_path / "a/epoch_2.pth")))
        assert_same(dict(th.load_weights(tmp_path / "b/output")), last)


def test_restore_best_never_loads_a_damaged_best(tmp_path):
    Job(tmp_path).train(3, hooks(keep=2), [2, 3, 1])
    flip_bit(tmp_path / "epoch_2.pth")
    job = Job(tmp_path).train(3, hooks(keep=2, restore_best=True), [2, 3, 1])
    assert_same(job.weights, dict(torch.load(tmp_path / "epoch_1.pth")))


def test_unknown_rule_is_refused():
    with pytest.raises(th.UsageError, match="'min' or 'max', not 'best'"):
        th.BestCheckpointHook("score", rule="best")


def test_launch_without_the_hook_keeps_the_best(tmp_path):
    Job(tmp_path).train(2, hooks(), [9, 1, 2, 3])
    Job(tmp_path).train(3, [th.CheckpointHook(keep_last=1)], [9, 1, 2, 3])
    Job(tmp_path).train(4, hooks(), [9, 1, 2, 3])
    assert names(tmp_path) == ["epoch_1", "epoch_4"]


def test_a_steps_metric_is_not_taken_for_a_typo_of_its_validation(tmp_path):
    with th.Run(
        tmp_path, model=torch.nn.Linear(1, 1), hooks=[th.BestCheckpointHook("val/decode.loss_ce", "min")]
    ) as run:
        run.step_end({"decode.loss_ce": 2})
        run.epoch_end({"val/decode.loss_ce": 1})
    assert th.list_checkpoints(tmp_path)[-1].metrics == {"val/decode.loss_ce": 1}
