"""Who is requeued and who is not, with jobs that need no torch."""

import pytest

from tests.cluster.slurm import EXAMPLES
from tests.launch.launching import SCRIPTED

SAVES = "open listen end:evicted exit:75"


class Submitted:
    """A job or an array task, which works in a folder of its own."""

    def __init__(self, cluster, job):
        self.cluster, self.id, self.folder = cluster, job, cluster.folder / f"work-{job}"
        cluster.wait_for((self.folder / "ready").exists)

    def signal(self, name):
        self.cluster.run("scancel", "--batch", f"--signal={name}", self.id)

    def wait_for(self, words):
        self.cluster.wait_for(lambda: words in self.cluster.output(self.id))

    def ending(self):
        return self.cluster.ending(self.id), len((self.folder / "starts").read_text())


@pytest.fixture
def submit(cluster):
    def sbatch(*plans, options=(), name="$SLURM_JOB_ID"):
        within = ["sh", "-c", f'mkdir -p work-{name} && cd work-{name} && exec "$@"', "sh"]
        return cluster.submit(*options, EXAMPLES / "requeue.sbatch", *within, *SCRIPTED, *plans)

    return sbatch


def test_a_cancelled_job_saves_and_stays_cancelled(cluster, submit):
    job = Submitted(cluster, submit(SAVES))
    cluster.run("scancel", job.id)
    assert job.ending() == ("CANCELLED", 1)
    assert (job.folder / "signals").read_text() == "SIGTERM\n"


def test_a_job_that_is_cancelled_after_its_warning_stays_cancelled(cluster, submit):
    job = Submitted(cluster, submit("open listen listen end:evicted exit:75"))
    job.signal("USR1")
    job.wait_for("Got SIGUSR1")
    cluster.run("scancel", job.id)
    assert job.ending() == ("CANCELLED", 1)


def test_one_task_of_an_array_is_requeued_alone(cluster, submit):
    task = "${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID"
    array = submit(SAVES, "exit:0", options=["--array=0-1"], name=task)
    # The last task has the id of the whole array.
    other, last = (Submitted(cluster, f"{array}_{number}") for number in range(2))
    last.signal("USR1")
    assert last.ending() == ("COMPLETED", 2)
    assert (cluster.field(other.id, "State"), cluster.field(other.id, "RestartCnt")) == ("RUNNING", "0")
    cluster.run("scancel", other.id)
    assert other.ending() == ("CANCELLED", 1)


def test_a_signal_before_the_run_is_open_requeues(cluster, submit):
    job = Submitted(cluster, submit("wait", "exit:0"))
    job.signal("TERM")
    assert job.ending() == ("COMPLETED", 2)


def test_a_hung_step_is_restarted_in_the_allocation(cluster, submit, monkeypatch):
    monkeypatch.setitem(cluster.environment, "HANG_MINUTES", "0.1")
    job = Submitted(cluster, submit("open wait", "exit:0"))
    assert job.ending() == ("COMPLETED", 2)
    assert cluster.field(job.id, "RestartCnt") == "0"


def test_a_preemption_with_a_grace_time_signals_only_the_step_and_still_requeues(cluster, submit):
    job = Submitted(cluster, submit(SAVES, "exit:0", options=["--partition=graceful", "--nodelist=two"]))
    cluster.submit("--partition=urgent", "--exclusive", "--nodelist=two", "--wrap", "true")
    assert job.ending() == ("COMPLETED", 2)
    assert cluster.field(job.id, "RestartCnt") == "1"


def test_a_step_that_outlasts_the_time_limit_is_requeued(cluster, submit):
    job = Submitted(cluster, submit("open wait", "exit:0"))
    cluster.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+1")
    job.wait_for("Requeueing")
    cluster.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    assert job.ending() == ("COMPLETED", 2)
    assert "DUE TO TIME LIMIT" in cluster.output(job.id)
