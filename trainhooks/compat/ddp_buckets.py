"""Read and set how DDP groups gradients into buckets, which decides the order in which the ranks' terms are added.

DDP's reducer lays its buckets out anew once in a process, after its first backward pass, and at that point has rank 0
broadcast the layout. It offers no other way in, so a stand-in for its process group listens to that broadcast, or
answers it. Nothing here talks to another rank, runs a hook or touches autograd.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

# For each bucket, the numbers of its parameters, counted in the model's order.
Layout = list[list[int]]


def has_buckets(wrapper: Any) -> bool:
    """It has none if it leaves all gradients to a delayed all-reduce, or to the compiler."""
    return hasattr(wrapper, "reducer") and not wrapper._use_python_reducer


def moves_buckets(wrapper: Any) -> bool:
    return bool(wrapper.static_graph or not wrapper.find_unused_parameters)


def hook_states(wrapper: Any) -> list[Any]:
    """What was given to ``register_comm_hook`` beside the hook."""
    return [state for _, state in wrapper._comm_hooks]


class Buckets:
    """One wrapper's buckets, as they are now."""

    def __init__(self, wrapper: Any, buckets: Sequence[Any]) -> None:
        self._wrapper, self._buckets = wrapper, buckets
        held = {id(parameter) for bucket in buckets for parameter in bucket.parameters()}
        self.parameters = [parameter for parameter in wrapper.module.parameters() if id(parameter) in held]
        self._numbers = {id(parameter): number for number, parameter in enumerate(self.parameters)}
        self._complete = len(held) == len(self.parameters)

    @classmethod
    def of(cls, wrapper: Any) -> Buckets | None:
        """None if they cannot be read: a sparse gradient has yet to come, or the model has lost a parameter."""
        try:
            with _WithoutCopies():  # type: ignore[no-untyped-call]
                found = cls(wrapper, wrapper.reducer._get_zeros_like_grad_buckets())
        except RuntimeError:
            return None
        return found if found._complete else None

    def next_layout(self) -> Layout | None:
        """That of the next backward pass, on the first rank of DDP's group. None if later ones are in doubt."""
        wrapper = self._wrapper
        if not wrapper._has_rebuilt_buckets:
            if planned := _planned(wrapper):
                return planned
            # A static graph takes two passes to settle, and a new process cannot be told that it has made one.
            if wrapper.static_graph and wrapper._static_graph_delay_allreduce_enqueued:
                return None
        return [[self._numbers[id(parameter)] for parameter in bucket.parameters()] for bucket in self._buckets]

    def settle(self, layout: Layout) -> None:
        """Give a wrapper that has not made a backward pass this layout for good. Any other stays as it is."""
        wrapper = self._wrapper
        if wrapper._has_rebuilt_buckets or _planned(wrapper) or not self._admit(layout):
            return
        wrapper.reducer._push_all_rebuilt_params()
        with _talking_to(wrapper, _Answering(layout)), torch.inference_mode(False):
            wrapper._has_rebuilt_buckets = wrapper.reducer._rebuild_buckets()

    def places(self) -> Iterator[tuple[int, torch.Tensor]]:
        """Each dense gradient's place in its bucket, by the number of its parameter."""
        for bucket in self._buckets:
            flat, parameters = bucket.buffer(), bucket.parameters()
            if flat.is_sparse:
                continue
            if parameters[0].is_complex():
                flat = flat.view(parameters[0].dtype)
            for parameter, part in zip(parameters, flat.split([item.numel() for item in parameters]), strict=True):
                strides = torch.empty_like(parameter, device="meta").stride()
                yield self._numbers[id(parameter)], part.as_strided(parameter.shape, strides)

    def _admit(self, layout: Layout) -> bool:
        """The reducer drops its buckets before it checks the new ones."""
        numbers = list(itertools.chain.from_iterable(layout))
        if any(type(number) is not int for number in numbers) or sorted(numbers) != list(range(len(self.parameters))):
            return False
        kinds = [(parameter.dtype, parameter.device) for parameter in self.parameters]
        return all(len({kinds[number] for number in bucket}) == 1 for bucket in layout)


class _WithoutCopies(TorchDispatchMode):
    """The reducer shows its buckets only as zeros of their size, which would take as much memory as the gradients."""

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is torch.ops.aten.zeros_like.default else function(*args, **(kwargs or {}))


class _Overheard(Exception):
    """Ends a rebuild before it has changed anything."""


class _Listening(dist.ProcessGroup):
    """The reducer sends all the numbers with the count of buckets, and then the buckets' lengths."""

    def __init__(self) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self.heard: list[list[int]] = []

    def broadcast(self, tensors: Any, options: Any = None) -> Any:  # type: ignore[override]
        self.heard.append(tensors[0].tolist())
        if len(self.heard) == 2:
            raise _Overheard
        return _done(tensors)


class _Answering(dist.ProcessGroup):
    def __init__(self, layout: Layout) -> None:
        super().__init__(0, 1)  # type: ignore[call-arg]
        self._answers = iter([[*itertools.chain.from_iterable(layout), len(layout)], list(map(len, layout))])

    def broadcast(self, tensors: Any, options: Any = None) -> Any:  # type: ignore[override]
        tensors[0].copy_(torch.tensor(next(self._answers), device="cpu"))
        return _done(tensors)


def _planned(wrapper: Any) -> Layout | None:
    """The layout that this rank would propose at its next forward pass, if a rebuild is due."""
    group = _Listening()
    # Under DDP_SET_LAST_BUCKET_CAP each attempt reverses the reducer's list, so a second one puts that back.
    for listener in (group, _Listening()):
        # The error is that of an unfinished backward pass, which DDP raises again at the next forward pass.
        with _talking_to(wrapper, listener), contextlib.suppress(_Overheard, RuntimeError):
            wrapper.reducer._rebuild_buckets()
    if len(group.heard) < 2:
        return None
    numbers = iter(group.heard[0])
    return [list(itertools.islice(numbers, length)) for length in group.heard[1]]


@contextlib.contextmanager
def _talking_to(wrapper: Any, group: dist.ProcessGroup) -> Iterator[None]:
    wrapper.reducer._update_process_group(group)
    try:
        yield
    finally:
        wrapper.reducer._update_process_group(wrapper.process_group)


def _done(result: Any) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(result)
    return torch._C._distributed_c10d._create_work_from_future(future)  # type: ignore[attr-defined]
