"""Set up Accelerate, and give each rank its share of the data."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from trainhooks import ResumableLoader, UsageError
from trainhooks.trainer.arguments import choice


def new_accelerator(mixed_precision: object) -> Accelerator:
    # YAML reads a bare `no` as false.
    wanted = "no" if mixed_precision is False else mixed_precision
    precision = None if wanted is None else choice("mixed_precision", wanted, "no", "bf16", "fp16")
    # Without cpu=True, each of torchrun's CPU processes believes that it is rank 0.
    cpu = not torch.accelerator.is_available()
    if cpu and precision == "fp16":
        raise UsageError("mixed_precision='fp16' needs a GPU, and there is none. Use 'bf16'.")
    # Earlier releases set this from three ranks on. Their runs resume exactly only with the buckets that it gives.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=PartialState(cpu=cpu).num_processes > 2)
    return Accelerator(cpu=cpu, mixed_precision=precision, gradient_accumulation_steps=1, kwargs_handlers=[ddp])


def training_share(loader: Iterable[Any], accelerator: Accelerator) -> Iterable[Any]:
    if accelerator.num_processes == 1 or not isinstance(loader, DataLoader) or isinstance(loader, ResumableLoader):
        return loader
    if isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), DistributedSampler):
        return loader
    prepared: Iterable[Any] = accelerator.prepare(loader)
    return prepared


def validation_share(loader: Iterable[Any], accelerator: Accelerator) -> Iterable[Any]:
    """Deal an unshuffled loader's batches to the ranks without padding, so that each sample counts once."""
    batches: Any = getattr(loader, "batch_sampler", None)
    in_order = isinstance(getattr(batches, "sampler", None), SequentialSampler)
    if accelerator.num_processes == 1 or not isinstance(loader, DataLoader) or not in_order:
        return loader
    own = list(batches)[accelerator.process_index :: accelerator.num_processes]
    kept = ("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context")
    return DataLoader(loader.dataset, batch_sampler=own, **{name: getattr(loader, name) for name in kept})
