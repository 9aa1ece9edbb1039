"""Gradients at a save: those that a step has yet to use are stored, and the others come back as zeros."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from trainhooks.compat import fsdp1
from trainhooks.compat.training import holds_unreduced_gradients, is_fully_sharded, takes_step_hooks, write_count
from trainhooks.errors import MismatchError, UsageError
from trainhooks.formats.trainer_state import RankState
from trainhooks.ranks import Ranks
from trainhooks.state.live import LiveState
from trainhooks.state.parts.optimizers import Parameters, parameters_of, plain_optimizer
from trainhooks.tensors.identity import is_dtensor, like, local_part
from trainhooks.tensors.names import Anatomy

_FLAT = "flat:"


class GradientWatch:
    """Notes one gradient at each optimizer step. While that one is untouched, no backward pass has come since."""

    def __init__(self, live: LiveState, stack: contextlib.ExitStack) -> None:
        self._used: dict[int, tuple[torch.Tensor, weakref.ref[torch.Tensor], int]] = {}
        for optimizer in map(plain_optimizer, live.optimizers.values()):
            if takes_step_hooks(optimizer):
                stack.callback(optimizer.register_step_post_hook(self._note).remove)
        for item in (*live.components.values(), *live.per_rank_components.values()):
            if isinstance(item, torch.amp.GradScaler) and item.is_enabled() and "step" not in vars(item):
                vars(item)["step"] = _NotingStep(item, self._note)
                stack.callback(vars(item).pop, "step")

    def are_spent(self, optimizer: Any) -> bool:
        if (used := self._used.get(id(plain_optimizer(optimizer)))) is None:
            return False
        parameter, gradient, version = used
        return parameter.grad is not None and parameter.grad is gradient() and write_count(parameter.grad) == version

    def _note(self, optimizer: Any, *_: object) -> None:
        # From the end, where the parameters that train usually are.
        for group in reversed(optimizer.param_groups):
            for parameter in reversed(group["params"]):
                if (gradient := parameter.grad) is not None:
                    self._used[id(optimizer)] = parameter, weakref.ref(gradient), write_count(gradient)
                    return


@dataclass(frozen=True)
class _NotingStep:
    """A scaler's ``step``. After an overflow it never calls the optimizer, and yet the gradients are spent."""

    scaler: Any
    note: Callable[[Any], None]

    def __call__(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        result = type(self.scaler).step(self.scaler, optimizer, *args, **kwargs)
        self.note(plain_optimizer(optimizer))
        return result

    def __reduce__(self) -> tuple[Any, ...]:
        # A pickled or copied scaler has nothing to do with this run.
        return functools.partial, (type(self.scaler).step, self.scaler)


@dataclass(frozen=True)
class Gradients:
    """Pending ones, ``sharded`` or this rank's ``own``; and the names of those that exist but no longer count."""

    sharded: dict[str, torch.Tensor] = field(default_factory=dict)
    own: dict[str, torch.Tensor] = field(default_factory=dict)
    zeros: list[str] = field(default_factory=list)


def capture(live: LiveState, anatomy: Anatomy, parameters: Parameters, ranks: Ranks) -> Gradients:
    """A collective. Without a ``Run`` nothing tells pending from spent, and none is stored."""
    refuse_unreduced(anatomy)
    found, pending = Gradients(), {owner for owner, named in parameters.items() if _are_pending(live, owner, named)}
    # Not one collective for each optimizer: the stages of a pipeline need not have as many.
    if ranks.maximum([bool(pending)])[0]:
        pending = pending.union(*ranks.gather_all(pending))
    for owner, named in parameters.items():
        present = {name: value.grad for name, value in named.items() if value.grad is not None}
        if owner in pending:
            for name, value in present.items():
                (found.sharded if is_dtensor(value) else found.own)[_key(name, named[name])] = value
        else:
            # After zero_grad(set_to_none=False), an optimizer steps even a parameter that gets no new gradient.
            found.zeros.extend(name for name, value in present.items() if not value.is_sparse)
    return found


def _are_pending(live: LiveState, owner: str, named: Mapping[str, torch.Tensor]) -> bool:
    if (watch := live.run.gradients) is None or watch.are_spent(live.optimizers[owner]):
        return False
    present = (value.grad for value in named.values() if value.grad is not None)
    return any(value.is_sparse or bool(local_part(value).any()) for value in present)


def refuse_unreduced(anatomy: Anatomy) -> None:
    if any(map(holds_unreduced_gradients, anatomy.of_kind(is_fully_sharded))) or any(
        map(fsdp1.holds_unreduced_gradients, anatomy.of_kind(fsdp1.is_wrapper_class))
    ):
        raise UsageError(
            "FSDP holds gradients that it has not reduced, which cannot be saved. Call step_end, epoch_end "
            "and save only after a backward pass with gradient sync on, or leave the sync on throughout."
        )


def check_flat(live: LiveState, pending: Iterable[str], path: str, *, resharded: bool) -> None:
    """FSDP1's gradients are each rank's stretch of a flat parameter, which fits no other job."""
    named = [item for parameters in parameters_of(live).values() for item in parameters.items()]
    flat = set() if resharded else {_key(name, value) for name, value in named if fsdp1.is_flattened(value)}
    has_flat = any(fsdp1.is_flattened(value) for _, value in named)
    keys = {_key(name, value) for name, value in named}
    if any(key not in flat if key.startswith(_FLAT) else has_flat and key not in keys for key in pending):
        raise MismatchError(
            f"{path} was saved within gradient accumulation, and under FSDP1 its gradients fit only the same wrapping "
            "on as many ranks. Resume with those, or from a checkpoint at an optimizer step."
        )


def _key(name: str, parameter: torch.Tensor) -> str:
    return _FLAT + name if fsdp1.is_flattened(parameter) else name


def need_averaging(live: LiveState, saved: Sequence[RankState | None]) -> bool:
    """Whether ranks saved gradients of their own for parameters that are sharded now."""
    names = {name for own in saved if own is not None for name in own.gradients}
    return bool(names) and any(
        is_dtensor(value) for named in parameters_of(live).values() for name, value in named.items() if name in names
    )


def averaged(saved: Sequence[RankState | None]) -> dict[str, torch.Tensor]:
    """Ranks average their gradients, so the mean on every rank amounts to the same step."""
    mean: dict[str, torch.Tensor] = {}
    for own in filter(None, saved):
        for name, gradient in own.gradients.items():
            share = gradient / len(saved)
            mean[name] = mean[name] + share if name in mean else share
    return mean


def restore(live: LiveState, pending: Mapping[str, torch.Tensor], zeros: Iterable[str]) -> None:
    zero = set(zeros)
    for parameters in parameters_of(live).values():
        for name, parameter in parameters.items():
            gradient, old = like(pending.get(_key(name, parameter)), parameter), parameter.grad
            if gradient is None and name not in zero:
                parameter.grad = None
            # A captured graph, and DDP's buckets, go on writing to the tensor that is there.
            elif old is not None and not old.is_sparse and not (gradient is not None and gradient.is_sparse):
                old.detach().copy_(torch.zeros_like(old) if gradient is None else gradient)
            elif gradient is None:
                parameter.grad = torch.zeros_like(parameter)
            else:
                parameter.grad = gradient if is_dtensor(gradient) else gradient.to(parameter.device, parameter.dtype)
