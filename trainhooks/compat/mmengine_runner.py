"""What mmengine's runner, loops and optimizer wrappers keep in private, and an exact resume needs."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from mmengine.dataset import DefaultSampler, InfiniteSampler, worker_init_fn
from mmengine.runner import BaseLoop, Runner
from torch.utils.data import BatchSampler, DataLoader

from trainhooks.compat.patches import replaced

# The place within accumulation, the count that a scheduler checks, and the group that holds the base rate.
WRAPPER_STATE = ("_inner_count", "_global_step", "base_param_settings")


def built_train_loop(runner: Runner) -> Any:
    """``runner.train_loop`` would build one, with its data set, for a runner that only tests."""
    return runner._train_loop if isinstance(runner._train_loop, BaseLoop) else None


def resumes_by_itself(runner: Runner) -> bool:
    return bool(runner._resume or runner.iter)


def has_chosen_seed(runner: Runner) -> bool:
    """Without a seed in ``randomness``, ``runner.seed`` is drawn anew at each launch."""
    return runner._randomness_cfg.get("seed") is not None


def set_counters(loop: Any, epoch: int, iteration: int) -> None:
    loop._epoch, loop._iter = epoch, iteration


def update_val_interval(loop: Any) -> None:
    loop._decide_current_val_interval()


class FirstPass:
    """The pass that IterBasedTrainLoop begins as it is built. Beginning another would change the random draws."""

    def __init__(self, loop: Any) -> None:
        self._loader, self._begun = loop.dataloader, loop.dataloader_iterator._iterator
        loop.dataloader_iterator._iterator = None
        # A loader with an __iter__ of its own, such as ResumableLoader, is simply started again.
        self._is_plain = type(self._loader).__iter__ is DataLoader.__iter__
        if self._is_plain:
            self._loader._iterator = None
        if not self._is_plain or _can_start_again(self._loader):
            # Its workers go. Those that start within a run are protected from the signal that stops the job.
            self._begun = None
            if isinstance(sampler := getattr(self._loader, "sampler", None), InfiniteSampler):
                sampler.indices = sampler._indices_of_rank()

    @contextlib.contextmanager
    def taken_up(self) -> Iterator[None]:
        """Within the block, iterating over the loader gives this pass."""
        if not self._is_plain:
            yield
            return
        if self._begun is None:
            with torch.random.fork_rng(devices=[]):
                self._begun = self._loader._get_iterator()
        with replaced(self._loader, "_get_iterator", itertools.repeat(self._begun).__next__):
            yield

    def drop(self) -> None:
        self._begun = None


def _can_start_again(loader: Any) -> bool:
    """Whether the loader has workers, and only mmengine's seed decides what they give."""
    return bool(
        loader.num_workers
        and loader.generator is None
        and getattr(loader.worker_init_fn, "func", None) is worker_init_fn
        and type(loader.sampler) in (DefaultSampler, InfiniteSampler)
        and type(loader.batch_sampler) is BatchSampler
    )
