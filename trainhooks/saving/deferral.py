"""Which of the job's tensors a save may read after its stall has ended. ``pending`` does the reading."""

from __future__ import annotations

import logging
import os
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch

from trainhooks.compat import lazy_copies
from trainhooks.compat.training import takes_step_hooks
from trainhooks.errors import UsageError
from trainhooks.saving.pending import WORD, Pending
from trainhooks.state.live import LiveState
from trainhooks.state.parts.optimizers import plain_optimizer
from trainhooks.tensors.identity import is_dense, local_part
from trainhooks.tensors.names import unwrapped_parameters

log = logging.getLogger(__name__)

VARIABLE = "TRAINHOOKS_DEFER"
_DEVICES = {"off": (), "cpu": ("cpu",), "cuda": ("cpu", "cuda")}
# The reasons of saves that may as well be taken a step later. The last is the Hugging Face Trainer's.
_REPEATABLE = frozenset({"every_steps", "every_minutes", "max_overhead", "save_strategy"})
# A smaller tensor is copied as quickly as it is deferred.
_LEAST_BYTES = 256 << 10
# Layers whose kernels are torch's own. Another library's may keep pointers, or fail on a copy-on-write tensor.
_KNOWN_LAYERS = ("torch.nn.modules.", "transformers.models.", "transformers.pytorch_utils")


class Deferral:
    """For one launch, on the training thread. ``pending`` has the tasks of the latest save."""

    def __init__(self, live: LiveState, *, background: bool) -> None:
        choice = os.environ.get(VARIABLE) or "cpu"
        if choice not in _DEVICES:
            raise UsageError(f"{VARIABLE} must be one of {', '.join(_DEVICES)}, not {choice!r}.")
        self._devices = _DEVICES[choice] if background else ()
        self.pending, self._is_deferring = Pending(), False
        self._moments: set[int] = set()
        self._frozen: dict[str, torch.Tensor] = {}
        self._optimizers = [item for item in map(plain_optimizer, live.optimizers.values()) if _is_known(item)]
        self._hooks = [item.register_step_pre_hook(self._before_step) for item in self._optimizers if self._devices]
        if live.base is not None and self._devices:
            named = _of_known_layers(live.model).items()
            self._frozen = {
                name: value for name, value in named if name in live.base.fingerprints and self._fits(value)
            }
            self.watch(live.base.never_loaded())

    def begin(self, reasons: Sequence[str], *, may_slip: bool) -> Pending:
        """Before a capture. ``may_slip`` is false where the save must be of this very moment, whatever its reasons."""
        self.release()
        self.pending = Pending()
        self._is_deferring = bool(self._devices) and may_slip and _REPEATABLE.issuperset(reasons)
        self._moments = {id(item) for item in self._state_tensors()} if self._is_deferring else set()
        return self.pending

    def copy_later(self, tensor: torch.Tensor, buffer: torch.Tensor) -> bool:
        return id(tensor) in self._moments and self.pending.copy_later(tensor, buffer)

    def check_later(self, name: str, value: Any, expected: str) -> bool:
        """A frozen tensor that still has its mark is very likely unchanged, and no part of a step will copy it."""
        is_quiet = self._is_deferring and name in self._frozen and self._fits(value) and lazy_copies.is_marked(value)
        return is_quiet and self.pending.check_later(value, expected)

    def watch(self, unchanged: Container[str]) -> None:
        """Mark those frozen parameters that have just been found unchanged."""
        for name, value in self._frozen.items():
            if name in unchanged and not (is_dense(value) and lazy_copies.is_marked(value)) and self._is_free(value):
                lazy_copies.lazy_copy(value)

    def release(self) -> None:
        """Once the save has ended, in whatever way."""
        self.pending.release()
        if self.pending.was_in_the_way and self._devices:
            log.info(
                "This job changes optimizer state or frozen weights between steps, so saves now read them at once."
            )
            self.stop()

    def stop(self) -> None:
        """Defer nothing more, and leave the job's objects as they were. Not within an optimizer's step."""
        self.pending.release()
        for hook in self._hooks:
            hook.remove()
        for value in (*self._frozen.values(), *self._state_tensors()):
            if is_dense(value):
                lazy_copies.unmark(value)
        self._devices, self._hooks, self._frozen = (), [], {}

    def _before_step(self, *_: object) -> None:
        # A compiled step does not wait. It is then like any other code that writes to the state.
        if not torch.compiler.is_compiling():
            self.pending.make_way()

    def _state_tensors(self) -> Iterator[torch.Tensor]:
        for optimizer in self._optimizers:
            # A CUDA graph holds the addresses of a capturable optimizer's state.
            if not any(group.get("capturable") for group in optimizer.param_groups):
                states = (state for state in optimizer.state.values() if isinstance(state, dict))
                values = (local_part(value) for state in states for value in state.values())
                yield from filter(self._is_free, values)

    def _is_free(self, value: Any) -> bool:
        return self._fits(value) and lazy_copies.has_no_aliases(value)

    def _fits(self, value: Any) -> bool:
        """Whether it is large, and fills the whole of its storage."""
        if not is_dense(value) or value.nbytes < _LEAST_BYTES:
            return False
        is_packed = value.is_contiguous() or value.is_contiguous(memory_format=torch.channels_last)
        is_whole = value.nbytes == value.untyped_storage().nbytes() and not value.nbytes % WORD
        return is_packed and is_whole and value.device.type in self._devices


def _of_known_layers(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    layers = (layer for layer in model.modules() if type(layer).__module__.startswith(_KNOWN_LAYERS))
    known = {id(value) for layer in layers for value in layer.parameters(recurse=False)}
    return {name: value for name, value in unwrapped_parameters(model).items() if id(value) in known}


def _is_known(optimizer: Any) -> bool:
    """torch's own optimizers keep no pointers, and leave their state alone between steps. A subclass may not."""
    return type(optimizer).__module__.startswith("torch.optim.") and takes_step_hooks(optimizer)
