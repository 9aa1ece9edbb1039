"""Ranks wait for each other for the job's timeout, and for a save for as long as its files move."""

import os
import signal
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import trainhooks as th
from tests.ranks.jobs import Replicated, bare, from_all
from tests.saving.slow import Stuck, Trickling
from tests.training import StopAt, names
from trainhooks.ranks import contact
from trainhooks.saving import flight

pytestmark = pytest.mark.ranks(2)
TIMEOUT = 3


@pytest.fixture(autouse=True)
def short_timeout(monkeypatch):
    monkeypatch.setattr(contact, "job_timeout", lambda: timedelta(seconds=TIMEOUT))
    monkeypatch.setattr(flight, "_TO_STOP", 0.2)


def test_a_save_that_outlasts_the_timeout_is_waited_for(folder):
    Replicated(folder).train(1, processor=Trickling("epoch_1", seconds=1.5 * TIMEOUT))
    assert names(folder) == ["epoch_1"]


def test_a_save_that_is_stuck_ends_every_rank_with_that_cause(folder):
    processor = Stuck()
    try:
        with pytest.raises(th.TrainhooksError, match="Rank 0 is stuck in a save|nothing has been written|Lost contact"):
            Replicated(folder).train(1, processor=processor)
    finally:
        processor.wake.set()
    assert names(folder) == []


def test_a_frozen_rank_is_given_up_and_the_job_keeps_its_own_error(folder, rank):
    """Frozen, it closes no socket, as behind a cut link."""
    other = from_all(os.getpid())[1]
    job = Replicated(folder, wrap=bare)
    expected = (ZeroDivisionError, "the job's own") if rank == 0 else (th.TrainhooksError, "Lost contact")
    try:
        with pytest.raises(expected[0], match=expected[1]), job.open([], processor=Trickling("iter_0", 100)) as run:
            run.save()
            if rank == 0:
                os.kill(other, signal.SIGSTOP)
                raise ZeroDivisionError("the job's own")
    finally:
        os.kill(other, signal.SIGCONT)
    dist.barrier()
    assert names(folder) == []


def test_a_rank_that_never_comes_is_waited_for_no_longer_than_the_timeout(folder, rank):
    with pytest.raises(th.TrainhooksError, match=f"timeout of {TIMEOUT} s" if rank == 0 else "Lost contact"):  # noqa: SIM117
        with Replicated(folder).open([]) as run:
            while rank == 1 and (folder / ".trainhooks.lock").exists():
                time.sleep(0.05)
            run.step_end()


def test_all_ranks_give_up_a_slow_save_for_a_preemption(folder, monkeypatch):
    monkeypatch.setattr(flight, "_BEFORE_ABANDONING", 0.1)
    job = Replicated(folder).train(1, [th.CheckpointHook(every_steps=2), StopAt(3)], processor=Trickling("iter_2", 100))
    assert (job.exit_code, names(folder)) == (75, ["iter_3"])
