"""A run with a mirror on another local path. tests/remote has the same on S3."""

import contextlib
import errno
import json
import logging
import shutil
import threading
import time
from pathlib import Path

import pytest
import torch

import trainhooks as th
from tests.training import Job, StopAt, alarms, assert_same, contents, flip_bit, names
from trainhooks import storage, tools
from trainhooks.hooks.probe import Plan, Probe
from trainhooks.saving.mirror import mirror as mirroring

SCORES = [1, 5, 2, 3]


def hooks(*more):
    return [th.CheckpointHook(every_steps=2, every_epochs=1, keep_last=2), th.BestCheckpointHook("score"), *more]


@pytest.fixture
def safe(tmp_path):
    return tmp_path / "safe"


@pytest.fixture
def train(tmp_path, safe):
    def train(machine, *more, epochs=4, **arguments):
        return Job(tmp_path / machine).train(epochs, hooks(*more), SCORES, **{"mirror": safe, **arguments})

    return train


@pytest.fixture
def unbroken(train):
    return train("unbroken", mirror=None)


class Gate:
    """Stands in front of every write to the mirror. ``fault`` is given the file's name, and may wait or raise."""

    def __init__(self, monkeypatch, safe):
        self.fault, self.written, write = None, [], storage.files.write

        def guarded(path, produce, cancelled=None):
            if path.startswith(str(safe)):
                if self.fault is not None:
                    self.fault(Path(path).name, cancelled)
                self.written.append(Path(path).name)
            return write(path, produce, cancelled)

        for module in (storage, storage.files):
            monkeypatch.setattr(module, "write", guarded)

    def down(self, name=None, cancelled=None):
        raise th.StorageError(errno.EIO, "The mirror is unplugged.")


@pytest.fixture
def gate(monkeypatch, safe):
    monkeypatch.setattr(mirroring, "_RETRY_SECONDS", 0.01)
    monkeypatch.setattr(mirroring, "_GLANCE", 0.01)
    return Gate(monkeypatch, safe)


class At(th.Hook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, context):
        if context.step == self.step:
            self.action()


def assert_as_unbroken(job, safe, unbroken):
    assert_same(job.weights, unbroken.weights)
    for folder in (job.directory, safe):
        assert tools.history(folder) == tools.history(unbroken.directory)
        for name in ("output", "output_best"):
            assert_same(*(torch.load(it / name / "pytorch_model.bin") for it in (folder, unbroken.directory)))


def test_at_the_end_the_mirror_is_a_copy_of_the_folder(train, safe, caplog):
    job = train("a")
    assert contents(safe) == contents(job.directory)
    assert names(safe) == ["epoch_2", "iter_10", "epoch_4"]
    assert tools.status(safe).state == "finished"
    assert alarms(caplog) == []


def test_a_new_machine_at_every_launch_ends_with_the_same_bits_outputs_and_history(train, safe, unbroken, caplog):
    ids = {train(f"machine{step}", StopAt(step)).run.id for step in (1, 3, 6, 7, 11)}
    job = train("last", th.LoadCheckpointHook(resume="must"))
    assert ids == {job.run.id} and job.run.resumed_own
    assert_as_unbroken(job, safe, unbroken)
    assert alarms(caplog) == []


@pytest.mark.parametrize("writes", range(3, 60, 4))
def test_the_machine_may_be_lost_at_any_point_of_a_copy(train, safe, gate, unbroken, writes, caplog):
    gate.fault = lambda name, cancelled: len(gate.written) >= writes and gate.down()
    for stop in (4, 8):
        with contextlib.suppress(th.StorageError):
            train("lost", StopAt(stop))
    gate.fault = None
    caplog.clear()
    assert_as_unbroken(train("new"), safe, unbroken)
    assert [message for message in alarms(caplog) if not message.startswith("Cleared what was left")] == []


def test_check_resume_keeps_away_from_the_real_mirror(tmp_path, train, safe):
    (tmp_path / "traces").mkdir()
    assert train("a", Probe(Plan(str(tmp_path / "traces"), str(tmp_path / "a")))).exit_code == 0
    assert not safe.exists()


def test_an_old_disk_gives_way_to_the_mirror(train, safe, unbroken):
    train("a", StopAt(2))
    train("b", StopAt(8))
    job = train("a")
    assert job.run.resumed_from.endswith("a/iter_8")
    assert_as_unbroken(job, safe, unbroken)


