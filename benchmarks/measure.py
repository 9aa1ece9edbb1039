"""Medians of interleaved runs, and the rows that report them."""

import contextlib
import os
import random
import shutil
import statistics
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Row:
    """One figure. ``limit`` is the target that it should not pass (with ``at_least``, not fall below)."""

    name: str
    value: float
    unit: str
    limit: float | None = None
    at_least: bool = False

    @property
    def target(self):
        if self.limit is None:
            return ""
        met = self.value >= self.limit if self.at_least else self.value <= self.limit
        return f"{'≥' if self.at_least else '≤'} {self.limit:g}: {'met' if met else 'MISSED'}"


def seconds(action):
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def interleaved(trials, rounds, few=()):
    """Each trial returns its own time. The first round only warms up, and each round has another order.

    To spare the disk, those in ``few`` run only in the first and the middle round, and get the better of their times.
    """
    times = {name: [] for name in trials}
    shuffler = random.Random(0)
    for index in range(rounds + 1):
        for name in shuffler.sample(list(trials), len(trials)):
            if name not in few or index in (0, (rounds + 1) // 2):
                times[name].append(trials[name]())
    return {name: min(values) if name in few else statistics.median(values[1:]) for name, values in times.items()}


@contextlib.contextmanager
def off_the_disk(options, gigabytes):
    """A folder for files whose writing is not what is timed: in memory, if that has room for so much."""
    has_room = os.path.isdir(_MEMORY) and shutil.disk_usage(_MEMORY).free > gigabytes * 1e9
    with tempfile.TemporaryDirectory(prefix="bench-", dir=_MEMORY if has_room else options.folder.parent) as folder:
        yield Path(folder)
