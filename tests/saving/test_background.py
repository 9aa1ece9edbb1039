import contextlib
import copy
import errno
import gc
import threading
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn

import trainhooks as th
from tests.training import Job, StopAt, assert_same, names
from trainhooks.saving import memory, staging


class Held(th.CheckpointProcessor):
    """Writes nothing until it is released, and notes where and from what memory it wrote."""

    def __init__(self, released=False):
        super().__init__()
        self.release, self.threads, self.addresses, self.tensors = threading.Event(), [], [], []
        if released:
            self.release.set()

    def save_checkpoints(self, state, prefix):
        assert self.release.wait(60)
        self.threads.append(threading.current_thread())
        return super().save_checkpoints(state, prefix)

    def save_model_state(self, state_dict, file):
        first = next(iter(state_dict.values()))
        self.addresses.append(first.data_ptr())
        self.tensors.append(weakref.ref(first))
        super().save_model_state(state_dict, file)


class Full(th.CheckpointProcessor):
    def save_model_state(self, state_dict, file):
        raise OSError(errno.ENOSPC, "No space left on device")


def test_file_holds_the_values_from_the_moment_of_the_call(tmp_path):
    job, processor = Job(tmp_path), Held()
    with job.open([], processor=processor) as run:
        job.step()
        run.step_end()
        expected = job.weights, copy.deepcopy(job.optimizer.state_dict())
        run.save()
        job.step()
        run.step_end()
        assert names(tmp_path) == []
        processor.release.set()
    stored = torch.load(tmp_path / "iter_1.pth"), torch.load(tmp_path / "iter_1_trainer_state.pth")["optimizer"]
    assert_same(stored, expected)


def test_saves_queue_behind_a_slow_writer_in_one_buffer_that_is_freed_at_the_end(tmp_path):
    job, processor = Job(tmp_path), Held()
    threading.Timer(0.2, processor.release.set).start()
    with job.open([th.CheckpointHook(every_steps=1)], processor=processor) as run:
        for step in range(4):
            job.step()
            run.step_end()
            assert len(names(tmp_path)) >= step
    assert names(tmp_path) == ["iter_1", "iter_2", "iter_3", "iter_4"]
    assert len(set(processor.addresses)) == 1
    assert processor.addresses[0] != job.model.backbone[0].weight.data_ptr()
    gc.collect()
    assert [tensor() for tensor in processor.tensors] == [None] * 4


def test_tied_tensors_stay_tied_and_layouts_survive(tmp_path):
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5), nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last))
    model[1].weight = model[0].weight
    with th.Run(tmp_path, model=model) as run:
        run.save()
    stored = torch.load(tmp_path / "iter_0.pth")
    assert stored["0.weight"].data_ptr() == stored["1.weight"].data_ptr()
    assert stored["2.weight"].stride() == model[2].weight.stride()
    assert_same(stored, model.state_dict())


def test_failure_surfaces_at_a_safe_point(tmp_path):
    with Job(tmp_path).open([], processor=Full()) as run:
        run.save()
        with pytest.raises(th.StorageError, match="iter_0.pth: No space left"):
            for _ in range(10_000_000):
                run.step_end()


@pytest.mark.parametrize("leave", [lambda: None, lambda: exit(0)])
def test_failure_surfaces_on_leaving_the_block(tmp_path, leave):
    with pytest.raises(th.StorageError, match="No space left"), Job(tmp_path).open([], processor=Full()) as run:
        run.save()
        leave()
    assert [path.name for path in tmp_path.iterdir()] == ["journal"]


def test_preemption_waits_for_the_save_in_flight_and_then_skips_the_copy(tmp_path):
    processor = Held()
    threading.Timer(0.2, processor.release.set).start()
    job = Job(tmp_path).train(1, [th.CheckpointHook(every_steps=1), StopAt(2)], processor=processor)
    assert names(tmp_path) == ["iter_1", "iter_2"]
    assert [thread is threading.main_thread() for thread in processor.threads] == [False, True]
    assert processor.addresses[1] == job.model.backbone[0].weight.data_ptr()


def test_without_room_for_a_copy_saves_are_in_the_foreground_and_say_so_once(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(staging, "available_bytes", lambda: 1 << 20)
    processor = Held(released=True)
    Job(tmp_path).train(3, processor=processor)
    assert processor.threads == [threading.main_thread()] * 3
    assert sum("in the foreground" in message for message in caplog.messages) == 1


@pytest.mark.parametrize(
    ("membership", "folder", "files", "prefix"),
    [
        ("0::/job/step", "job", ("memory.max", "memory.current"), ""),
        ("4:memory:/job/step\n3:cpu:/", "memory/job", ("memory.limit_in_bytes", "memory.usage_in_bytes"), "total_"),
    ],
)
def test_room_is_bounded_by_any_cgroup_above_the_process(tmp_path, monkeypatch, membership, folder, files, prefix):
    group = tmp_path / folder
    (group / "step").mkdir(parents=True)
    (group / "step" / files[0]).write_text("max\n")
    (group / files[0]).write_text("1000\n")
    (group / files[1]).write_text("900\n")
    (group / "memory.stat").write_text(f"anon 700\n{prefix}active_file 150\n{prefix}inactive_file 50\n")
    (tmp_path / "cgroup").write_text(membership)
    monkeypatch.setattr(memory, "_MEMBERSHIP", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_CGROUPS", tmp_path)
    assert memory.available_bytes() == 300


@pytest.mark.parametrize("processor", [th.CheckpointProcessor, th.SafetensorsProcessor, th.ShardedProcessor])
def test_nothing_stays_mapped_to_a_checkpoint_after_a_resume(tmp_path, processor):
    def components():
        return {"ema": torch.optim.swa_utils.AveragedModel(nn.Linear(2, 2)), "noise": torch.Generator()}

    Job(tmp_path).train(2, [StopAt(4)], processor=processor(), components=components())
    with Job(tmp_path).open(processor=processor(), components=components()) as run:
        assert run.progress.step == 4
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("was_on", [True, False])
@pytest.mark.parametrize("value", [1, object()], ids=["saved", "refused"])
def test_garbage_collector_rests_during_the_stall_and_is_left_as_it_was(tmp_path, was_on, value):
    seen = []

    class Watching(nn.Linear):
        def get_extra_state(self):
            seen.append(gc.isenabled())
            return held

    held = 1
    with th.Run(tmp_path, model=Watching(1, 1), hooks=[]) as run:
        run.step_end()
        held = value
        seen.clear()
        (gc.enable if was_on else gc.disable)()
        try:
            with contextlib.nullcontext() if value == 1 else pytest.raises(th.UsageError):
                run.save()
            assert gc.isenabled() == was_on
        finally:
            gc.enable()
    assert set(seen) == {False}


class Repacking(torch.Tensor):
    """A wrapper that keeps a copy of what it is given."""

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner.clone()

    def __tensor_flatten__(self):
        return ["inner"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return Repacking(inner["inner"])

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise NotImplementedError


def test_a_wrapper_is_rebuilt_around_buffers_that_are_full():
    buffers = staging.HostBuffers()
    for value in (1.0, 2.0):
        copied = buffers.copy({"wrapped": Repacking(torch.full((1 << 20,), value))})
        assert copied["wrapped"].inner.unique().tolist() == [value]
    buffers.release()
