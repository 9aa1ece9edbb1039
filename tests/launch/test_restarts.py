import signal

import psutil
import pytest

from tests.cli.commands import cli
from tests.launch.launching import SCRIPTED


@pytest.mark.parametrize(
    ("plans", "status", "starts"),
    [
        (["exit:0"], 0, 1),
        (["exit:3", "exit:0"], 0, 2),
        (["exit:3"], 3, 2),
        (["kill"], 137, 2),
        (["exit:75"], 75, 2),
        # torchrun makes a 1 of the 75, and a pipe into tee a 0.
        (["open end:stopped exit:1"], 75, 2),
        (["open end:stopped exit:0", "open end:finished"], 0, 2),
        (["open end:stopped again open end:failed exit:3"], 3, 2),
        (["open save:1 kill", "open resume:1 save:2 kill", "open resume:2 exit:4"], 4, 3),
        # A job that never resumes saves the same steps again.
        (["open save:5 exit:3"], 3, 2),
        # After a rollback, an earlier step is new.
        (["open save:9 end:stopped exit:75", "open resume:3 save:4 kill", "exit:0"], 0, 3),
        # The machine is about to go.
        (["open save:1 end:evicted exit:1", "exit:0"], 75, 1),
        (["open save:1 end:superseded exit:1"], 1, 1),
    ],
)
def test_the_job_is_started_again_while_it_makes_checkpoints(launch, plans, status, starts):
    job = launch("--max-restarts=1", "--", *SCRIPTED, *plans)
    assert (job.status(), job.starts) == (status, starts), job.read("log")


@pytest.mark.parametrize(("plan", "is_told"), [("open kill", True), ("open end:finished", False)])
def test_a_crash_that_a_pipe_hides_is_told(launch, plan, is_told):
    job = launch("sh", "-c", '"$@" | cat', "sh", *SCRIPTED, plan)
    assert (job.status(), "pipefail" in job.read("log")) == (0, is_told)


def test_a_store_that_stays_down_is_given_minutes(launch):
    job = launch(*SCRIPTED, "open end:failed:StorageError:down exit:1")
    job.wait_for(lambda: "Restart 3 of 5 in 60 s" in job.read("log"))
    job.process.terminate()
    assert (job.status(), job.starts) == (75, 3)


def test_a_job_that_is_silent_before_any_run_opens_is_ended_even_if_it_exits_well(launch):
    job = launch("--max-restarts=0", "--hang-minutes=0.005", "sh", "-c", "trap 'exit 0' TERM; sleep 600 & wait")
    assert job.status() == 137
    assert "No Run has opened on this host in 0.005 min" in job.read("log")


def test_neither_long_training_nor_what_follows_it_is_a_hang(launch):
    job = launch("--max-restarts=0", "--hang-minutes=0.035", *SCRIPTED, "open work:2.3 end:finished sleep:2.3")
    assert job.status() == 0, job.read("log")


def test_orphans_are_ended_and_the_shells_own_background_jobs_are_not(launch):
    shell = ["sh", "-c", 'sleep 600 & echo $! > stranger; exec "$@"', "sh"]
    job = launch("--max-restarts=0", *SCRIPTED, "orphan kill", before=shell)
    assert job.status() == 137
    assert "exited with 137 (SIGKILL" in job.read("log")
    stranger = psutil.Process(int(job.read("stranger")))
    assert stranger.status() != psutil.STATUS_ZOMBIE
    stranger.kill()
    assert not psutil.pid_exists(int(job.read("orphan")))


def test_the_job_is_told_to_stop_when_the_supervisor_is_killed(launch):
    job = launch(*SCRIPTED, "open listen")
    job.wait_for((job.folder / "ready").exists)
    (child,) = psutil.Process(job.process.pid).children()
    job.process.send_signal(signal.SIGKILL)
    while child.is_running() and not job.read("signals"):
        psutil.wait_procs([child], 0.02)
    assert job.read("signals") == "SIGTERM\n"


def test_a_full_disk_under_the_log_does_not_end_the_supervisor(launch):
    job = launch(*SCRIPTED, "exit:3", "exit:0", before=["sh", "-c", 'exec "$@" 2>/dev/full', "sh"])
    assert (job.status(), job.starts) == (0, 2)


def test_the_command_stays_text_and_the_supervisor_imports_no_torch(launch):
    words = ["sh", "-c", 'printf "%s|" "$@" > words', "sh", "$(id)", "--max-restarts", "a b"]
    job = launch("--", *words, PYTHONPROFILEIMPORTTIME="1")
    assert (job.status(), job.read("words")) == (0, "$(id)|--max-restarts|a b|")
    imported = {line.rpartition("|")[2].strip() for line in job.read("log").splitlines()}
    assert "psutil" in imported and not {"torch", "numpy"} & imported


def test_a_command_that_cannot_start_is_named(launch):
    job = launch("python train.py")
    assert job.status() == 2
    assert "Cannot start 'python train.py'" in job.read("log")


@pytest.mark.parametrize("arguments", [[], ["--"], ["--max-restarts=-1", "true"], ["--hang-minutes=nan", "true"]])
def test_bad_usage_exits_2(arguments):
    assert "error:" in cli("launch", *arguments, status=2).err
