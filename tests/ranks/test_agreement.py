"""One rank alone has the metric, the signal or the fault, and all take the same path."""

import errno
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import trainhooks as th
from tests.ranks.jobs import Gathered, Replicated, Seen, Sharded, from_all
from tests.training import StopAt, assert_same, flip_bit, names
from trainhooks import storage
from trainhooks.ranks import contact

pytestmark = pytest.mark.ranks(2)
both_layouts = pytest.mark.parametrize("kind", [Replicated, Sharded])


def fill_disk(monkeypatch, name):
    write = storage.write

    def failing(path, produce, *rest):
        def until_full(file):
            file.write(b"some")
            raise OSError(errno.ENOSPC, "No space left on device")

        return write(path, until_full if name in path else produce, *rest)

    monkeypatch.setattr(storage, "write", failing)


class At(th.Hook):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def after_step(self, context):
        if context.progress.step == self.step:
            self.action(context)


@pytest.mark.parametrize(("kind", "faulty"), [(Replicated, 0), (Sharded, 0), (Sharded, 1)])
def test_a_failed_write_raises_on_all_and_prunes_nothing(folder, rank, kind, faulty, background, monkeypatch, caplog):
    if rank == faulty:
        fill_disk(monkeypatch, "epoch_2")
    with pytest.raises(th.StorageError, match="No space") as raised:
        kind(folder).train(3, [th.CheckpointHook(keep_last=1)], background=background)
    dist.barrier()
    assert raised.value.errno == errno.ENOSPC
    assert names(folder) == ["epoch_1"]
    assert not list(folder.glob("*epoch_2*"))
    assert f"Saved {folder}/epoch_2" not in caplog.text


@both_layouts
def test_a_tolerated_failure_is_tolerated_by_all(folder, rank, kind, background, monkeypatch):
    if rank == (kind is Sharded):
        fill_disk(monkeypatch, "epoch_1")
    kind(folder).train(2, [th.CheckpointHook(max_failed_saves=1)], background=background)
    assert names(folder) == ["epoch_2"]


@both_layouts
@pytest.mark.parametrize("when", ["before", "after"])
def test_an_override_that_fails_on_one_rank_is_known_to_all(folder, rank, kind, when, background):
    class UploadError(th.StorageError):
        pass

    class Uploading(kind.processor):
        def save_checkpoints(self, state, prefix):
            fails = rank == 1 and prefix.endswith("epoch_1")
            if fails and when == "before":
                raise UploadError(errno.EIO, "no upload")
            checkpoint = super().save_checkpoints(state, prefix)
            if fails:
                raise UploadError(errno.EIO, "no upload")
            return checkpoint

    kind(folder).train(2, [th.CheckpointHook(max_failed_saves=1)], processor=Uploading(), background=background)
    assert names(folder)[-1] == "epoch_2"


@both_layouts
def test_a_name_that_is_taken_is_passed_over_by_all(folder, rank, kind):
    def take(_):
        (folder / "epoch_1.json").write_text("[]")

    kind(folder).train(1, [th.CheckpointHook(), At(1 if rank == 0 else None, take)])
    assert (folder / "epoch_1-1.json").exists()


def test_random_state_that_one_rank_cannot_take_names_it_and_changes_nothing(folder, rank, monkeypatch):
    Replicated(folder).train(1)
    job, set_state = Replicated(folder), torch.set_rng_state
    before, own = job.everything, torch.get_rng_state()

    def picky(state):
        if not torch.equal(state, own):
            raise RuntimeError("another generator")
        set_state(state)

    if rank == 1:
        monkeypatch.setattr(torch, "set_rng_state", picky)
    with pytest.raises(th.MismatchError, match="On rank 1: .*random state" if rank == 0 else "random state"):
        job.train(2)
    assert_same(job.everything, before)


def test_what_one_rank_could_not_restore_is_in_the_log(folder, rank, caplog):
    Replicated(folder).train(1)
    own = {"seen": Seen(), **({"extra": Seen()} if rank == 1 else {})}
    Replicated(folder).train(1, [th.LoadCheckpointHook(strict=False)], per_rank_components=own)
    assert ("on ranks [1], the checkpoint lacks per_rank_components['extra']" in caplog.text) == (rank == 0)


@pytest.mark.parametrize(
    ("kind", "file"),
    [(Replicated, "epoch_2_trainer_state.pth"), (Sharded, "epoch_2_trainer_state.distcp/__1_0.distcp")],
)
def test_all_ranks_fall_back_from_a_damaged_checkpoint(folder, rank, kind, file):
    expected = kind(folder).train(2).everything
    if rank == 0:
        flip_bit(folder / file)
    dist.barrier()
    resumed = kind(folder).train(2)
    assert resumed.run.resumed_from.endswith("epoch_1")
    assert_same(resumed.everything, expected)


@pytest.mark.parametrize(
    ("scores", "best"),
    [
        (([1, 3, 2], [3, 1, 5]), "epoch_2"),
        (([1, 3, 2], [{}, {}, {}]), "epoch_2"),
        (([{}, {}, {}], [3, 1, 2]), "epoch_1"),
    ],
    ids=["different", "first_only", "second_only"],
)
def test_the_best_is_one_decision(folder, rank, scores, best):
    job = Replicated(folder).train(3, [th.BestCheckpointHook("score", restore_best=True)], scores[rank])
    assert best in names(folder)
    assert_same(job.weights, dict(th.load_weights(folder / best)))


