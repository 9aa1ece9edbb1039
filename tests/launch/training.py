"""A real run, on one rank or several, with the trouble that its argument names."""

import os
import sys
import threading
from pathlib import Path

import torch
import torch.distributed as dist

import trainhooks as th
from tests.schedulers.job import Mishap
from tests.training import Job


class Trouble(th.Hook):
    """Strikes at the second step of every start. Only one rank waits for a signal, and the others wait for it."""

    def __init__(self, what):
        self.what, self.steps = what, 0

    def after_step(self, context):
        self.steps += 1
        if self.steps == 2 and self.what == "await" and context.rank == 0:
            Mishap("await", ".").await_signal()
        elif self.steps == 2 and self.what == "hang":
            stuck_in_a_step()
        elif self.steps == 2 and self.what == "error":
            context.request_error("Something is wrong.")


def stuck_in_a_step():
    Path("hung").write_text("yes")
    threading.Event().wait()


def train(directory, trouble):
    job = Job(Path(directory), seed=int(os.environ.get("RANK", 0)))
    if dist.is_initialized():
        job.model = torch.nn.parallel.DistributedDataParallel(job.model)
    return job.train(2, [th.CheckpointHook(), th.PreemptionHook(), Trouble(trouble)])


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    sys.exit(train("run", sys.argv[1]).exit_code)