def test_a_slow_mirror_holds_up_nothing_and_skips_to_the_newest_but_never_the_best(tmp_path, safe, gate):
    begun, opened = threading.Event(), threading.Event()
    gate.fault = lambda name, cancelled: name.endswith(".pth") and (begun.set() or opened.wait(60))
    more = [th.CheckpointHook(every_steps=1), th.BestCheckpointHook("score")]
    more += [At(2, lambda: begun.wait(60)), At(12, opened.set)]
    Job(tmp_path / "a").train(4, more, SCORES, mirror=safe)
    assert {"epoch_2", "epoch_4"} <= set(names(safe))
    assert not {f"iter_{step}" for step in range(4, 10)} & set(names(safe))
    assert gate.written.index("epoch_2.json") < gate.written.index("epoch_4.json")


def test_a_checkpoint_is_not_pruned_from_under_its_copy(tmp_path, safe, gate):
    begun, opened = threading.Event(), threading.Event()
    gate.fault = lambda name, cancelled: name == "iter_1.pth" and (begun.set() or opened.wait(60))
    more = [th.CheckpointHook(every_steps=1, keep_last=1), At(2, lambda: begun.wait(60)), At(5, opened.set)]
    job = Job(tmp_path / "a").train(3, more, mirror=safe)
    assert "iter_1_trainer_state.pth" in gate.written
    assert names(safe) == names(job.directory) == ["epoch_3"]


def test_a_preemption_abandons_a_slow_copy_and_waits_for_its_own(train, safe, gate):
    begun = threading.Event()
    gate.fault = lambda name, cancelled: name == "iter_2.pth" and (begun.set() or cancelled.wait(60))
    job = Job(safe.with_name("a")).train(
        1, [th.CheckpointHook(every_steps=2), At(3, lambda: begun.wait(60)), StopAt(3)], mirror=safe
    )
    assert (job.exit_code, names(safe)) == (75, ["iter_3"])
    assert not list(safe.glob("*iter_2*"))


def test_with_the_mirror_down_training_goes_on_and_it_catches_up(train, safe, gate, unbroken, caplog):
    def mend():
        while "Training goes on" not in caplog.text:
            threading.Event().wait(0.01)
        gate.fault = None

    job = train("a", At(1, lambda: setattr(gate, "fault", gate.down)), At(10, mend))
    assert_as_unbroken(job, safe, unbroken)
    assert [message[:10] for message in alarms(caplog)] == ["The mirror"] * 2
    assert "unplugged" in alarms(caplog)[0] and "up to date again" in alarms(caplog)[1]


def test_a_run_that_ends_with_the_mirror_down_says_so_and_the_same_command_mends_it(train, safe, gate, unbroken):
    with pytest.raises(th.StorageError, match="its mirror .* is not up to date.*unplugged"):
        train("a", At(1, lambda: setattr(gate, "fault", gate.down)))
    gate.fault = None
    assert_as_unbroken(train("a"), safe, unbroken)


def test_a_preemption_with_the_mirror_down_still_exits_with_75(train, gate, caplog):
    assert train("a", At(1, lambda: setattr(gate, "fault", gate.down)), StopAt(3)).exit_code == 75
    assert any(item.levelno == logging.ERROR and "is not up to date" in item.message for item in caplog.records)


def test_an_empty_disk_does_not_start_afresh_while_the_mirror_is_down(train, gate):
    train("a", StopAt(2))
    gate.fault = gate.down
    with pytest.raises(th.StorageError, match="nobody can tell whether the run has begun"):
        train("b")
    assert train("a", StopAt(4)).run.resumed_from.endswith("iter_2")


@pytest.mark.parametrize(("on_a", "on_b"), [(9, 5), (5, 9)])
def test_of_two_launches_that_knew_nothing_of_each_other_the_further_stands(train, safe, gate, unbroken, on_a, on_b):
    train("a", StopAt(2))
    gate.fault = gate.down
    train("a", StopAt(on_a))
    gate.fault = None
    train("b", StopAt(on_b))
    job = train("a")
    assert job.run.resumed_from.endswith("iter_9")
    assert_as_unbroken(job, safe, unbroken)