@both_layouts
def test_a_signal_to_one_rank_stops_all_at_one_step(folder, rank, kind, background):
    expected = kind(folder / "straight").train(2, []).everything
    event = At(2, lambda _: os.kill(os.getpid(), signal.SIGTERM) if rank == 1 else time.sleep(0.2))
    assert kind(folder / "run").train(2, [event, th.PreemptionHook()], background=background).exit_code == 75
    assert names(folder / "run") == ["iter_2"]
    assert_same(kind(folder / "run").train(2).everything, expected)


def test_one_ranks_deadline_stops_all(folder, rank):
    assert Replicated(folder).train(2, [th.PreemptionHook(deadline_minutes=[100, 1e-9][rank])]).exit_code == 75
    assert names(folder) == ["iter_1"]


def test_the_writers_clock_decides_for_all(folder, rank):
    hook = th.CheckpointHook(None, every_minutes=[1e-9, 100][rank], save_last=False)
    Replicated(folder).train(1, [hook], background=False)
    assert names(folder) == ["iter_1", "iter_2", "iter_3", "epoch_1"]


def test_one_rank_may_end_the_training_for_good(folder, rank):
    ending = At(4 if rank == 1 else None, lambda context: context.request_stop("converged"))
    assert Replicated(folder).train(5, [th.CheckpointHook(), ending]).run.progress.step == 4
    assert Replicated(folder).train(5).run.progress.step == 4


@pytest.mark.parametrize("kind", [Replicated, Sharded, Gathered])
def test_a_step_costs_one_collective_and_the_writer_keeps_off_the_training_group(folder, kind, monkeypatch):
    calls = []

    def count(name):
        original = getattr(dist.ProcessGroup, name)

        def counted(group, *arguments, **keywords):
            calls.append((group is dist.group.WORLD, threading.current_thread() is threading.main_thread()))
            return original(group, *arguments, **keywords)

        monkeypatch.setattr(dist.ProcessGroup, name, counted)

    job = kind(folder)
    for name in ("allreduce", "allgather", "gather", "broadcast", "barrier"):
        count(name)
    hooks = [th.CheckpointHook(every_minutes=100), th.BestCheckpointHook("score"), th.PreemptionHook()]
    with job.open(hooks) as run:
        job.step()
        run.step_end({"score": 1})
        run.wait()
        assert (False, False) in calls
        assert (True, False) not in calls
        job.step()
        calls.clear()
        run.step_end({"score": 0})
        assert calls == [(False, True)]


def test_a_save_on_one_rank_alone_is_an_error_on_all(folder, rank):
    message = "one is at save after step 0, another at block_end"
    with pytest.raises(th.TrainhooksError, match=message), Replicated(folder).open() as run:
        if rank == 0:
            run.save()


def test_a_processor_call_on_one_rank_alone_is_an_error_on_all(folder, rank):
    job = Replicated(folder)

    def save(context):
        th.CheckpointProcessor().save_checkpoints(context.state, folder / "extra")

    with pytest.raises(th.TrainhooksError, match="out of step"):
        job.train(1, [At(2 if rank == 0 else None, save)])


def test_a_long_wait_says_where(folder, rank, monkeypatch, caplog):
    monkeypatch.setattr(contact, "_PATIENCE", timedelta(milliseconds=1))

    def linger(_):
        while not (folder / "warned").exists():
            time.sleep(0.01)

    def tell(record):
        if "Rank 0 is still waiting for the others at step_end after step 2" in record.getMessage():
            (folder / "warned").touch()
        return True

    monkeypatch.setattr(contact.log, "filters", [tell])
    assert Replicated(folder).train(1, [At(2 if rank == 1 else None, linger)]).run.progress.step == 3


@both_layouts
def test_an_error_in_one_ranks_loop_frees_the_other_and_the_save_in_flight_lands(folder, rank, kind):
    def fail(_):
        raise ZeroDivisionError

    job = kind(folder)
    with pytest.raises(ZeroDivisionError if rank == 1 else th.TrainhooksError) as raised:
        job.train(1, [th.CheckpointHook(every_steps=2), At(3 if rank == 1 else None, fail)])
    # The failed rank lives on, with its traceback.
    dist.barrier()
    assert rank == 1 or "Lost contact" in str(raised.value)
    assert names(folder) == ["iter_2"]


@pytest.mark.parametrize("writers", [[], [0, 1]])
def test_exactly_one_rank_writes(folder, writers):
    class Odd(th.CheckpointProcessor):
        def should_save_on_rank(self, rank):
            return rank in writers

    with pytest.raises(th.UsageError, match="exactly one rank"):
        Replicated(folder).train(1, processor=Odd())


def test_ranks_of_one_mesh_that_hold_different_shards_are_refused_at_once(folder, rank):
    job = Sharded(folder)
    job.average.values[f"extra{rank}"] = job.model.head.bias.detach().clone()
    with pytest.raises(th.UsageError, match="only some have .*extra0"):
        job.train(1, [StopAt(1)])
    assert not folder.exists()


def test_a_users_own_error_keeps_its_class_where_all_ranks_have_it(folder):
    def initializer(model):
        raise KeyError("base")

    with pytest.raises(KeyError):
        Replicated(folder).train(1, [th.LoadCheckpointHook(model_weight_initializer=initializer)])
    assert from_all(names(folder)) == [[], []]
