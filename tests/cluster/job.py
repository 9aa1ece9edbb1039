"""The job that the cluster runs: DDP on two ranks, until the file ``NAME.last`` says at which step to end."""

import argparse
import os
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import trainhooks as th
from tests.training import Augmented, Net, seed_everything

TIMEOUT = timedelta(seconds=10)


def note(name, *words):
    with open(name, "a") as file:
        file.write(" ".join(map(str, words)) + "\n")


class Errand(th.Hook):
    def __init__(self, name):
        self.last, self.saves = Path(f"{name}.last"), f"{name}.saves"

    def after_step(self, context):
        if context.is_leader and self.last.exists() and context.progress.step >= int(self.last.read_text() or 0):
            context.request_stop("the last step")

    def after_save(self, context, checkpoint):
        if context.is_leader:
            note(self.saves, os.getpid())


def train(name, folder, step_seconds):
    rank = dist.get_rank()
    seed_everything(rank)
    model = torch.nn.parallel.DistributedDataParallel(Net())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
    loader = DataLoader(Augmented(), batch_size=2, shuffle=True)
    hooks = [th.CheckpointHook(every_epochs=None, every_steps=10, keep_last=2), th.PreemptionHook(), Errand(name)]
    with th.Run(folder, model=model, optimizer=optimizer, lr_scheduler=scheduler, hooks=hooks) as run:
        note(f"{name}.rank{rank}", os.getpid(), os.getppid())
        for _ in run.epochs(10**9):
            for x, y in run.batches(loader):
                began = time.monotonic()
                loss = torch.nn.functional.mse_loss(model(x), y)
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                # In place of an accelerator's work, which would leave the CPUs to the cluster just the same.
                time.sleep(step_seconds)
                if rank == 0:
                    note(f"{name}.steps", run.progress.step + 1, time.monotonic() - began)
                run.step_end({"loss": loss})
            scheduler.step()
    if rank == 0:
        result = {
            "model": model.state_dict(),
            "optimizer": optimizer.state_dict()["state"],
            "output": dict(th.load_weights(f"{folder}/output")),
            "history": [(row["step"], row["loss"]) for row in th.tools.history(folder)],
        }
        torch.save(result, f"{name}.pth")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("name")
    parser.add_argument("folder")
    parser.add_argument("step_seconds", type=float)
    options = parser.parse_args()
    dist.init_process_group("gloo", timeout=TIMEOUT)
    train(**vars(options))
    dist.destroy_process_group()
