"""A signal while a resume loads the finished batches again."""

import os
import signal

import pytest
import torch
from torch.utils.data import DataLoader

import trainhooks as th
from tests.training import StopAt


def launch(folder, loads, *, kind=DataLoader, stop=None, signal_at=None):
    def collate(samples):
        loads.extend(samples)
        if samples == [signal_at]:
            os.kill(os.getpid(), signal.SIGTERM)
        return samples[0]

    seen = []
    hooks = [th.CheckpointHook(), th.PreemptionHook(exit_code=42), StopAt(stop)]
    with th.Run(folder, model=torch.nn.Linear(1, 1), hooks=hooks) as run:
        for _ in run.epochs(1):
            for batch in run.batches(kind(range(10), collate_fn=collate)):
                seen.append(batch)
                run.step_end()
    return seen


def check(folder, kind, signal_at):
    """Return what was loaded in the launch that got the signal."""
    with pytest.raises(SystemExit):
        launch(folder, [], kind=kind, stop=8)
    loads = []
    with pytest.raises(SystemExit) as stopped:
        launch(folder, loads, kind=kind, signal_at=signal_at)
    assert stopped.value.code == 42
    assert [checkpoint.name for checkpoint in th.list_checkpoints(folder)] == ["iter_8"]
    assert launch(folder, [], kind=kind) == [8, 9]
    return loads


def test_one_process_exits_after_the_batch_in_hand(tmp_path):
    assert check(tmp_path, DataLoader, 2) == [0, 1, 2]


@pytest.mark.ranks(2)
def test_all_ranks_exit_when_one_is_signalled(folder, rank):
    assert check(folder, DataLoader, 2 if rank else None) == [0, 1, 2]


@pytest.mark.ranks(2)
def test_a_rank_that_has_no_replay_to_do_exits_with_the_other(folder, rank):
    def seeking(*args, **kwargs):
        return th.ResumableLoader(*args, **kwargs, seed=0, shard=False)

    assert check(folder, DataLoader if rank else seeking, 2 if rank else None) == ([0, 1, 2] if rank else [])
