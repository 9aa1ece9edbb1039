"""Damaged, torn and diverged checkpoints."""

import math
import os
import shutil
import threading

import pytest
import torch

import trainhooks as th
from tests.durability.stamped import PROCESSORS, Stamped, files_below, output_number, resume_and_check
from tests.training import Job, assert_same, contents, flip_bit, names
from trainhooks.folder import outputs
from trainhooks.folder.catalogue import read_record, scan
from trainhooks.folder.verify import check

FILES = [".pth", "_trainer_state.pth", ".json"]


def replace(path, data):
    path.unlink()
    path.write_bytes(data)


HARMS = {
    "flipped bit": flip_bit,
    "first bit": lambda path: flip_bit(path, 0),
    "cut off": lambda path: replace(path, path.read_bytes()[:-1]),
    "emptied": lambda path: replace(path, b""),
    "zeroed": lambda path: replace(path, bytes(path.stat().st_size)),
    "grown": lambda path: replace(path, path.read_bytes() + b"\n"),
    "from another save": lambda path: replace(path, path.with_name(path.name.replace("_3", "_2")).read_bytes()),
}


def set_aside(folder):
    return {path.name: path.read_bytes() for path in folder.glob("damaged/*/*") if path.is_file()}


@pytest.fixture
def three(tmp_path):
    Stamped(tmp_path, keep_last=2).live("new", "new", "new")
    return tmp_path


@pytest.mark.parametrize(
    ("suffix", "harm"), [(s, h) for s in FILES for h in HARMS] + [(s, "missing") for s in FILES[:2]]
)
def test_damaged_newest_is_set_aside_whole_and_takes_no_slot(three, caplog, suffix, harm):
    HARMS.get(harm, os.unlink)(three / f"epoch_3{suffix}")
    damaged = {path.name: path.read_bytes() for path in three.glob("epoch_3*")}
    job = Stamped(three, keep_last=2)
    with job.run:
        assert job.number == output_number(str(three)) == 2
        assert "epoch_3 is damaged" in caplog.text
        job.save()
    assert names(three) == ["epoch_2", "epoch_3"]
    assert set_aside(three) == damaged


def test_flipped_bit_anywhere_in_the_pair_is_detected(three, tmp_path_factory):
    (*_, newest), scratch = th.list_checkpoints(three), tmp_path_factory.mktemp("flips") / "file"
    for stored in read_record(newest.path).manifest.files:
        data = (three / (newest.name + stored.suffix)).read_bytes()
        with scratch.open("w+b", buffering=0) as file:
            file.write(data)
            # The trainer state is mostly random state, so a stride covers it.
            for offset in [*range(0, len(data), 1 if stored.role == "model" else 17), len(data) - 1]:
                os.pwrite(file.fileno(), bytes([data[offset] ^ 1 << offset % 8]), offset)
                with pytest.raises(th.DamageError):
                    check(file, "file", stored.digest)
                os.pwrite(file.fileno(), data[offset : offset + 1], offset)
            check(file, "file", stored.digest)


@pytest.mark.parametrize("processor", ["safetensors", "sharded"])
def test_damage_to_any_file_of_other_processors_is_detected(tmp_path, processor):
    Stamped(tmp_path / "whole", processor, keep_last=2).live("new", "new")
    for number, name in enumerate(name for name in files_below(str(tmp_path / "whole")) if name.startswith("epoch_2")):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(number))
        HARMS["flipped bit" if (folder / name).stat().st_size else "grown"](folder / name)
        assert resume_and_check(folder, processor, damaged="epoch_2") == 1
        assert len(list(folder.glob(f"damaged/*/{name}"))) == 1


def test_when_all_are_damaged_nothing_moves_and_no_fresh_start_is_made(three):
    flip_bit(three / "epoch_2.json")
    flip_bit(three / "epoch_3.pth")
    before = contents(three)
    with pytest.raises(th.DamageError, match=r"(?s)Every checkpoint.*epoch_2.json.*epoch_3.pth"):
        Stamped(three).live()
    assert contents(three) == before


def test_pair_whose_manifest_was_deleted_is_left_alone(three, caplog):
    (three / "epoch_3.json").unlink()
    pair = {path: path.read_bytes() for path in three.glob("epoch_3*")}
    assert Stamped(three).live("new", "again").number == 4
    assert "no manifest, and are left alone: epoch_3" in caplog.text
    assert names(three) == ["epoch_3-1"]
    assert th.list_checkpoints(three)[0].metrics == {"number": 3}
    assert {path: path.read_bytes() for path in pair} == pair


def test_folder_whose_only_manifest_was_deleted_is_refused(tmp_path):
    Stamped(tmp_path).live("new")
    (tmp_path / "epoch_1.json").unlink()
    with pytest.raises(th.UsageError, match="resume_from"):
        Stamped(tmp_path).live()


