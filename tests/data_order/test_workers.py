import ctypes
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from multiprocessing.process import BaseProcess
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils.data import DataLoader

import trainhooks as th
from tests.versions import workers_end_at_once
from trainhooks.compat.loader_workers import shielded_workers


def test_workers_of_every_loader_survive_signals_and_end_with_the_trainer():
    script = Path(__file__).with_name("signalled.py")
    done = subprocess.run([sys.executable, script], capture_output=True, text=True, start_new_session=True, timeout=300)
    assert done.returncode == 75, done.stderr
    counts, workers = done.stdout.splitlines()
    assert counts == f"[12, 12, 12, 12, 12] {-signal.SIGTERM}"
    assert len(workers.split()) == 4
    assert not any(psutil.pid_exists(int(pid)) for pid in workers.split())
    assert "DataLoader worker" not in done.stderr


@workers_end_at_once
def test_a_run_saves_and_resumes_exactly_wherever_and_whenever_the_signal_lands(tmp_path):
    command = [sys.executable, "-m", "tests.data_order.preempted", tmp_path]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, start_new_session=True, timeout=300)
    assert done.returncode == 0, done.stderr
    outcomes = json.loads(done.stdout)
    assert list(outcomes.values()) == [{"status": 75, "workers": 0, "exact": True}] * 9, outcomes


def test_other_children_keep_their_behaviour_and_the_patch_is_undone():
    original = BaseProcess.start
    with shielded_workers([signal.SIGUSR1]):
        child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(60,))
        child.start()
        os.kill(child.pid, signal.SIGUSR1)
        child.join()
    assert child.exitcode == -signal.SIGUSR1
    assert BaseProcess.start is original
    assert signal.SIGUSR1 not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


class Stuck:
    def __len__(self):
        return 2

    def __getitem__(self, index):
        if index:
            # Locking a mutex twice never returns, and no Python handler can run meanwhile.
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
        return index


@workers_end_at_once
def test_a_worker_stuck_in_native_code_is_still_shut_down():
    with shielded_workers([signal.SIGTERM]):
        batches = iter(DataLoader(Stuck(), num_workers=1))
        next(batches)
        (worker,) = batches._workers
        del batches
        assert not worker.is_alive()


def test_after_the_block_a_worker_obeys_signals_again():
    with shielded_workers([signal.SIGTERM]):
        batches = iter(DataLoader(range(100), num_workers=1))
        next(batches)
    (worker,) = batches._workers
    with pytest.raises(RuntimeError, match="DataLoader worker"):
        os.kill(worker.pid, signal.SIGTERM)
        worker.join()
        list(batches)


def test_workers_started_before_the_block_get_a_warning(caplog):
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    list(loader)
    with shielded_workers([signal.SIGTERM]):
        assert "started before the run" in caplog.text


class Reading:
    """Its second sample waits in native code, where a signal's Python handler must wait too."""

    def __init__(self, pipe):
        self.pipe, self.began = pipe, multiprocessing.Event()

    def __len__(self):
        return 3

    def __getitem__(self, index):
        if index == 1:
            self.began.set()
            ctypes.CDLL(None).read(self.pipe, ctypes.create_string_buffer(1), 1)
        return index


def test_a_worker_that_is_slow_to_notice_the_preemption_does_not_die_of_it_after_the_block(tmp_path):
    reader, writer = os.pipe()
    with open(reader), open(writer, "wb", buffering=0) as release:
        data = Reading(reader)
        with pytest.raises(SystemExit), th.Run(tmp_path, model=torch.nn.Linear(1, 1)) as run:
            batches = iter(DataLoader(data, None, num_workers=1))
            assert data.began.wait(60)
            time.sleep(0.1)
            for pid in (batches._workers[0].pid, os.getpid()):
                os.kill(pid, signal.SIGUSR1)
            run.step_end()
        release.write(b"x")
        assert list(batches) == [0, 1, 2]