def test_a_mirror_that_comes_back_with_another_launch_is_left_alone(train, safe, gate, unbroken):
    train("a", StopAt(2))
    train("b", StopAt(9))
    before, gate.fault = contents(safe), gate.down
    with pytest.raises(th.TrainhooksError, match="knows nothing of"):
        train("a", At(3, lambda: setattr(gate, "fault", None)))
    assert contents(safe) == before
    assert_as_unbroken(train("a"), safe, unbroken)


@pytest.mark.parametrize("file", ["iter_8.pth", "iter_8.json", "epoch_2.pth"])
def test_damage_on_the_disk_is_made_good_from_the_mirror(train, safe, unbroken, file):
    flip_bit(train("a", StopAt(8)).directory / file)
    job = train("a")
    assert job.run.resumed_from.endswith("iter_8")
    assert list((job.directory / "damaged").glob(f"*/{file}"))
    assert_as_unbroken(job, safe, unbroken)


@pytest.mark.parametrize("file", ["iter_8_trainer_state.pth", "iter_8.json"])
def test_damage_in_the_mirror_is_never_loaded(train, safe, unbroken, file):
    train("a", StopAt(8))
    flip_bit(safe / file)
    job = train("b")
    assert job.run.resumed_from.endswith("epoch_2")
    assert list((safe / "damaged").glob(f"*/{file}"))
    assert_as_unbroken(job, safe, unbroken)


def test_a_mirror_that_is_all_damaged_is_no_fresh_start(train, safe):
    train("a", StopAt(1))
    flip_bit(safe / "iter_1.pth")
    before = contents(safe)
    with pytest.raises(th.DamageError, match="Every checkpoint in .*safe is damaged"):
        train("b")
    assert contents(safe) == before


@pytest.mark.parametrize(("asked_of", "machines"), [("a", "ab"), ("safe", "ab"), ("safe", "ba"), ("safe", "bc")])
def test_a_rollback_holds_on_every_machine(tmp_path, train, safe, asked_of, machines):
    train("reference", StopAt(8), mirror=None)
    tools.rollback(tmp_path / "reference", "epoch_2", skip_batches=1)
    train("a", StopAt(8))
    tools.rollback(tmp_path / asked_of, "epoch_2", skip_batches=1)
    assert train(machines[0], StopAt(7)).run.resumed_from.endswith("epoch_2")
    job = train(machines[1])
    assert job.run.resumed_from.endswith("iter_7")
    assert_as_unbroken(job, safe, train("reference", mirror=None))


class Unloadable(th.CheckpointProcessor):
    def load_checkpoints(self, *arguments, **options):
        raise MemoryError


@pytest.mark.parametrize("asked_of", ["a", "safe"])
def test_a_rollback_outlasts_a_launch_that_cannot_load(tmp_path, train, asked_of):
    train("a", StopAt(8))
    tools.rollback(tmp_path / asked_of, "epoch_2", skip_batches=1)
    with pytest.raises(MemoryError):
        train("a", processor=Unloadable())
    assert train("a", StopAt(7)).run.resumed_from.endswith("epoch_2")


@pytest.mark.parametrize(("asked_of", "on_a", "on_b"), [("a", 7, 10), ("safe", 10, 7)])
def test_a_launch_that_rolled_back_stands_against_a_further_one(tmp_path, train, asked_of, on_a, on_b):
    train("a", StopAt(8))
    tools.rollback(tmp_path / asked_of, "epoch_2", skip_batches=1)
    train("a", StopAt(on_a), mirror=None)
    train("b", StopAt(on_b))
    assert train("a", StopAt(11)).run.resumed_from.endswith("iter_7")


def test_the_rollback_of_a_deleted_run_costs_the_mirrors_run_nothing(tmp_path, train):
    train("a", StopAt(8), mirror=None)
    tools.rollback(tmp_path / "a", "epoch_2", skip_batches=1)
    train("a", StopAt(7), mirror=None)
    for path in [*tmp_path.glob("a/epoch_*"), *tmp_path.glob("a/iter_*")]:
        path.unlink()
    train("b", StopAt(4))
    assert train("a", StopAt(5)).run.resumed_from.endswith("iter_4")


