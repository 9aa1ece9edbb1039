"""A loop of steps with no epochs and no loader, of nanoGPT's kind.

    python examples/step_loop.py runs/steps

Stop it at any moment and run the same command: it ends with the same bits. That holds because the batches, the
learning rate and the evaluations are all computed from the number of the step.
"""

import logging
import math
import sys

import numpy as np
import torch
from torch import nn

import trainhooks as th

STEPS, WARM_UP, EVALUATE_EVERY = 24, 4, 6
MICRO_STEPS, BATCH, CONTEXT = 2, 16, 4
SEED = 0
TEXT = torch.tensor(list(b"the quick brown fox jumps over the lazy dog. " * 50))
SPLITS = (TEXT[:2000], TEXT[2000:])
TRAIN, VALIDATION = 0, 1


def get_batch(split, number):
    """The same number gives the same batch, so it does not matter when it is fetched. With DDP, add the rank."""
    tokens = SPLITS[split]
    starts = np.random.default_rng([SEED, split, number]).integers(len(tokens) - CONTEXT, size=BATCH)
    windows = torch.stack([tokens[start : start + CONTEXT + 1] for start in starts])
    return windows[:, :-1], windows[:, -1]


def learning_rate(step):
    if step < WARM_UP:
        return 0.03 * (step + 1) / WARM_UP
    return 0.015 * (1 + math.cos(math.pi * (step - WARM_UP) / (STEPS - WARM_UP)))


@torch.no_grad()
def evaluate(model):
    model.eval()
    losses = [nn.functional.cross_entropy(model(x), y) for x, y in (get_batch(VALIDATION, n) for n in range(4))]
    model.train()
    return torch.stack(losses).mean()


def train(directory, more_hooks=()):
    torch.manual_seed(SEED)
    model = nn.Sequential(nn.Embedding(128, 16), nn.Flatten(), nn.Dropout(0.1), nn.Linear(16 * CONTEXT, 128))
    optimizer = torch.optim.AdamW(model.parameters())
    hooks = [th.CheckpointHook(every_steps=EVALUATE_EVERY, keep_last=2), th.PreemptionHook(), *more_hooks]
    with th.Run(directory, model=model, optimizer=optimizer, hooks=hooks) as run:
        # Within the block, where the step is known: after a resume it is not 0.
        x, y = get_batch(TRAIN, run.progress.step * MICRO_STEPS)
        while (step := run.progress.step) < STEPS and not run.should_stop:
            for group in optimizer.param_groups:
                group["lr"] = learning_rate(step)
            for micro_step in range(MICRO_STEPS):
                loss = nn.functional.cross_entropy(model(x), y) / MICRO_STEPS
                x, y = get_batch(TRAIN, step * MICRO_STEPS + micro_step + 1)  # Fetched ahead, while a GPU works.
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            # Before step_end, which may exit: what comes after it would be lost in a resume.
            metrics = {"val/loss": evaluate(model)} if (step + 1) % EVALUATE_EVERY == 0 else None
            run.step_end(metrics)
    return model


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    train(sys.argv[1])
