"""What the shield takes for granted in torch and multiprocessing."""

import multiprocessing
import os
import signal

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from trainhooks.compat.loader_workers import shielded_workers


def signal_self(batch):
    os.kill(os.getpid(), signal.SIGTERM)
    return os.getpid()


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
def test_a_worker_is_recognised_outlives_a_signal_and_still_obeys_terminate(kind):
    with shielded_workers([signal.SIGTERM]):
        batches = iter(kind(range(3), num_workers=1, collate_fn=signal_self))
        (pid,) = {next(batches) for _ in range(3)}
        (worker,) = (child for child in multiprocessing.active_children() if child.pid == pid)
        worker.terminate()
        worker.join()
    assert worker.exitcode == 0


def miss_the_next_signal(batch):
    handler = signal.signal(signal.SIGTERM, lambda *_: signal.signal(signal.SIGTERM, handler))
    return os.getpid()


def test_a_worker_that_misses_its_dismissal_is_told_again_and_not_killed():
    with shielded_workers([signal.SIGTERM]):
        batches = iter(DataLoader(range(1), num_workers=1, collate_fn=miss_the_next_signal))
        pid = next(batches)
        (worker,) = (child for child in multiprocessing.active_children() if child.pid == pid)
        worker.terminate()
        worker.join()
    assert worker.exitcode == 0


def test_a_worker_from_before_the_shield_is_recognised_by_its_process_name(caplog):
    batches = iter(DataLoader(range(3), num_workers=1))
    next(batches)
    with shielded_workers([signal.SIGTERM]):
        assert "started before the run" in caplog.text
