"""Undo what a trainer's callbacks do to the parameters when the top of a resumed epoch runs again."""

from __future__ import annotations

import copy
from collections.abc import Callable

import torch
from torch.nn import Module

from trainhooks.compat.deepspeed_objects import is_partitioned
from trainhooks.tensors.equality import same_bits
from trainhooks.tensors.identity import is_dense, local_part
from trainhooks.tensors.names import unwrapped_parameters
from trainhooks.weights.receivers import reshard


def with_parameters(put_back: Callable[[], None], model: Module, *, frozen_too: bool) -> Callable[[], None]:
    """Extend ``put_back`` to the parameters and the modules' extra state, of which this keeps a copy in host memory."""
    copies = {name: value.to("cpu", copy=True) for name, value in _values(model, frozen_too=frozen_too).items()}
    owners = [module for module in model.modules() if type(module).set_extra_state is not Module.set_extra_state]
    extras = [(module, copy.deepcopy(module.get_extra_state())) for module in owners]

    def put_all_back() -> None:
        for name, value in _values(model, frozen_too=True).items():
            if name in copies and value.shape == copies[name].shape and not same_bits(value, copies[name]):
                value.copy_(copies[name])
        for module, extra in extras:
            module.set_extra_state(extra)
        put_back()

    return put_all_back


def _values(model: Module, *, frozen_too: bool) -> dict[str, torch.Tensor]:
    reshard(model)
    parameters = {name: item for name, item in unwrapped_parameters(model).items() if frozen_too or item.requires_grad}
    values = {name: local_part(item).detach() for name, item in parameters.items() if not is_partitioned(item)}
    return {name: value for name, value in values.items() if is_dense(value) and not value.is_meta}
