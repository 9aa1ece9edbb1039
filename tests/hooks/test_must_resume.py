import pytest

import trainhooks as th
from tests.training import Job, StopAt, assert_same, flip_bit
from trainhooks.config.launch import launch
from trainhooks.integrations.tensorboard import TensorBoardHook


def must(**arguments):
    return [th.CheckpointHook(), th.LoadCheckpointHook(resume="must", **arguments)]


def test_nothing_is_left_at_the_mount_point_even_by_another_hook(tmp_path):
    with pytest.raises(th.UsageError, match=f"must resume from {tmp_path}/runs/a, and there is no such folder"):
        Job(tmp_path / "runs/a").train(1, [TensorBoardHook(), *must()])
    assert list(tmp_path.iterdir()) == []


def test_neither_resume_from_nor_the_initializer_stands_in(tmp_path):
    Job(tmp_path / "base").train(1)
    (folder := tmp_path / "run").mkdir()
    hooks = must(resume_from=tmp_path / "base", model_weight_initializer=lambda model: pytest.fail("It was called."))
    with pytest.raises(th.UsageError, match="holds no checkpoint of its own"):
        Job(folder).train(2, hooks)
    assert list(folder.iterdir()) == []


def test_a_best_that_a_fork_has_inherited_is_not_its_own(tmp_path):
    Job(tmp_path / "base").train(2, [th.CheckpointHook(), th.BestCheckpointHook("score")], [2, 1])
    fork = [th.BestCheckpointHook("score"), th.LoadCheckpointHook(resume_from=tmp_path / "base")]
    with pytest.raises(KeyError), Job(tmp_path / "fork").open(fork):
        raise KeyError
    assert th.list_checkpoints(tmp_path / "fork")
    with pytest.raises(th.UsageError, match="holds no checkpoint of its own"):
        Job(tmp_path / "fork").train(3, must())


def test_it_resumes_exactly(tmp_path):
    Job(tmp_path / "b").train(2, [StopAt(2)])
    assert_same(Job(tmp_path / "b").train(2, must()).weights, Job(tmp_path / "a").train(2).weights)


def test_damage_is_reported_as_damage(tmp_path):
    Job(tmp_path).train(1)
    flip_bit(tmp_path / "epoch_1.json")
    with pytest.raises(th.DamageError):
        Job(tmp_path).train(2, must())


@pytest.mark.parametrize("value", ["Must", "true", "", None, 1])
def test_other_values_are_refused(value):
    with pytest.raises(th.UsageError, match="resume must be true or false, or 'must'"):
        th.LoadCheckpointHook(resume=value)


def test_from_hydra(tmp_path):
    overrides = ["hooks.load.resume=must", f"run_dir={tmp_path}/a", "hydra/job_logging=none"]
    with pytest.raises(th.UsageError, match="no such folder"):
        launch(overrides, [], None, "trainhooks")
    assert list(tmp_path.iterdir()) == []
