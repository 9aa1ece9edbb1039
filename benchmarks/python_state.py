"""What state costs that is made of many Python objects or small arrays, beside ``torch.save`` of the same."""

import collections
import multiprocessing
import shutil
from pathlib import Path

import numpy as np
import torch

import trainhooks as th
from benchmarks.measure import Row, interleaved, seconds
from benchmarks.memory import resident


def transitions(count):
    observations = np.random.default_rng(0).random((count, 2, 4), dtype="float32")
    return collections.deque((before.copy(), 1, 1.0, after.copy()) for before, after in observations)


class Items:
    def __init__(self, items):
        self.items = items

    def state_dict(self):
        return {"items": self.items}

    def load_state_dict(self, state):
        self.items = state["items"]


def opened(folder, items):
    return th.Run(folder, model=torch.nn.Linear(4, 1), components={"items": Items(items)}, hooks=[])


def stall_ratio(items, options):
    with opened(options.folder, items) as run:

        def ours():
            run.step_end()
            stall = seconds(run.save)
            run.wait()
            return stall

        def theirs():
            return seconds(lambda: torch.save({"items": items}, options.folder / "peer"))

        times = interleaved({ours: ours, theirs: theirs}, options.rounds)
    shutil.rmtree(options.folder)
    return times[ours] / times[theirs]


def save_with_trainhooks(folder, items):
    with opened(folder, items) as run:
        run.save()
    return th.list_checkpoints(folder)[-1].size


def save_with_torch(folder, items):
    folder.mkdir(parents=True)
    torch.save({"items": items}, folder / "peer")
    return (folder / "peer").stat().st_size


def memory_and_disk(save, folder, count):
    save(folder / "pays for the imports", transitions(1))
    items = transitions(count)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    size = save(folder / "measured", items)
    return max(resident("VmHWM") - before, 1), size


def python_state(options):
    """A component with many small values / torch.save"""
    count = max(round(10_000 * min(options.gigabytes, 1)), 1)
    states = {
        f"{10 * count:,} floats": [1 / (n + 1) for n in range(10 * count)],
        f"{2 * count:,} small dicts": [{"step": n, "loss": 1 / (n + 1)} for n in range(2 * count)],
        f"{count:,} transitions with arrays": transitions(count),
    }
    rows = [Row(f"stall, {name}", stall_ratio(items, options), "x", 1) for name, items in states.items()]
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trainhooks.run.run", "torch._dynamo"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        ours, theirs = (
            pool.apply(memory_and_disk, (save, options.folder / save.__name__, count))
            for save in (save_with_trainhooks, save_with_torch)
        )
    costs = zip(("peak memory", "bytes on disk"), ours, theirs, strict=True)
    return rows + [Row(f"{name}, those transitions", one / other, "x", 2) for name, one, other in costs]
