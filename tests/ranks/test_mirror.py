"""Hosts with a disk each, in front of one mirror. The same path leads into each rank's own working folder."""

import pytest
import torch.distributed as dist

import trainhooks as th
from tests.ranks.jobs import Replicated, Sharded
from tests.training import StopAt, assert_same, names
from trainhooks import storage

pytestmark = pytest.mark.ranks(2)
RUN = "/proc/self/cwd/run"
SCORES = [3, 1, 2]


def hooks(*more):
    return [th.CheckpointHook(every_steps=2, keep_last=1), th.BestCheckpointHook("score", restore_best=True), *more]


@pytest.fixture
def move(folder, rank, monkeypatch):
    def move(*disks):
        dist.barrier()
        (folder / disks[rank]).mkdir(parents=True, exist_ok=True)
        monkeypatch.chdir(folder / disks[rank])

    return move


@pytest.mark.parametrize("kind", [Replicated, Sharded])
def test_the_job_carries_on_whichever_disks_it_gets(folder, move, kind):
    expected = kind(folder / "straight").train(3, hooks(), SCORES).everything
    for disks, stop in [("ab", 2), ("ab", 4), ("cd", 5), ("ba", 7), ("ab", None)]:
        move(*disks)
        job = kind(RUN).train(3, hooks(StopAt(stop)), SCORES, mirror=folder / "safe")
        assert job.exit_code == (stop and 75)
    assert_same(job.everything, expected)
    dist.barrier()
    assert names(folder / "safe") == names(folder / "straight")
    for name in ("output", "output_best"):
        assert_same(*(dict(th.weights.load_weights(folder / run / name)) for run in ("safe", "straight")))
    assert [path.name for path in (folder / "d" / "run").glob("*")] == []


def test_a_full_disk_under_the_leader_fails_the_hand_over_on_every_rank(folder, move, rank, monkeypatch):
    def write(path, produce, cancelled=None, original=storage.write):
        if rank == 0 and path.endswith("__1_0.distcp"):
            raise th.StorageError(28, "No space left on device")
        return original(path, produce, cancelled)

    move(*"ab")
    monkeypatch.setattr(storage, "write", write)
    with pytest.raises(th.StorageError, match="No space left"):
        Sharded(RUN).train(1, [th.CheckpointHook(max_failed_saves=0)], mirror=folder / "safe")
    assert names(RUN) == []
