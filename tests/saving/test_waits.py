"""What a preemption or an error does about the save in flight."""

import threading
import time

import pytest

import trainhooks as th
from tests.saving.slow import Stuck, Trickling
from tests.training import Job, StopAt, assert_same, names
from trainhooks import storage
from trainhooks.run import opening
from trainhooks.saving import flight, saver
from trainhooks.saving.mirror import mirror


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(flight, "_BEFORE_ABANDONING", 0.05)
    monkeypatch.setattr(flight, "_TO_STOP", 0.1)
    monkeypatch.setattr(saver, "_LAST_PATIENCE", 0.3)


@pytest.mark.parametrize(
    ("slow", "stop", "rules"),
    [("iter_2", 3, {"every_steps": 2}), ("epoch_1", 4, {"every_epochs": 1, "keep_last": 2})],
)
def test_a_slow_save_gives_way_to_a_preemption_and_leaves_nothing(tmp_path, slow, stop, rules):
    folder = tmp_path / "run"
    job = Job(folder).train(2, [th.CheckpointHook(**rules), StopAt(stop)], processor=Trickling(slow, 100))
    assert (job.exit_code, names(folder)) == (75, [f"iter_{stop}"])
    assert [path.name for path in folder.iterdir() if slow in path.name] == []
    assert_same(Job(folder).train(2).weights, Job(tmp_path / "unbroken").train(2).weights)


@pytest.mark.parametrize(
    "hooks",
    [
        lambda: [th.BestCheckpointHook("score")],
        lambda: [th.CheckpointHook(every_epochs=1)],
        lambda: [th.CheckpointHook(every_epochs=1, keep_last=1, keep_every_epochs=1)],
    ],
    ids=["best", "no limit", "kept for good"],
)
def test_a_save_that_nothing_would_make_again_is_waited_for(tmp_path, hooks):
    Job(tmp_path).train(2, [*hooks(), StopAt(4)], scores=[1, 0], processor=Trickling("epoch_1", 0.5))
    assert names(tmp_path) == ["epoch_1", "iter_4"]


def test_a_stuck_save_does_not_hide_the_jobs_error_and_keeps_the_folder_locked(tmp_path, caplog):
    processor = Stuck()
    with pytest.raises(ZeroDivisionError), Job(tmp_path).open([], processor=processor) as run:
        run.save()
        raise ZeroDivisionError("the job's own")
    assert "before raising ZeroDivisionError: the job's own" in caplog.text
    assert "nothing has been written" in caplog.text
    assert storage.is_locked(str(tmp_path))
    processor.wake.set()
    while storage.is_locked(str(tmp_path)):
        time.sleep(0.01)
    assert names(tmp_path) == []


def test_a_save_that_is_stuck_in_its_tidying_does_not_hold_up_the_mirrors_end(tmp_path, monkeypatch, caplog):
    class StuckLink(Stuck):
        save_model_state = th.CheckpointProcessor.save_model_state

        def link(self, checkpoint, folder):
            self.is_linking.set()
            self.wake.wait(20)

    monkeypatch.setattr(opening, "_LAST_WORDS_SECONDS", 0.1)
    monkeypatch.setattr(mirror, "_TO_STOP", 0.1)
    processor, folder = StuckLink(), tmp_path / "run"
    processor.is_linking = threading.Event()
    with pytest.raises(ZeroDivisionError), Job(folder).open([], processor=processor, mirror=tmp_path / "safe") as run:
        run.save()
        processor.is_linking.wait(60)
        raise ZeroDivisionError
    processor.wake.set()
    assert "The wait for it was given up" in caplog.text
    while storage.is_locked(str(folder)):
        time.sleep(0.01)


def test_a_slow_save_lands_before_the_jobs_error_is_raised(tmp_path):
    with pytest.raises(ZeroDivisionError), Job(tmp_path).open([], processor=Trickling("iter_0", 1)) as run:
        run.save()
        raise ZeroDivisionError
    assert names(tmp_path) == ["iter_0"]
