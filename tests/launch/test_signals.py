import signal

import pytest

from tests.launch.launching import SCRIPTED

# Like torchrun and srun, this launcher dies of a signal, and hides the job's status.
LAUNCHER = ["sh", "-c", '"$@"; exit 1', "sh"]


@pytest.mark.parametrize(("sent", "heard"), [("SIGUSR1", "SIGUSR1"), ("SIGHUP", "SIGTERM")])
def test_a_run_gets_a_signal_that_it_heeds_past_any_launcher(launch, sent, heard):
    job = launch(*LAUNCHER, *SCRIPTED, "open listen end:evicted exit:75", before=["env", "--default-signal"])
    job.signal_when_ready(signal.Signals[sent])
    assert (job.status(), job.starts, job.read("signals")) == (75, 1, f"{heard}\n")


def test_a_signal_before_the_run_is_open_ends_the_job_with_75(launch):
    job = launch(*LAUNCHER, *SCRIPTED, "wait")
    job.signal_when_ready(signal.SIGUSR1)
    assert (job.status(), job.starts) == (75, 1)


def test_a_script_that_answers_the_signal_with_0_has_not_finished(launch):
    job = launch("sh", "-c", "trap 'exit 0' TERM; : > ready; while :; do sleep 0.02; done")
    job.signal_when_ready(signal.SIGTERM)
    assert job.status() == 75


def test_a_run_that_opens_after_the_signal_gets_it_then(launch):
    job = launch(*SCRIPTED, "ignore:SIGUSR1 wait:go open listen end:evicted exit:75")
    job.signal_when_ready(signal.SIGUSR1)
    job.wait_for(lambda: "Got SIGUSR1" in job.read("log"))
    (job.folder / "go").touch()
    assert (job.status(), job.read("signals")) == (75, "SIGUSR1\n")


def test_a_signal_between_restarts_ends_the_supervisor_with_75(launch):
    job = launch(*SCRIPTED, "exit:3", "exit:3", "wait")
    job.wait_for(lambda: "Restart 2 of 5 in 1 s" in job.read("log"))
    job.process.terminate()
    assert job.status() == 75


def test_a_second_ctrl_c_reaches_the_run(launch):
    job = launch(*SCRIPTED, "open listen listen end:failed exit:130")
    job.signal_when_ready(signal.SIGINT)
    job.signal_when_ready(signal.SIGINT)
    assert (job.status(), job.read("signals")) == (130, "SIGINT\nSIGINT\n")
    assert "has not saved" in job.read("log")


def test_a_job_that_finishes_after_the_signal_exits_0(launch):
    job = launch(*SCRIPTED, "open listen end:finished")
    job.signal_when_ready(signal.SIGTERM)
    assert job.status() == 0


def test_work_that_follows_the_run_is_stopped_too(launch):
    job = launch(*SCRIPTED, "open:SIGTERM listen end:finished wait")
    job.signal_when_ready(signal.SIGUSR1)
    assert job.status() == 75
