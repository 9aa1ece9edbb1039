"""Gradients at a save: those that a step has yet to use are stored, and the others come back as zeros."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhooks.ranks import Ranks
from trainhooks.state.training import TrainingState, optimized_parameters, plain_optimizer
from trainhooks.tensors.identity import is_dtensor, like, local_part


class GradientWatch:
    """Notes one gradient at each optimizer step. While that one is untouched, no backward pass has come since."""

    def __init__(self, optimizers: Iterable[Any], stack: contextlib.ExitStack) -> None:
        self._used: dict[int, tuple[torch.Tensor, weakref.ref[torch.Tensor], int]] = {}
        for optimizer in map(plain_optimizer, optimizers):
            if hasattr(optimizer, "_optimizer_step_post_hooks"):
                stack.callback(optimizer.register_step_post_hook(self._note).remove)

    def are_spent(self, optimizer: Any) -> bool:
        if (used := self._used.get(id(plain_optimizer(optimizer)))) is None:
            return False
        parameter, gradient, version = used
        return parameter.grad is not None and parameter.grad is gradient() and parameter.grad._version == version

    def _note(self, optimizer: Any, *_: object) -> None:
        # From the end, where the parameters that train usually are.
        for group in reversed(optimizer.param_groups):
            for parameter in reversed(group["params"]):
                if (gradient := parameter.grad) is not None:
                    self._used[id(optimizer)] = parameter, weakref.ref(gradient), gradient._version
                    return


@dataclass(frozen=True)
class Gradients:
    """Pending ones, ``sharded`` or this rank's ``own``; and the names of those that exist but no longer count."""

    sharded: dict[str, torch.Tensor] = field(default_factory=dict)
    own: dict[str, torch.Tensor] = field(default_factory=dict)
    zeros: list[str] = field(default_factory=list)


def sort_gradients(
    state: TrainingState, parameters: Mapping[str, Mapping[str, torch.Tensor]], ranks: Ranks
) -> Gradients:
    """A collective. Without a ``Run`` nothing tells pending from spent, and none is stored."""
    found, watch = Gradients(), state._run.gradients
    for owner, named in parameters.items():
        present = {name: value.grad for name, value in named.items() if value.grad is not None}
        fresh = watch is not None and not watch.are_spent(state._optimizers[owner])
        pending = fresh and any(value.is_sparse or bool(local_part(value).any()) for value in present.values())
        if ranks.maximum([pending])[0]:
            for name, value in present.items():
                (found.sharded if is_dtensor(value) else found.own)[name] = value
        else:
            # After zero_grad(set_to_none=False), an optimizer steps even a parameter that gets no new gradient.
            found.zeros.extend(name for name, value in present.items() if not value.is_sparse)
    return found


def restore_gradients(state: TrainingState, pending: Mapping[str, torch.Tensor], zeros: Iterable[str]) -> None:
    zero = set(zeros)
    for parameters in optimized_parameters(state).values():
        for name, parameter in parameters.items():
            gradient = like(pending.get(name), parameter)
            if gradient is None:
                parameter.grad = torch.zeros_like(parameter) if name in zero else None
            else:
                parameter.grad = gradient if is_dtensor(gradient) else gradient.to(parameter.device)
