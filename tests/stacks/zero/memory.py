"""How much each rank's resident memory grows under ZeRO-3, in MiB.

torchrun --nproc-per-node 4 -m tests.stacks.zero.memory FOLDER
"""

import contextlib
import ctypes
import gc
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import trainhooks as th
from tests.ranks.jobs import from_all
from tests.stacks.zero.jobs import Job

LAYERS, WIDTH = 24, 1024
WEIGHTS = LAYERS * WIDTH * WIDTH * 4 >> 20
_M_MMAP_THRESHOLD = -3


def model():
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))


def status(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) >> 10


@contextlib.contextmanager
def peak(found, name):
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    yield
    found[name] = status("VmHWM") - before


def measure(folder):
    """The most that any rank grows by. The optimizer has one moment, so a rank's share is two of the weights'."""
    # Freed tensors then go back to the system at once.
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 18)
    found = {"share": 2 * WEIGHTS // dist.get_world_size()}

    def build():
        return Job(folder, 3, model=model, optimizer=lambda net: torch.optim.SGD(net.parameters(), 0.1, momentum=0.9))

    job = build()
    job.step(torch.ones(1, WIDTH), torch.ones(1, WIDTH))
    job.saves = th.CheckpointHook(every_epochs=None, save_last=False)
    with contextlib.ExitStack() as stack:
        run = stack.enter_context(job.open())
        with peak(found, "save"):
            run.step_end()
            run.save()
            run.wait()
        with peak(found, "output"):
            stack.close()
    job = build()
    with peak(found, "resume"), job.open():
        pass
    every = from_all(found)
    return {name: max(own[name] for own in every) for name in found}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    result = measure(sys.argv[1])
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks, {WEIGHTS} MiB of weights: {result}")
    dist.destroy_process_group()
