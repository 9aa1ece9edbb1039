"""A user's script that resumes exactly: three epochs of four steps. Each further argument changes one thing in it."""

import copy
import itertools
import os
import random
import shutil
import sys
import threading
import time

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler, default_collate

import trainhooks as th

out, changes = sys.argv[1], set(sys.argv[2:])
rank = int(os.environ.get("RANK", 0))
if "WORLD_SIZE" in os.environ:
    dist.init_process_group("gloo")
if "no_seed" not in changes:
    torch.manual_seed(rank)


# Not attributes of the data set, which Run would find and save unasked.
GENERATORS = {
    "torch_noise": torch.Generator().manual_seed(1),
    "numpy_noise": np.random.default_rng(2),
    "python_noise": random.Random(3),
}


class Noisy(Dataset):
    def __init__(self, length):
        self.points = torch.linspace(-1, 1, length * 4).reshape(length, 4)

    def __len__(self):
        return len(self.points)

    def __getitem__(self, index):
        of_torch, of_numpy, of_python = GENERATORS.values()
        noise = torch.rand(4, generator=of_torch) + of_numpy.random() + of_python.random()
        return self.points[index] + 0.1 * noise + (np.random.rand() if "numpy_without_seed" in changes else 0)


class Batch:
    """Cannot be pickled, and refers to itself."""

    __slots__ = ("fields", "itself", "lock")

    def __init__(self, samples):
        self.fields, self.lock, self.itself = {"x": [default_collate(samples)]}, threading.Lock(), self


class Meter:
    total = 0.0

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        if "meter_forgets" not in changes:
            self.total = state["total"]


class Counter(Meter, th.Hook):
    def after_step(self, context):
        self.total += 1

    def load_state_dict(self, state):
        if "hook_forgets" not in changes:
            self.total = state["total"]


class Ramp(nn.Module):
    """Only ``calls`` or ``numbers`` has an effect. The rest differs after a resume too."""

    def __init__(self):
        super().__init__()
        self.calls, self.numbers, self.table = 0, itertools.count(), None

    def forward(self, x):
        self.started, self.output = time.time(), x.detach()
        if self.table is None:
            self.table = torch.ones(8)
        self.calls += "counts_calls" in changes
        return x * self.table + 0.1 * (next(self.numbers) if "iterates" in changes else self.calls)


model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 1))
if changes & {"counts_calls", "iterates", "iterates_idly"}:
    model.insert(1, Ramp())
trained = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
ema = copy.deepcopy(nn.Sequential(model[0], model[-1])).requires_grad_(False)
optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=3, gamma=0.5)
data = Noisy(16 if dist.is_initialized() else 8)
sampler = DistributedSampler(data) if dist.is_initialized() else None
loader = DataLoader(data, batch_size=2, shuffle=sampler is None, sampler=sampler, collate_fn=Batch)
meter, timer = Meter(), Meter()
components = {} if "no_ema" in changes else {"ema": ema}
if "timer" in changes:
    components["[red]timer\x1b"] = timer
per_rank = {"meter": meter}
if not changes & {"no_generators", f"no_generators_on_rank_{rank}"}:
    (per_rank if dist.is_initialized() else components).update(GENERATORS)

if "folder_per_launch" in changes:
    out = os.path.join(out, str(os.getpid()))
if "clears_folder" in changes:
    shutil.rmtree(out)
if "needs_new_folder" in changes:
    os.mkdir(os.path.join(out, "logs"))

with th.Run(
    out,
    model=trained,
    optimizer=None if "no_optimizer" in changes else optimizer,
    lr_scheduler=None if "no_scheduler" in changes else scheduler,
    components=components,
    per_rank_components=per_rank,
    hooks=[Counter(), th.CheckpointHook()] if "saves" in changes else [Counter()],
    audit="off" if "no_audit" in changes else "warn",
) as run:
    if "resets_meter" in changes:
        meter.total = 0.0
    if "bumps_meter" in changes:
        meter.total += 1
    for epoch in range(3) if "own_epochs" in changes else run.epochs(3):
        if "stays_in_eval" not in changes:
            model.train()
        if "freezes_once" in changes and epoch == 0:
            model[0].requires_grad_(False)
        if sampler is not None:
            sampler.set_epoch(epoch)
        losses = []
        for batch in loader if "own_batches" in changes else run.batches(loader):
            (x,) = batch.fields["x"]
            prediction = trained(x)
            loss = (prediction - x.sum(1, keepdim=True)).square().mean() + (prediction - ema(x)).square().mean()
            if "varies_late" in changes and run.progress.step == 5:
                loss = loss * (1 + random.SystemRandom().random())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            for average, weight in zip(ema.parameters(), model.parameters(), strict=True):
                average.lerp_(weight.detach(), 0.5)
            meter.total += loss.item()
            timer.total = time.time()
            losses.append(loss.item())
            if "iterates_idly" in changes:
                next(model[1].numbers)
            if "idle_draws" in changes:
                random.random()
            if "crashes" in changes and run.progress.step == 2:
                raise RuntimeError("[bold]out of luck\x1b[2J")
            if "no_step_end" not in changes:
                run.step_end()
            if "counts_late" in changes:
                meter.total += 1
            if "draws_late" in changes:
                torch.rand(1)
        model.eval()
        run.epoch_end({"mean_loss": sum(losses) / max(len(losses), 1)})
if "second_run" in changes:
    with th.Run(os.path.join(out, "second"), model=model):
        raise AssertionError("The check should have ended the script.")
if dist.is_initialized():
    dist.destroy_process_group()