@pytest.mark.parametrize(("second", "is_down", "third"), [("a", False, "b"), ("b", False, "a"), ("a", True, "a")])
def test_a_fork_that_changed_its_parent_keeps_no_best_of_the_first(tmp_path, train, safe, second, is_down, third):
    def fork(machine, parent, epochs, scores, **arguments):
        start = th.LoadCheckpointHook(resume_from=tmp_path / parent)
        return Job(tmp_path / machine).train(epochs, hooks(start), scores, **{"mirror": safe, **arguments})

    train("strong", epochs=2, mirror=None)
    train("weak", epochs=1, mirror=None)
    with pytest.raises(IndexError):
        start = th.LoadCheckpointHook(resume_from=tmp_path / "strong")
        Job(tmp_path / "a").train(3, [th.BestCheckpointHook("score"), start], [0], mirror=safe)
    assert names(safe) == ["inherited_epoch_2"]
    fork(second, "weak", 2, [1, 2, 3], mirror=None if is_down else safe)
    for folder in (fork(third, "weak", 3, [1, 2, 3]).directory, safe):
        assert json.loads((folder / "output_best/eval_result.json").read_text()) == {"score": 3}


@pytest.mark.parametrize("processor", [th.ShardedProcessor, th.SafetensorsProcessor])
def test_other_layouts_and_a_finished_run_on_a_new_machine(train, safe, processor):
    train("a", StopAt(5), processor=processor())
    job = train("b", processor=processor())
    outputs = contents(safe / "output"), contents(safe / "output_best")
    assert outputs == (contents(job.directory / "output"), contents(job.directory / "output_best"))
    assert_same(dict(th.weights.load_weights(safe / "output")), job.weights)
    assert_same(train("c", processor=processor()).weights, job.weights)
    assert (contents(safe / "output"), contents(safe / "output_best")) == outputs


def test_a_mirror_that_has_a_rollback_and_lost_its_checkpoints_is_no_fresh_start(tmp_path, train, safe):
    train("a", StopAt(8))
    tools.rollback(tmp_path / "a", "epoch_2", skip_batches=1)
    train("a", StopAt(7))
    for path in [*safe.glob("epoch_*"), *safe.glob("iter_*")]:
        path.unlink()
    with pytest.raises(th.UsageError, match="would not leave out the same batches"):
        train("b")


def test_two_runs_share_no_mirror(train, safe):
    train("a", StopAt(2))
    train("other", StopAt(4), mirror=None)
    before = contents(safe)
    with pytest.raises(th.UsageError, match="hold different runs"):
        train("other")
    assert contents(safe) == before


def test_the_only_copy_of_an_earlier_runs_weights_is_kept(train, safe):
    weights = train("a").weights
    for path in [*safe.glob("epoch_*"), *safe.glob("iter_*")]:
        path.unlink()
    shutil.rmtree(safe / "journal")
    train("b", epochs=1)
    assert_same(dict(torch.load(next(safe.glob("set_aside/output-*/output/*.bin")))), weights)


def test_must_resume_names_both_places(train):
    with pytest.raises(th.UsageError, match="or from its mirror .*safe, and there is no such folder"):
        train("a", th.LoadCheckpointHook(resume="must"))


@pytest.mark.parametrize(
    ("directory", "mirror", "message"),
    [
        ("a", "a/", "outside each other"),
        ("a", "a/b", "outside each"),
        ("a", True, "must be the path"),
        ("a", "", "path"),
    ],
)
def test_a_mirror_that_cannot_be_one_is_refused_at_once(tmp_path, monkeypatch, directory, mirror, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(th.UsageError, match=message):
        Job(directory).open(mirror=mirror)


def test_what_the_mirror_has_lost_is_copied_again_at_the_end(tmp_path, safe, caplog):
    hooks = [th.CheckpointHook(keep_last=1), th.BestCheckpointHook("score")]
    with th.Run(tmp_path / "disk", model=torch.nn.Linear(2, 2), hooks=hooks, mirror=safe) as run:
        for epoch in run.epochs(2):
            run.epoch_end({"score": -epoch})
            run.wait()
        deadline = time.monotonic() + 30
        while not (safe / "epoch_2.json").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        for path in safe.glob("epoch_1*"):
            path.unlink()
    assert [item.name for item in th.list_checkpoints(safe)] == ["epoch_1", "epoch_2"]
    assert "has lost epoch_1" in caplog.text


def test_a_mirror_that_refuses_a_fresh_start_is_named(train):
    train("first", epochs=1)
    with pytest.raises(th.UsageError, match="or its mirror .*safe already holds .* and a new mirror"):
        train("second", th.LoadCheckpointHook(resume=False))
