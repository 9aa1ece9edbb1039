"""Keep a pipeline's trial passes, which each launch makes anew, from changing the run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from trainhooks.compat.pipelining import around_trial_passes, keep_gradients
from trainhooks.compat.torch_modules import buffer_table
from trainhooks.data import random_state
from trainhooks.tensors.identity import local_part


def undo_trial_passes(stack: contextlib.ExitStack) -> None:
    """The first launch's too: later stages try uninitialised memory, which would end up in BatchNorm's statistics."""
    around_trial_passes(_undone, stack)
    keep_gradients(stack)


@contextlib.contextmanager
def _undone(stage: Module) -> Iterator[None]:
    random = random_state.capture()
    tables: list[Any] = [buffer_table(module) for module in stage.modules()]
    held = [(table, name, value) for table in tables for name, value in table.items() if value is not None]
    copies = [local_part(value).detach().clone() for _, _, value in held]
    yield
    random_state.restore(random)
    for (table, name, value), copy in zip(held, copies, strict=True):
        table[name] = value
        # Past autograd, which keeps BatchNorm's statistics from the forward trial for the backward one.
        if local_part(value).shape == copy.shape and 0 not in copy.stride() + local_part(value).stride():
            local_part(value).data.copy_(copy)
