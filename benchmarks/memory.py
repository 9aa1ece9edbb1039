"""Peak resident memory beyond the live state, each case in a process of its own."""

import multiprocessing
import re
import shutil
from pathlib import Path

import trainhooks as th
from benchmarks.measure import Row
from benchmarks.workload import Workload


def resident(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def extra_bytes(case, folder, gigabytes):
    workload = Workload.transformer(gigabytes, stepped=case != "resume")
    run = th.Run(folder, model=workload.model, optimizer=workload.optimizer, background=case != "foreground")
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    with run:
        for _ in range(0 if case == "resume" else 2):
            run.step_end()
            run.save()
    # What a resume leaves behind is the optimizer's state, which is live and not extra.
    return resident("VmHWM") - (resident("VmRSS") if case == "resume" else before), workload.gigabytes * 1e9


def memory(options):
    """Extra memory at the peak"""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        (foreground, _), (background, size), (resume, _) = (
            pool.apply(extra_bytes, (case, options.folder / folder, options.gigabytes))
            for case, folder in (("foreground", "a"), ("background", "b"), ("resume", "b"))
        )
    shutil.rmtree(options.folder)
    return [
        Row("foreground save", foreground / 1e6, "MB", 128),
        Row("background save", background / size, "x the state", 1.1),
        Row("resume, mapped file pages included", resume / size, "x the state", 1.1),
    ]
