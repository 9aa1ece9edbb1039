"""The sbatch examples and the requeue, with stand-ins for SLURM's commands. tests/cluster has the real ones."""

import signal
import subprocess
from pathlib import Path

import pytest

from tests.launch.launching import SCRIPTED, Launched, environment

EXAMPLE = Path(__file__).parents[2] / "examples" / "slurm" / "requeue.sbatch"
# As SLURM 22.05 prints them: state, batch flag, time of preemption, time used, time left and reason.
RUNNING = "RUNNING 1 N/A 1:00:00 2-03:00:00 None"
NEAR_THE_END = "RUNNING 1 N/A 3:55:00 5:00 None"
IN_GRACE = "RUNNING 1 2026-01-05T04:44:53 0:03 9:57 None"
CANCELLED = "COMPLETING 1 N/A 0:01 9:59 None"
TIMED_OUT = "COMPLETING 1 N/A 1:27 INVALID TimeLimit"
INTERACTIVE = "RUNNING 0 N/A 3:55:00 5:00 None"
SAVES = "open listen end:evicted exit:75"
REQUEUED = "requeue Incomplete 42\n"


def stand_in(folder, **programs):
    (folder / "bin").mkdir(exist_ok=True)
    for name, text in programs.items():
        (folder / "bin" / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / "bin" / name).chmod(0o755)


@pytest.fixture(autouse=True)
def _slurm(tmp_path):
    stand_in(tmp_path, squeue='echo "$STANDING"', scontrol='echo "$@" >> scontrol')


def test_the_example_requeues_one_array_task_though_srun_reports_a_kill(tmp_path):
    stand_in(tmp_path, srun='while [ "${1#--}" != "$1" ]; do shift; done; "$@"; exit 137')
    array = {"SLURM_JOB_ID": "42", "SLURM_ARRAY_JOB_ID": "42", "SLURM_ARRAY_TASK_ID": "3", "STANDING": RUNNING}
    with subprocess.Popen(
        ["bash", EXAMPLE, *SCRIPTED, SAVES], cwd=tmp_path, env=environment(tmp_path, **array)
    ) as shell:
        job = Launched(shell, tmp_path)
        job.signal_when_ready(signal.SIGUSR1)
        assert (job.status(), job.read("scontrol")) == (75, "requeue Incomplete 42_3\n")


@pytest.mark.parametrize(
    ("standing", "number"), [(CANCELLED, signal.SIGTERM), (INTERACTIVE, signal.SIGTERM), (RUNNING, signal.SIGINT)]
)
def test_a_job_that_somebody_has_ended_is_not_requeued(launch, standing, number):
    job = launch(*SCRIPTED, SAVES, SLURM_JOB_ID="42", STANDING=standing)
    job.signal_when_ready(number)
    assert (job.status(), job.read("scontrol")) == (75, "")


def test_at_the_time_limit_the_job_is_requeued_without_waiting_for_its_step(launch):
    job = launch(*SCRIPTED, "open wait:scontrol end:evicted exit:75", SLURM_JOB_ID="42", STANDING=TIMED_OUT)
    job.signal_when_ready(signal.SIGTERM)
    assert (job.status(), job.read("scontrol")) == (75, "requeue 42\n")


@pytest.mark.parametrize(
    ("standing", "plan", "status", "asked"),
    [
        (RUNNING, "open end:evicted exit:1", 75, REQUEUED),
        (RUNNING, "open end:stopped exit:75", 0, ""),
        (RUNNING.replace("RUNNING", "SIGNALING"), "open end:evicted exit:1", 75, REQUEUED),
        (NEAR_THE_END, "exit:75", 75, REQUEUED),
        (NEAR_THE_END, "exit:3", 0, ""),
        (IN_GRACE, "kill", 75, REQUEUED),
        ("", "open end:evicted exit:1", 75, REQUEUED),
        (CANCELLED, "kill", 75, ""),
        (NEAR_THE_END, "open end:superseded exit:1", 1, ""),
    ],
)
def test_a_job_is_restarted_in_place_only_if_its_allocation_lasts(launch, standing, plan, status, asked):
    job = launch(*SCRIPTED, plan, "exit:0", SLURM_JOB_ID="42", STANDING=standing)
    assert (job.status(), job.read("scontrol")) == (status, asked)


def test_a_busy_controller_is_asked_again_and_a_refusal_is_told(launch, tmp_path):
    busy = "[ -e asked ] || { : > asked; echo Socket timed out on send/recv operation >&2; exit 1; }"
    stand_in(tmp_path, scontrol=f"{busy}; echo Requested operation is presently disabled >&2; exit 1")
    job = launch(*SCRIPTED, "exit:75", SLURM_JOB_ID="42", STANDING=NEAR_THE_END)
    assert job.status() == 75
    assert "was not requeued. Was it submitted with --requeue? Requested operation" in job.read("log")


def test_srun_is_never_sent_the_signal_on_which_it_kills_its_tasks(launch, tmp_path):
    stand_in(tmp_path, srun="trap 'echo USR1 > signals; exit 138' USR1; : > ready; while :; do sleep 0.02; done")
    job = launch("srun")
    job.signal_when_ready(signal.SIGTERM)
    assert (job.status(), job.read("signals")) == (75, "USR1\n")
