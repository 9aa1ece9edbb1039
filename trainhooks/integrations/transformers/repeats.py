"""A resume announces the training and the open epoch again, for what callbacks set up there. This undoes the rest."""

from __future__ import annotations

import contextlib
import copy
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch


def random_state(device: torch.device) -> Callable[[], None]:
    """Return a function that sets the global generators as they are now."""
    python, numpy, host = random.getstate(), np.random.get_state(legacy=False), torch.get_rng_state()
    module = None if device.type == "cpu" else torch.get_device_module(device)
    on_device = None if module is None else module.get_rng_state(device)

    def restore() -> None:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        if module is not None:
            module.set_rng_state(on_device, device)

    return restore


@contextlib.contextmanager
def undone(trainer: Any, event: str, components: Iterable[Any]) -> Iterator[None]:
    """What the event does to the weights, the optimizer's settings and the components is in the checkpoint already."""
    owners = {getattr(getattr(item, event), "__module__", "") for item in trainer.callback_handler.callbacks}
    # The copies are not for free, and transformers' own callbacks only report.
    if all(owner.startswith("transformers.") for owner in owners):
        yield
        return
    objects = [item for item in (trainer.lr_scheduler, *components) if hasattr(item, "state_dict")]
    states = [copy.deepcopy(item.state_dict()) for item in objects]
    groups = trainer.optimizer.param_groups
    settings = [copy.deepcopy({key: group[key] for key in group if key != "params"}) for group in groups]
    # A callback may also unfreeze what the optimizer has held from the start.
    trained = [value for group in groups for value in group["params"]]
    stored = trainer.model.state_dict().keys()
    tensors = [*trained, *(value for name, value in trainer.model.named_buffers() if name in stored)]
    copies = [value.detach().to("cpu", copy=True) for value in tensors]
    yield
    for value, before in zip(tensors, copies, strict=True):
        value.detach().copy_(before)
    for item, state in zip(objects, states, strict=True):
        item.load_state_dict(state)
    for group, values in zip(groups, settings, strict=False):
        group.update(values)
