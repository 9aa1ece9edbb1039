"""What torch's optimizers, DDP, FSDP2 and DTensor know about a training step, and offer no public way to ask."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def write_count(tensor: torch.Tensor) -> int:
    """Autograd's count of in-place changes, by which a gradient shows that a backward pass has added to it."""
    return tensor._version


def takes_step_hooks(optimizer: Any) -> bool:
    """Some optimizers skip ``Optimizer.__init__``, and so inherit a ``register_step_post_hook`` that fails."""
    return hasattr(optimizer, "_optimizer_step_post_hooks")


def spare_the_search(optimizer: Any, state: Any) -> None:
    """Change a state that is about to be loaded, so that the load takes time in proportion to its size.

    For each tensor, torch's ``load_state_dict`` searches the lists of the groups' parameters. A range answers at once.
    """
    is_torchs = getattr(optimizer.load_state_dict, "__func__", None) is torch.optim.Optimizer.load_state_dict
    if is_torchs and not getattr(optimizer, "_optimizer_load_state_dict_pre_hooks", True):
        start = 0
        for group in state["param_groups"]:
            numbers = range(start, start := start + len(group["params"]))
            if group["params"] == list(numbers):
                group["params"] = numbers


def mark_as_stepped(optimizer: Any) -> None:
    """Keep a scheduler from warning that it was stepped first, when a resumed epoch has no batches left."""
    optimizer._opt_called = True


def is_fully_sharded(kind: type) -> bool:
    """Whether this is the class that FSDP2 has given to a module."""
    return hasattr(kind, "_get_fsdp_state")


def holds_unreduced_gradients(module: Any) -> bool:
    """While its sync is off, FSDP2 keeps gradients to itself, and ``.grad`` shows nothing of them."""
    if not is_fully_sharded(type(module)):
        return False
    fsdp, held = module._get_fsdp_state(), []
    for group in filter(None, getattr(fsdp, "_fsdp_param_groups", None) or [fsdp._fsdp_param_group]):
        held.append(group._partial_reduce_output)
        for parameter in group.fsdp_params:
            whole = getattr(parameter, "_unsharded_param", None)
            held += [parameter.unsharded_accumulated_grad, getattr(whole, "grad", None)]
    return any(gradient is not None for gradient in held)


def with_local_part(sharded: DTensor, local: torch.Tensor) -> DTensor:
    """A DTensor like ``sharded`` around a copy of its shard, which stays where it is. ``from_local`` would move it."""
    return type(sharded)(local, sharded._spec, requires_grad=False)
