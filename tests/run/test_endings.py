"""However a run's block ends, a save that was asked for lands, unsaved work is spoken of, and memory is let go."""

import gc
import sys
import time
import weakref

import pytest

import trainhooks as th
from tests.training import Job, StopAt, assert_same, names


class Slow(th.CheckpointProcessor):
    """A save is still in flight when the test's next line runs."""

    def __init__(self, fails_at=None):
        super().__init__()
        self.fails_at = fails_at

    def save_checkpoints(self, state, prefix):
        time.sleep(0.3)
        if prefix.endswith(str(self.fails_at)):
            raise ConnectionError("the upload failed")
        return super().save_checkpoints(state, prefix)


class Upload(th.Hook):
    def after_save(self, context, checkpoint):
        raise ConnectionError(f"{checkpoint.name} was not uploaded")


@pytest.mark.parametrize("second", [StopAt(2), th.CheckpointHook(None, every_steps=2)], ids=["stop", "periodic"])
def test_hooks_error_over_an_earlier_save_does_not_drop_the_next(tmp_path, second):
    job = Job(tmp_path)
    with pytest.raises(ConnectionError, match="iter_1 was not"), job.open([Upload(), second], processor=Slow()) as run:
        run.step_end()
        run.save()
        run.step_end()
    assert names(tmp_path) == ["iter_1", "iter_2"]


def test_earlier_saves_failure_does_not_drop_the_preemptions(tmp_path):
    with pytest.raises(ConnectionError), Job(tmp_path).open([StopAt(2)], processor=Slow("iter_1")) as run:
        run.step_end()
        run.save()
        run.step_end()
    assert names(tmp_path) == ["iter_2"]


def test_first_ctrl_c_waits_for_the_save_in_flight(tmp_path):
    with pytest.raises(KeyboardInterrupt), Job(tmp_path).open([], processor=Slow()) as run:
        run.save()
        raise KeyboardInterrupt
    assert names(tmp_path) == ["iter_0"]


@pytest.mark.parametrize("saved", [False, True])
def test_exit_in_the_loop_says_when_work_is_lost(tmp_path, caplog, saved):
    with pytest.raises(SystemExit), Job(tmp_path).open() as run:
        run.step_end()
        if saved:
            run.save()
        sys.exit(0)
    assert ("is not saved" in caplog.text) != saved


@pytest.mark.parametrize("processor", [th.CheckpointProcessor, th.SafetensorsProcessor])
@pytest.mark.parametrize("resumed", [False, True])
def test_dropped_job_is_freed_without_a_garbage_collection(tmp_path, processor, resumed):
    Job(tmp_path if resumed else tmp_path / "warm").train(2, [StopAt(4)], processor=processor())
    gc.disable()
    try:
        hooks = [th.CheckpointHook(), th.BestCheckpointHook("score", restore_best=True), th.PreemptionHook()]
        job = Job(tmp_path).train(3, hooks, scores=[1, 3, 2], processor=processor())
        held = [weakref.ref(item) for item in (job.model.head.weight, job.optimizer, job.loader)]
        del job, hooks
        assert [item() for item in held] == [None] * 3
    finally:
        gc.enable()


class Loads(th.Hook):
    def __init__(self, name, **options):
        self.name, self.options = name, options

    def after_step(self, context):
        if context.progress.step == 8:
            th.CheckpointProcessor().load_checkpoints(f"{context.directory}/{self.name}", context.state, **self.options)


@pytest.mark.parametrize("name", ["epoch_1", "epoch_2"])
def test_going_back_within_an_open_run_is_refused_and_changes_nothing(tmp_path, name):
    job = Job(tmp_path / "run")
    with pytest.raises(th.UsageError, match="open Run cannot load"):
        job.train(3, [th.CheckpointHook(), Loads(name)], background=False)
    expected = Job(tmp_path / "straight").train(3, [StopAt(8)])
    assert_same((job.weights, job.optimizer.state_dict()), (expected.weights, expected.optimizer.state_dict()))


def test_older_weights_may_be_loaded_into_an_open_run(tmp_path):
    hooks = [th.CheckpointHook(), Loads("epoch_1", load_all_state=False), StopAt(8)]
    Job(tmp_path).train(3, hooks, background=False)
    assert_same(th.load_weights(tmp_path / "iter_8"), th.load_weights(tmp_path / "epoch_1"))


def test_older_checkpoint_is_refused_between_passes_too(tmp_path):
    hook = th.Hook()
    hook.before_run = lambda context: setattr(hook, "state", context.state)
    Job(tmp_path).train(2)
    with Job(tmp_path).open([hook]) as run:
        with pytest.raises(th.UsageError, match="open Run cannot load"):
            th.CheckpointProcessor().load_checkpoints(tmp_path / "epoch_1", hook.state)
        th.CheckpointProcessor().load_checkpoints(tmp_path / "epoch_2", hook.state)
        assert run.progress.epoch == 2


class Told(th.Hook):
    def __init__(self):
        self.saves = []

    def after_save(self, context, checkpoint):
        self.saves.append((checkpoint.name, checkpoint.is_pinned))
        if not checkpoint.is_pinned:
            context.request_save(keep=True)


def test_save_that_the_last_after_save_asks_for_is_made(tmp_path):
    with Job(tmp_path).open([th.CheckpointHook(), told := Told()]) as run:
        run.step_end()
    assert told.saves == [("iter_1", False), ("iter_1", True)]


def test_committed_save_is_announced_even_if_the_policy_then_fails(tmp_path):
    with pytest.raises(ZeroDivisionError):
        Job(tmp_path).train(1, [th.CheckpointHook(retention=lambda _: 1 / 0), told := Told()])
    assert told.saves == [("epoch_1", False)]
