"""Tensor subclasses that wrap plain tensors, such as torchao's: reach the tensors inside, and copy them."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from trainhooks.tensors.identity import is_dtensor


def is_wrapper(value: object) -> bool:
    """Whether the value's data lies in inner tensors. A DTensor's does too, but it has its own handling everywhere."""
    return isinstance(value, torch.Tensor) and hasattr(value, "__tensor_flatten__") and not is_dtensor(value)


def map_inner(tensor: Any, function: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """A wrapper like this one around ``function`` of each inner tensor. Any other tensor goes to ``function`` itself.

    A wrapper's own ``to`` and ``clone`` cannot be relied on: some hand back the very same inner tensors.
    """
    if not is_wrapper(tensor):
        return function(tensor)
    names, context = tensor.__tensor_flatten__()
    inner = {name: map_inner(getattr(tensor, name), function) for name in names}
    rebuilt: torch.Tensor = type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    return rebuilt


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy on the CPU that shares no memory with the tensor, whatever its class."""

    def copied(inner: torch.Tensor) -> torch.Tensor:
        if type(inner) in (torch.Tensor, torch.nn.Parameter):
            return inner.detach().to("cpu", copy=True)
        # Any other subclass may keep some of its data in attributes.
        result = inner.detach().to("cpu", copy=True)
        for name, value in vars(inner).items():
            vars(result)[name] = host_copy(value) if isinstance(value, torch.Tensor) else copy.copy(value)
        return result

    return map_inner(tensor, copied)
