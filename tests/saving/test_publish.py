"""Output folders after users have copied, moved or changed things."""

import shutil
from pathlib import Path

import pytest
import torch

import trainhooks as th
from tests.training import Job, StopAt, assert_same, contents, flip_bit, names

PROCESSORS = [th.CheckpointProcessor, th.SafetensorsProcessor, th.ShardedProcessor]


def train(folder, processor=th.CheckpointProcessor, *more):
    hooks = [th.CheckpointHook(keep_last=1), th.BestCheckpointHook("score"), *more]
    return Job(folder).train(3, hooks, scores=[3, 1, 2], processor=processor())


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("stop", [5, None], ids=["stopped", "finished"])
def test_copy_without_hidden_files_resumes_exactly(tmp_path, processor, stop, caplog):
    train(tmp_path / "run", processor, StopAt(stop))
    shutil.copytree(tmp_path / "run", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    caplog.clear()
    assert th.tools.verify(tmp_path / "copy").ok
    job = train(tmp_path / "copy", processor)
    assert job.run.resumed_from and not caplog.records
    assert_same(job.weights, train(tmp_path / "straight", processor).weights)
    assert_same(th.load_weights(tmp_path / "copy/output"), job.weights)
    assert names(tmp_path / "copy") == ["epoch_1", "epoch_3"]


def test_users_folder_under_an_outputs_name_is_not_taken_for_a_lost_record(tmp_path):
    Job(tmp_path).train(1)
    (tmp_path / "output_best").mkdir()
    for name, text in (("pytorch_model.bin", "mine"), ("eval_result.json", "{}\n")):
        (tmp_path / "output_best" / name).write_text(text)
    with pytest.raises(th.UsageError, match="did not write"):
        train(tmp_path)


@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("output", ["output", "output_best"])
def test_changed_weights_are_set_aside_and_made_anew(tmp_path, processor, output, caplog):
    train(tmp_path, processor)
    expected = th.load_weights(tmp_path / output)
    (file,) = (tmp_path / output).glob("*model*")
    flip_bit(file)
    changed = file.read_bytes()
    train(tmp_path, processor)
    assert_same(th.load_weights(tmp_path / output), expected)
    assert list(contents(tmp_path / "damaged").values()) == [changed]
    assert f"{output} had changed" in caplog.text


def test_output_of_a_checkpoint_behind_a_relative_symbolic_link_loads(tmp_path):
    job = train(tmp_path / "run")
    for file in list((tmp_path / "run").glob("*.pth")):
        file.rename(tmp_path / file.name)
        file.symlink_to(Path("..", file.name))
    shutil.rmtree(tmp_path / "run/output")
    train(tmp_path / "run")
    assert_same(th.load_weights(tmp_path / "run/output"), job.weights)


def test_folder_with_the_longest_name_can_be_read(tmp_path):
    folder = tmp_path / ("x" * 255)
    job = Job(folder).train(1)
    assert_same(th.load_weights(folder), job.weights)
    assert th.tools.verify(folder).ok and th.tools.inspect(folder).tensors
    assert Job(tmp_path / "fork").train(1, [th.LoadCheckpointHook(resume_from=folder)]).run.resumed_from


class HalfOutput(th.CheckpointProcessor):
    def link(self, path, directory):
        halved = {name: value.half() for name, value in th.load_weights(path).items()}
        torch.save(halved, Path(directory) / "pytorch_model.bin")


def test_own_link_decides_the_output_and_cannot_write_through_to_an_older_checkpoint(tmp_path):
    Job(tmp_path).train(1)
    job = Job(tmp_path).train(2, processor=HalfOutput())
    assert_same(th.load_weights(tmp_path / "output"), {name: value.half() for name, value in job.weights.items()})
    assert th.tools.verify(tmp_path).ok


def test_own_link_that_damages_the_checkpoint_is_stopped_before_older_ones_go(tmp_path):
    class InPlace(th.CheckpointProcessor):
        def link(self, path, directory):
            super().link(path, directory)
            torch.save({}, Path(directory) / "pytorch_model.bin")

    Job(tmp_path).train(1)
    with pytest.raises(th.UsageError, match=r"link\(\) has changed the checkpoint"):
        Job(tmp_path).train(2, [th.CheckpointHook(keep_last=1)], processor=InPlace())
    assert th.tools.verify(tmp_path / "epoch_1").ok


@pytest.mark.parametrize("processor", PROCESSORS)
def test_output_whose_checkpoint_was_deleted_is_not_lost_to_the_next_launch(tmp_path, processor, caplog):
    train(tmp_path, processor)
    best = {name: value.clone() for name, value in th.load_weights(tmp_path / "output_best").items()}
    processor().remove_checkpoints(tmp_path / "epoch_1")
    train(tmp_path, processor)
    (kept,) = tmp_path.glob("set_aside/output_best-*/output_best/*")
    assert "epoch_1, which is gone" in caplog.text
    assert_same(dict(th.load_weights(kept)), best)
    assert th.tools.diff(tmp_path / "output_best", tmp_path / "epoch_3").identical
    caplog.clear()
    train(tmp_path, processor)
    assert not caplog.records


def test_run_that_ends_without_weights_in_its_output_says_so(tmp_path, caplog):
    class Misnaming(th.CheckpointProcessor):
        def link(self, path, directory):
            torch.save(dict(th.load_weights(path)), Path(directory, "model.pt"))

    Job(tmp_path).train(2, processor=Misnaming())
    assert "lacks the weights of epoch_2" in caplog.text and "as pytorch_model.bin" in caplog.text