@pytest.mark.parametrize("processor", ["plain", "sharded"])
def test_damaged_best_loses_its_crown_at_the_next_start(tmp_path, processor):
    def train(epochs):
        hooks = [th.CheckpointHook(keep_last=1), th.BestCheckpointHook("score")]
        return Job(tmp_path).train(epochs, hooks, [0.9, 0.1, 0.5, 0.2], processor=PROCESSORS[processor]())

    train(2)
    best = th.list_checkpoints(tmp_path)[0]
    flip_bit(tmp_path / (best.name + read_record(best.path).manifest.files[0].suffix))
    train(4)
    assert names(tmp_path) == ["epoch_3", "epoch_4"]
    assert "epoch_1.json" in set_aside(tmp_path)
    assert outputs.output_source(str(tmp_path / "output_best")) == "epoch_3"


def test_restoring_a_best_that_was_damaged_during_the_run_says_so(tmp_path):
    job, hooks = Job(tmp_path), [th.CheckpointHook(), th.BestCheckpointHook("score", restore_best=True)]
    with pytest.raises(th.DamageError, match="best weights by score.*epoch_1.pth"), job.open(hooks) as run:
        run.epoch_end({"score": 1})
        run.epoch_end({"score": 0})
        flip_bit(tmp_path / "epoch_1.pth")
    assert names(tmp_path) == ["epoch_1", "epoch_2"]


def test_damaged_replacement_does_not_displace_the_checkpoint_that_has_the_name(tmp_path):
    Stamped(tmp_path).live("new")
    for suffix in FILES:
        shutil.copy(tmp_path / f"epoch_1{suffix}", tmp_path / f"epoch_1.replacement{suffix}")
    flip_bit(tmp_path / "epoch_1.replacement.pth")
    assert resume_and_check(tmp_path, "plain", damaged="epoch_1.replacement") == 1
    assert "epoch_1.replacement.pth" in set_aside(tmp_path)


def test_manifest_damaged_during_the_run_is_not_saved_over(tmp_path):
    job = Stamped(tmp_path, keep_last=None)
    with job.run:
        job.save()
        flip_bit(tmp_path / "epoch_1.json")
        job.save(again=True)
    assert names(tmp_path) == ["epoch_1-1"]
    assert len(scan(str(tmp_path)).damaged) == 1


def test_kill_between_the_two_files_resumes_the_epoch_before_and_says_why(tmp_path, caplog):
    torn, hooks = tmp_path / "torn", lambda: [th.CheckpointHook(keep_last=2)]

    class Photographed(th.CheckpointProcessor):
        def save_trainer_state(self, trainer_state, file):
            if job.run.progress.epoch == 3:
                while not (job.directory / "epoch_3.pth").exists():
                    threading.Event().wait(0.01)
                shutil.copytree(job.directory, torn)
            super().save_trainer_state(trainer_state, file)

    job = Job(tmp_path / "unbroken")
    job.train(3, hooks(), processor=Photographed(), background=False)
    assert (torn / "epoch_3.pth").exists() and names(torn) == ["epoch_1", "epoch_2"]
    resumed = Job(torn).train(3, hooks())
    assert resumed.run.resumed_from == str(torn / "epoch_2")
    assert "epoch_3, whose save or removal was interrupted" in caplog.text
    assert names(torn) == ["epoch_2", "epoch_3"]
    assert_same(resumed.weights, job.weights)


@pytest.mark.parametrize("processor", ["plain", "safetensors"])
def test_saving_renamed_weights_to_the_same_path_spares_memory_and_the_export(tmp_path, processor):
    saver, model = PROCESSORS[processor](), torch.nn.ModuleDict({"old": torch.nn.Linear(64, 64)})
    original = {name: value.clone() for name, value in model.state_dict().items()}
    saver.link(saver.save_checkpoints(th.TrainingState(model), tmp_path / "model"), tmp_path / "export")
    exported, loaded = contents(tmp_path / "export"), th.load_weights(tmp_path / "model")
    renamed = torch.nn.ModuleDict({"new": torch.nn.Linear(64, 64)})
    renamed.load_state_dict({name.replace("old", "new"): value + 1 for name, value in loaded.items()})
    saver.save_checkpoints(th.TrainingState(renamed), tmp_path / "model")
    assert_same(dict(loaded), original)
    assert contents(tmp_path / "export") == exported
    assert_same(dict(th.load_weights(tmp_path / "model")), dict(renamed.state_dict()))


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("processor", PROCESSORS)
def test_divergence_never_displaces_the_newest_finite_checkpoint(tmp_path, caplog, processor, bad):
    job = Stamped(tmp_path, processor, background=True)
    with job.run:
        job.save()
        job.save()
        job.model.bias.data[0] = bad
        for _ in range(3):
            job.run.epoch_end()
    assert names(tmp_path) == ["epoch_2", "epoch_5"]
    job = Stamped(tmp_path, processor)
    with job.run:
        assert "NaN or Inf" in caplog.text and "--to epoch_2" in caplog.text
        job.save()
    assert names(tmp_path) == ["epoch_6"]


def test_finiteness_is_checked_off_the_training_thread(tmp_path, monkeypatch):
    threads = []
    monkeypatch.setattr("trainhooks.layouts.pair.is_finite", lambda *_: not threads.append(threading.current_thread()))
    Stamped(tmp_path, background=True).live("new")
    assert threads and threading.main_thread() not in threads
