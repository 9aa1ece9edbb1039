"""What a real ``Run`` tells the supervisor, and the two together."""

import os
import signal
import sys
import threading
import time

import pytest
import torch

import trainhooks as th
from tests.launch.training import train
from tests.training import Job, names
from trainhooks import storage
from trainhooks.hooks import clouds, time_limit
from trainhooks.launch import reports
from trainhooks.launch.attempt import Attempt
from trainhooks.run import lifecycle, supervision
from trainhooks.saving.mirror import Mirror
from trainhooks.storage import activity

JOB = [sys.executable, "-m", "tests.launch.training"]


@pytest.fixture
def inbox(tmp_path, monkeypatch):
    monkeypatch.setenv(reports.VARIABLE, str(tmp_path / "inbox"))
    return reports.Inbox(tmp_path / "inbox")


class Stop(th.Hook):
    def __init__(self, reason):
        self.reason = reason

    def after_step(self, context):
        context.request_stop(self.reason, exit_code=75)


@pytest.mark.parametrize(
    ("reason", "ending"),
    [
        ("SIGUSR1", "evicted"),
        ("SIGTERM", "stopped"),
        (time_limit.REASON, "evicted"),
        (f"AWS's {clouds.REASON}", "evicted"),
        ("the deadline", "stopped"),
    ],
)
def test_a_run_reports_its_signals_its_saves_and_why_it_stopped(inbox, tmp_path, reason, ending):
    for _ in range(2):
        Job(tmp_path / "run").train(2, [th.PreemptionHook(["SIGUSR2"]), Stop(reason)])
    last = inbox.collect()[1][-1]
    assert (last.signals, last.resumed, last.saved) == ([signal.SIGUSR2], [1, 0], [2, 0])
    assert (last.ending, last.cause, last.is_open) == (ending, reason, False)


def test_a_save_that_only_precedes_an_error_is_no_progress(inbox, tmp_path):
    with pytest.raises(th.UsageError):
        train(tmp_path / "run", "error")
    last = inbox.collect()[1][-1]
    assert names(tmp_path / "run") == ["iter_2"]
    assert (last.saved, last.ending) == ([], "failed")


def test_the_heart_beats_only_while_training_moves(inbox, tmp_path, monkeypatch):
    monkeypatch.setattr(supervision, "_BEAT_SECONDS", 0.01)
    job, beats = Job(tmp_path / "run"), threading.Semaphore(0)
    monkeypatch.setattr(os, "utime", lambda path: beats.release())
    with job.open([]) as run:
        assert beats.acquire(timeout=60)
        assert not all(beats.acquire(timeout=0.2) for _ in range(1000))  # Those of the start come to an end.
        # As a mirror does behind a step that hangs.
        for _ in range(10):
            activity.note()
            assert not beats.acquire(timeout=0.02)
        job.step()
        run.step_end()
        assert beats.acquire(timeout=60)


@pytest.mark.parametrize(("owner", "name"), [(Mirror, "fetch"), (lifecycle, "start"), (Mirror, "wait")])
def test_a_long_wait_for_files_that_move_is_no_hang(inbox, tmp_path, monkeypatch, owner, name):
    monkeypatch.setattr(supervision, "_BEAT_SECONDS", 0.01)
    original, beats = getattr(owner, name), []

    def slowly(*arguments):
        deadline = time.monotonic() + 10
        while len(beats) < 5 and time.monotonic() < deadline:
            (tmp_path / "piece").write_bytes(b"piece")
            storage.read_bytes(str(tmp_path / "piece"), 5)
            time.sleep(0.005)
            if inbox.collect()[0]:
                beats.append(name)
        return original(*arguments)

    monkeypatch.setattr(owner, name, slowly)
    with th.Run(tmp_path / "run", mirror=tmp_path / "mirror", model=torch.nn.Linear(1, 1)) as run:
        run.step_end()
    assert len(beats) == 5


def test_a_rank_on_a_host_without_the_supervisor_says_nothing(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(reports.VARIABLE, str(tmp_path / "inbox"))
    train(tmp_path / "run", "none")
    assert not (tmp_path / "inbox").exists() and "launch" not in caplog.text


def test_a_step_that_hangs_is_shown_and_ended(launch):
    # However long torch takes to import here, the silence counts only once the step hangs.
    script = f"""
import sys
from trainhooks.cli import main
from {Attempt.__module__} import Attempt
Attempt._is_hung = property(lambda self: self._silence > 1 and open("hung", "a").tell())
sys.exit(main(sys.argv[4:]))"""
    job = launch("--max-restarts=0", *JOB, "hang", before=[sys.executable, "-c", script])
    assert job.status() == 137
    assert "in stuck_in_a_step" in job.read("log") and "made no progress" in job.read("log")


def test_sigusr1_saves_the_ranks_under_torchrun(launch):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    job = launch(*torchrun, "--rdzv-endpoint=127.0.0.1:0", *JOB[1:], "await")
    job.wait_for((job.folder / "waiting-0").exists)
    job.process.send_signal(signal.SIGUSR1)
    assert job.status() == 75, job.read("log")
    assert [item.reasons for item in th.list_checkpoints(job.folder / "run")] == [("preemption",)]
