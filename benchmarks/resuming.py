"""What a verified resume costs, beside unverified loads."""

import ctypes
import gc
import multiprocessing
import os
import shutil
import time

import safetensors.torch
import torch

import trainhooks as th
from benchmarks.measure import Row, interleaved
from benchmarks.workload import Workload
from trainhooks.storage.direct import allocate
from trainhooks.storage.pages import POPULATE_WRITE, advise


def ours(workload, folder, stop):
    with th.Run(folder / "run", model=workload.model, optimizer=workload.optimizer):
        stop()


def torch_load(workload, folder, stop):
    state = torch.load(folder / "state.pth", weights_only=True)
    workload.model.load_state_dict(state["model"])
    workload.optimizer.load_state_dict(state["optimizer"])
    stop()


def torch_load_alone(workload, folder, stop):
    state = torch.load(folder / "state.pth", weights_only=True)
    stop()
    del state


def from_safetensors(workload, folder, stop, keep=torch.clone):
    """An optimizer keeps the tensors that it is given, and these are views of the file. So they are cloned."""
    tensors = safetensors.torch.load_file(folder / "state.safetensors")
    workload.model.load_state_dict({name: tensors.pop(name) for name in workload.model.state_dict()})
    state = workload.optimizer.state_dict()
    for name, tensor in tensors.items():
        index, key = name.split(".")
        state["state"].setdefault(int(index), {})[key] = keep(tensor)
    workload.optimizer.load_state_dict(state)
    stop()


def left_in_the_file(workload, folder, stop):
    """The moments are not even read: the first step pays for that."""
    from_safetensors(workload, folder, stop, keep=lambda tensor: tensor)


LOADS = {
    "trainhooks": (ours, "run/*.pth"),
    "torch.load": (torch_load, "state.pth"),
    "torch.load without load_state_dict": (torch_load_alone, "state.pth"),
    "safetensors": (from_safetensors, "state.safetensors"),
    "safetensors, moments left in the file": (left_in_the_file, "state.safetensors"),
}


def blank_transformer(gigabytes):
    return Workload.transformer(gigabytes, stepped=False)


def blank_small_tensors(count):
    return Workload.around(Workload.small_tensors(count).model, stepped=False)


def back_free_memory(size):
    """A virtual machine may have given its free pages to the host, and then any load takes several times as long."""
    with allocate(size) as memory:
        advise(ctypes.addressof(ctypes.c_char.from_buffer(memory)), size, POPULATE_WRITE)


def trial(name, warm, folder, build, size):
    """The seconds until training could begin."""
    workload, (load, files), ends = build(size), LOADS[name], []
    for path in folder.glob(files):
        with open(path, "rb", buffering=0) as file:
            if not warm:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and file.read(1 << 20):
                pass
    # This touches the objects that a forked process shares with its parent, as a real launch has no need to.
    gc.collect()
    back_free_memory(2 * sum(path.stat().st_size for path in folder.glob(files)))
    start = time.perf_counter()
    load(workload, folder, lambda: ends.append(time.perf_counter()))
    return ends[0] - start


def write(workload, folder):
    with th.Run(folder / "run", model=workload.model, optimizer=workload.optimizer, background=False) as run:
        run.save()
    torch.save(workload.state(), folder / "state.pth")
    safetensors.torch.save_file(workload.tensors(), folder / "state.safetensors")
    os.sync()
    return workload.gigabytes


def timed(names, rounds, *arguments):
    """Each trial gets a new process, as a real resume does."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["trainhooks.run.run", "torch._dynamo"])
    with context.Pool(1, maxtasksperchild=1) as pool:
        return interleaved({name: lambda name=name: pool.apply(trial, (name, *arguments)) for name in names}, rounds)


def resume(options):
    """Resume into live objects"""
    folder, rows = options.folder, []
    gigabytes = write(Workload.transformer(options.gigabytes), folder)
    warm = {"torch.load": 0.6, "safetensors": 1.25, "safetensors, moments left in the file": None}
    for cache, limits in (("warm", warm), ("cold", {"torch.load": 1.0})):
        times = timed(
            ["trainhooks", *limits], options.rounds, cache == "warm", folder, blank_transformer, options.gigabytes
        )
        rows += [Row(f"{name}, {cache} cache", value / gigabytes, "s/GB") for name, value in times.items()]
        rows += [
            Row(f"ours / {name}, {cache}", times["trainhooks"] / times[name], "x", limits[name]) for name in limits
        ]
    shutil.rmtree(folder)
    count = max(round(20_000 * min(options.gigabytes, 1)), 8)
    write(Workload.small_tensors(count), folder)
    limits = {"torch.load": 0.5, "torch.load without load_state_dict": None}
    times = timed(["trainhooks", *limits], options.rounds, True, folder, blank_small_tensors, count)
    shutil.rmtree(folder)
    rows.append(Row(f"trainhooks, {count:,} small tensors", times["trainhooks"], "s"))
    return rows + [Row(f"the same / {name}", times["trainhooks"] / times[name], "x", limits[name]) for name in limits]
