"""Start real ranks with torchrun, over gloo on loopback."""

import os
import subprocess
import sys
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]


def start(count, *arguments, cwd=REPOSITORY, options=(), **environment):
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={count}", *meeting, *options]
    return subprocess.Popen(
        [*command, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process, seconds=550):
    try:
        output, _ = process.communicate(timeout=seconds)
    finally:
        # torchrun ends its ranks when it is asked to end.
        process.terminate()
        process.wait()
    return subprocess.CompletedProcess(process.args, process.returncode, output)


def torchrun(count, *arguments, **keywords):
    return finish(start(count, *arguments, **keywords))
