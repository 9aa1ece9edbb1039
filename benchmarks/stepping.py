"""What each step pays when no save is due: the hooks, and the loader."""

import json
import operator
import random
import shutil
import statistics

import torch
from torch.utils.data import DataLoader

import trainhooks as th
from benchmarks.measure import Row, interleaved, seconds

STEPS = 20_000


def step(options):
    """A step with no save due, on one rank"""
    model = torch.nn.Linear(1, 1)
    hooks = [
        th.CheckpointHook(every_steps=10**9, every_minutes=600, save_last=False),
        th.BestCheckpointHook("val/loss", "min"),
        th.PreemptionHook(deadline_minutes=600),
    ]
    loss = torch.tensor(1.0)
    # The least that a step of training can cost. It has a model of its own, which no run watches.
    bare = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(bare.parameters())

    def train():
        for _ in range(STEPS // 20):
            bare(loss[None]).backward()
            optimizer.step()

    with th.Run(options.folder, model=model, optimizer=torch.optim.AdamW(model.parameters()), hooks=hooks) as run:

        def loop():
            for _ in run.batches(range(STEPS)):
                run.step_end({"loss": loss})

        times = interleaved({"step": lambda: seconds(loop), "train": lambda: seconds(train) * 20}, options.rounds)
        run.epoch_end({"val/loss": 0.0})
    shutil.rmtree(options.folder)
    return [
        Row("run.batches and step_end, three hooks and a metric", times["step"] / STEPS * 1e6, "µs", 20),
        Row("the same / an SGD step of one weight and one bias", times["step"] / times["train"], "x"),
    ]


def history(options):
    """A run of a million steps with two metrics"""
    with th.Run(options.folder, model=torch.nn.Linear(1, 1)) as run:
        for _ in range(steps := int(10**6 * min(options.gigabytes, 1))):
            run.step_end({"loss": random.random(), "lr": random.random()})
    files = sorted(options.folder.glob("journal/*"))

    def line_by_line():
        return [json.loads(line) for file in files for line in file.read_bytes().splitlines()]

    readers = {"history": th.tools.history, "status": th.tools.status, "peer": lambda _: line_by_line()}
    trials = {name: lambda read=read: seconds(lambda: read(options.folder)) for name, read in readers.items()}
    times = interleaved(trials, options.rounds)
    return [
        Row("tools.history", times["history"], "s", 5),
        Row("the same / json.loads on each line", times["history"] / times["peer"], "x"),
        Row("tools.status", times["status"] * 1e3, "ms"),
        Row("journal, for each step", sum(file.stat().st_size for file in files) / steps, "bytes"),
    ]


class Images:
    """A random resized crop, a flip and normalisation."""

    def __init__(self, side, count):
        self.pixels, self.side, self.count = torch.randint(0, 255, (16, 3, side * 2, side * 2)).byte(), side, count

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        top, left, size = random.randrange(self.side // 2), random.randrange(self.side // 2), self.side * 3 // 2
        crop = self.pixels[index % 16, None, :, top : top + size, left : left + size].float()
        image = torch.nn.functional.interpolate(crop, self.side, mode="bilinear")[0]
        return (image.flip(2) if torch.rand(()) < 0.5 else image).div_(255).sub_(0.5), index


def rate_in_turns(theirs, ours):
    """Over one epoch. They take turns batch by batch, so that a change in the machine's speed falls on both."""
    times = {iter(theirs): 0.0, iter(ours): 0.0}
    for number in range(len(ours)):
        for batches in reversed(list(times)) if number % 2 else list(times):
            times[batches] += seconds(batches.__next__)
    return operator.truediv(*times.values())


def loader(options):
    """ResumableLoader"""
    rows = []
    for side, count in ((32, 8192), (224, 1024)):
        for workers in (0, 2):
            loaders = {
                kind: kind(Images(side, count), 32, shuffle=True, num_workers=workers)
                for kind in (DataLoader, th.ResumableLoader)
            }
            if workers:
                trials = {kind: lambda one=one: seconds(lambda: [0 for _ in one]) for kind, one in loaders.items()}
                times = interleaved(trials, options.rounds * 2)
                rate = times[DataLoader] / times[th.ResumableLoader]
            else:
                rate = statistics.median(rate_in_turns(*loaders.values()) for _ in range(options.rounds * 2))
            limit = 0.97 if (side, workers) == (32, 0) else 0.95
            rows.append(Row(f"rate / DataLoader's, {side} px, {workers} workers", rate, "x", limit, at_least=True))

    def seek_after(batches):
        seeking = th.ResumableLoader(range(10**6), 32, shuffle=True, seed=0)
        iterator = iter(seeking)
        for _ in range(batches):
            next(iterator)
        state = seeking.state_dict()
        return lambda: seconds(lambda: (seeking.load_state_dict(state), next(iter(seeking))))

    times = interleaved({batches: seek_after(batches) for batches in (1, 30_000)}, options.rounds)
    return rows + [Row(f"seek past {n:,} batches of a million samples", time * 1e3, "ms") for n, time in times.items()]
