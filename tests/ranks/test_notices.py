"""One host alone gets its cloud's notice, or one rank reads SLURM's end time, and all ranks stop at the same step."""

import time

import pytest

import trainhooks as th
from tests.hooks.metadata import serving
from tests.journal.jobs import Do
from tests.ranks.jobs import Replicated, from_all
from tests.training import names
from trainhooks.hooks import clouds, time_limit

pytestmark = pytest.mark.ranks(2)


def test_each_host_polls_for_itself(folder, rank, monkeypatch):
    monkeypatch.setattr(clouds, "_POLL_SECONDS", 0.005)
    monkeypatch.setenv("LOCAL_RANK", "0")
    with serving() as service:
        hook = th.PreemptionHook(notices="aws", notices_address=service.address)
        job = Replicated(folder).train(2, [Do(2, service.doom if rank else service.await_polls), hook])
    assert (job.exit_code, names(folder)) == (75, ["iter_2"])


def test_one_rank_on_a_host_polls(folder):
    with serving() as service:
        hook = th.PreemptionHook(notices="gcp", notices_address=service.address)
        job = Replicated(folder).train(2, [Do(2, service.doom), hook])
    assert job.exit_code == 75
    assert from_all(bool(service.requests)) == [True, False]


def test_the_leader_reads_the_end_time_for_all(folder, monkeypatch):
    asked = []
    monkeypatch.setenv("SLURM_JOB_ID", "42")
    monkeypatch.setattr(time_limit, "_ask_squeue", lambda job: asked.append(job) or time.time())
    job = Replicated(folder).train(2, [Do(1, lambda: time.sleep(0.1)), th.PreemptionHook()])
    assert job.exit_code == 75
    assert from_all(asked) == [["42"], []]
