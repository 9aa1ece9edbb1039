"""One job goes through all these faults in turn, and the last test compares its result."""

import random

import pytest

pytest.importorskip("s3fs")

from tests.cluster import store
from tests.cluster.faults import Training


@pytest.fixture(scope="module")
def training(cluster):
    if obstacle := store.obstacle():
        pytest.skip(obstacle)
    return Training(cluster, random.Random(0))


def test_the_time_limit_saves_and_requeues(training):
    said = training.suffer(Training.time_limit)
    assert "stopped by SIGUSR1" in said and f"Requeueing job {training.id}." in said


def test_preemption_by_another_job_saves_and_leaves_the_requeue_to_slurm(training):
    said = training.suffer(Training.preemption)
    assert "stopped by SIGTERM" in said and "is preempted" in said and "Requeueing" not in said


@pytest.mark.parametrize("fault", [Training.killed_rank, Training.cut_link])
def test_the_job_is_restarted_in_its_allocation(training, fault):
    said = training.suffer(fault)
    assert "Restart 1 of 5" in said and "Requeueing" not in said and "hung" not in said


def test_a_stale_writer_gives_way_and_the_job_goes_on(training):
    assert "taken over" not in training.suffer(Training.stale_writer)


def test_the_job_ends_with_the_bits_of_an_unbroken_run(training):
    training.finish()
    assert training.assert_same_as_unbroken() >= 10
