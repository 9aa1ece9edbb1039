"""Keep restored state as it is while code that ran before the save runs again."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

import torch
from torch.nn import Module

from trainhooks.formats import plain
from trainhooks.state.glance import Glance
from trainhooks.state.live import LiveState, stateful_objects
from trainhooks.state.parts.objects import Spare
from trainhooks.state.structure.tensors import as_stored, rebuild
from trainhooks.tensors.equality import same_bits
from trainhooks.tensors.identity import is_dense
from trainhooks.tensors.names import unwrapped_buffers
from trainhooks.tensors.subclasses import host_copy
from trainhooks.weights.mismatches import summarise
from trainhooks.weights.receivers import survey

log = logging.getLogger(__name__)


def hold(live: LiveState) -> Callable[[], None]:
    """Return a function that undoes any later change to components, schedulers, buffers and optimizers' settings."""
    spares = [Spare(live, name, item) for name, item in stateful_objects(live, hooks=False).items()]
    groups = [group for optimizer in live.optimizers.values() for group in getattr(optimizer, "param_groups", ())]
    settings = [plain.map_tensors({**group, "params": None}, torch.clone) for group in groups]
    put_back_found = live.run.audit.hold() if live.run.audit else lambda: None
    tensors = [{key: value for key, value in group.items() if isinstance(value, torch.Tensor)} for group in groups]
    put_back_model = _hold_model(live)

    def put_back() -> None:
        for spare in spares:
            spare.put_back()
        for group, values, held in zip(groups, settings, tensors, strict=True):
            # A captured graph reads a learning rate that is a tensor from where it has always been.
            for key, tensor in held.items():
                if not same_bits(tensor, values[key]):
                    tensor.detach().copy_(values[key])
            group.update({**values, **held, "params": group["params"]})
        put_back_model()
        put_back_found()

    return put_back


def _hold_model(live: LiveState) -> Callable[[], None]:
    """The buffers, such as a pruning mask, are copied. Parameters and moments are too large, and only watched."""
    model = live.model
    saved = survey(model).tensors
    buffers = {name: value for name, value in unwrapped_buffers(model).items() if name in saved and _has_values(value)}
    buffers, large = plain.map_tensors(buffers, host_copy), Glance(live, only_large=True)

    def put_back() -> None:
        _put_back_buffers(model, buffers)
        if changed := [name.removeprefix("model.") for name in large.changed()]:
            log.warning(
                "The top of the resumed epoch ran again and changed the restored %s, so the run now differs from an "
                "unbroken one. Do that there only if run.progress.batch == 0.",
                summarise(changed),
            )

    return put_back


def _put_back_buffers(model: Module, values: dict[str, torch.Tensor]) -> None:
    now, reshaped = unwrapped_buffers(model), {}
    for name, value in values.items():
        if name not in now or (now[name].shape, now[name].dtype) != (value.shape, value.dtype):
            reshaped[name] = as_stored(value, new_dtype=True)
        elif not same_bits(now[name], value):
            now[name].detach().copy_(value)
    rebuild(model, {name: values[name] for name in reshaped}, reshaped, contextlib.ExitStack())


def _has_values(tensor: torch.Tensor) -> bool:
    return is_dense(tensor) and not tensor.is_meta
