"""The scripts in examples/slurm, with stand-ins for srun and scontrol."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from tests.schedulers.job import ROOT, environment, final_weights, wait_for
from tests.training import assert_same, names

JOB = [sys.executable, "-m", "tests.schedulers.job"]


@pytest.fixture
def sbatch(tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for name, text in {
        "srun": f'echo $$ > {tmp_path}/task; exec "$@"',
        "scontrol": f'if [ "$1" = show ]; then echo 127.0.0.1; else echo "$@" >> {tmp_path}/scontrol; fi',
        "squeue": "echo 42 NONE",
    }.items():
        (tools / name).write_text(f"#!/bin/sh\n{text}\n")
        (tools / name).chmod(0o755)
    started = []

    def submit(script, *command):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        env = environment(SLURM_JOB_ID="42", SLURM_JOB_NUM_NODES="1", SLURM_JOB_NODELIST="node", MASTER_PORT=port)
        env |= {"NPROC_PER_NODE": "2", "PATH": f"{tools}{os.pathsep}{env['PATH']}"}
        started.append(subprocess.Popen(["bash", ROOT / "examples" / "slurm" / script, *command], env=env))
        return started[-1]

    yield submit
    for batch in started:
        if batch.poll() is None:
            for process in [*psutil.Process(batch.pid).children(recursive=True), batch]:
                process.kill()


@pytest.mark.parametrize(("script", "ranks"), [("requeue.sbatch", 1), ("requeue_torchrun.sbatch", 2)])
def test_the_time_limit_saves_and_requeues_and_the_job_ends_with_the_same_bits(sbatch, tmp_path, script, ranks):
    batch = sbatch(script, *JOB, tmp_path, "await")
    wait_for(lambda: len(list(tmp_path.glob("waiting-*"))) == ranks, batch)
    os.kill(int((tmp_path / "task").read_text()), signal.SIGUSR1)

    assert batch.wait(300) == 75
    assert names(tmp_path / "run") == ["epoch_1", "iter_4"]
    assert (tmp_path / "scontrol").read_text() == "requeue 42\n"

    assert sbatch(script, *JOB, tmp_path, "await").wait(300) == 0
    assert (tmp_path / "resumed").read_text() == "iter_4"
    assert (tmp_path / "scontrol").read_text() == "requeue 42\n"
    assert_same(final_weights(tmp_path), final_weights(tmp_path / "straight"))


@pytest.mark.parametrize(
    ("script", "returned", "status"),
    [("requeue.sbatch", 3, 3), ("requeue_torchrun.sbatch", 3, 1), ("requeue_torchrun.sbatch", 75, 75)],
)
def test_only_status_75_requeues(sbatch, tmp_path, script, returned, status):
    assert sbatch(script, "sh", "-c", f"exit {returned}").wait(300) == status
    assert (tmp_path / "scontrol").exists() == (returned == 75)


def test_a_cancelled_job_is_not_requeued(sbatch, tmp_path):
    batch = sbatch(
        "requeue.sbatch", "sh", "-c", f"trap 'exit 75' TERM; : > {tmp_path}/ready; while :; do sleep 0.1; done"
    )
    wait_for((tmp_path / "ready").exists, batch)
    batch.terminate()
    os.kill(int((tmp_path / "task").read_text()), signal.SIGTERM)

    assert batch.wait(300) == -signal.SIGTERM
    assert not (tmp_path / "scontrol").exists()
