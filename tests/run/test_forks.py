"""A run that starts from another's checkpoint carries on from that run's best."""

import json
import shutil

import pytest
import torch

import trainhooks as th
from tests.training import Job, StopAt, assert_same, contents, flip_bit, names
from trainhooks import storage, tools

SCORES = [5, 8, 6, 9]


def hooks(*more, keep_last=None, **best):
    return [th.CheckpointHook(keep_last=keep_last), th.BestCheckpointHook("score", **best), *more]


def start(source, **arguments):
    return th.LoadCheckpointHook(resume_from=source, **arguments)


def best_of(folder):
    return json.loads((folder / "output_best/eval_result.json").read_text())["score"]


def weights(path):
    return dict(th.load_weights(path))


@pytest.fixture
def parent(tmp_path):
    return Job(tmp_path / "parent").train(4, hooks(), SCORES).directory


@pytest.fixture
def fork(tmp_path):
    return tmp_path / "fork"


def test_the_parents_best_stays_until_it_is_beaten_and_outlasts_the_parent(parent, fork):
    before, expected = contents(parent), weights(parent / "epoch_2")
    scores = [0, 0, 0, 7, 7.5, 8.5]
    Job(fork).train(4, hooks(start(parent / "epoch_3"), keep_last=1), scores)
    assert contents(parent) == before and names(fork) == ["inherited_epoch_2", "epoch_4"]
    shutil.rmtree(parent)
    job = Job(fork).train(5, hooks(start(parent / "epoch_3"), keep_last=1, restore_best=True), scores)
    assert best_of(fork) == 8
    assert_same(weights(fork / "output_best"), expected)
    assert_same(job.weights, expected)
    job = Job(fork).train(6, hooks(start(parent / "epoch_3")), scores)
    # The parent's later 9 does not count.
    assert best_of(fork) == 8.5 and names(fork) == ["epoch_5", "epoch_6"]
    assert_same(weights(fork / "output_best"), job.weights)


def test_a_fork_of_a_fork_and_several_best(parent, fork, tmp_path):
    Job(fork).train(4, hooks(start(parent / "epoch_3"), keep=2), [0, 0, 0, 1])
    assert names(fork) == ["inherited_epoch_2", "inherited_epoch_3", "epoch_4"]
    Job(tmp_path / "third").train(5, hooks(start(fork)), [0, 0, 0, 0, 2])
    assert names(tmp_path / "third") == ["inherited_epoch_2", "epoch_5"] and best_of(tmp_path / "third") == 8
    assert tools.export(fork, tmp_path / "best.pth", pick="best").sources == (str(fork / "inherited_epoch_2"),)


def test_weights_alone_inherit_nothing(parent, fork):
    Job(fork).train(1, hooks(start(parent, load_all_state=False)), [1])
    assert names(fork) == ["epoch_1"] and best_of(fork) == 1


class Crash(BaseException):
    pass


def test_a_crash_at_any_write_before_the_first_save_changes_nothing(parent, tmp_path, monkeypatch):
    def train(folder):
        return Job(folder).train(4, hooks(start(parent / "epoch_3")), [0, 0, 0, 7], background=False)

    expected, left = train(tmp_path / "unbroken").weights, [0]

    def crashing(function):
        def call(*arguments):
            left[0] -= 1
            if left[0] < 0:
                raise Crash
            return function(*arguments)

        return call

    for count in range(100):
        folder, left[0] = tmp_path / str(count), count
        with monkeypatch.context() as patch, pytest.raises(Crash):
            for name in ("link", "write_bytes", "remove"):
                patch.setattr(storage, name, crashing(getattr(storage, name)))
            train(folder)
        had_saved = "epoch_4" in names(folder)
        assert_same(train(folder).weights, expected)
        assert names(folder) == ["inherited_epoch_2", "epoch_4"]
        assert_same(weights(folder / "output_best"), weights(parent / "epoch_2"))
        if had_saved:
            break
    assert count > 8


def only_start(fork, *more):
    with pytest.raises(Crash), Job(fork).open(hooks(*more)):
        raise Crash


def test_an_inherited_checkpoint_is_never_resumed(parent, fork):
    only_start(fork, start(parent / "epoch_3"))
    assert best_of(fork) == 8 and not (fork / "output").exists()
    th.CheckpointProcessor().remove_checkpoints(parent / "epoch_2")
    job = Job(fork).train(4, hooks(start(parent / "epoch_3", resume=False)), [0, 0, 0, 7])
    assert_same(job.weights, weights(parent / "epoch_4"))
    assert best_of(fork) == 8
    flip_bit(fork / "epoch_4.pth")
    with pytest.raises(th.DamageError):
        Job(fork).train(4, hooks(start(parent / "epoch_3")))


def test_another_start_gives_up_what_was_inherited(parent, fork):
    only_start(fork, start(parent))
    only_start(fork, start(parent / "epoch_1"))
    assert names(fork) == ["inherited_epoch_1"] and best_of(fork) == 5
    only_start(fork)
    assert not names(fork) and not (fork / "output_best/pytorch_model.bin").exists()
    assert len(list(fork.glob("set_aside/*/inherited_*.json"))) == 2
    Job(fork).train(1, hooks(), [1])
    assert best_of(fork) == 1


@pytest.mark.parametrize("lose", [th.CheckpointProcessor().remove_checkpoints, flip_bit], ids=["pruned", "damaged"])
def test_a_best_that_the_parent_has_lost_is_told(parent, fork, caplog, lose):
    lose(parent / "epoch_2.pth")
    before = contents(parent)
    Job(fork).train(4, hooks(start(parent / "epoch_3")), [0, 0, 0, 1])
    assert "the best score was 8" in caplog.text and "carries on from 6" in caplog.text
    assert best_of(fork) == 6 and contents(parent) == before


def test_another_model_starts_its_best_afresh(parent, fork, caplog):
    job = Job(fork)
    job.model.register_buffer("added", torch.ones(1))
    job.train(4, hooks(start(parent / "epoch_3", strict=False), restore_best=True), [0, 0, 0, 1])
    assert "differs from this one in" in caplog.text and names(fork) == ["epoch_4"]
    assert_same(weights(fork / "output_best"), job.weights)


@pytest.mark.parametrize("processor", [th.SafetensorsProcessor, th.ShardedProcessor])
def test_a_fork_that_trains_what_its_parent_left_out(tmp_path, fork, processor):
    first = Job(tmp_path / "parent")
    first.model.head.requires_grad_(False)
    first.train(3, hooks(), SCORES, processor=processor(skip_frozen=True))
    expected = weights(first.directory / "output_best")
    Job(fork).train(5, hooks(start(first.directory), StopAt(epoch=4)), [0] * 5)
    assert_same(weights(fork / "output_best"), expected)
    job = Job(fork).train(5, hooks(start(first.directory), restore_best=True), [0] * 5)
    assert not torch.equal(weights(fork / "output")["head.weight"], expected["head.weight"])
    assert_same(job.weights, expected)
