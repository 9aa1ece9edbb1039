"""Load the optimizers, schedulers, components and hooks one by one, and keep what the check needs to know of each."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from trainhooks.errors import MismatchError, TrainhooksError
from trainhooks.formats import plain
from trainhooks.formats.trainer_state import RankState
from trainhooks.state.checks import outcome
from trainhooks.state.live import LiveState, Stateful, label, scope_of
from trainhooks.state.parts import objects, optimizer_loading, optimizers
from trainhooks.state.parts.flat_optimizers import Unflattened, is_flat
from trainhooks.state.structure.tensors import rebuild
from trainhooks.tensors.names import resolve_stored_names, unwrapped_state_dict
from trainhooks.weights.loading import plan_load
from trainhooks.weights.mismatches import summarise


@dataclass
class ObjectLoader:
    """``recast`` holds the model's parameters that have another dtype in this launch than in the saved one."""

    live: LiveState
    path: str
    own: RankState
    recast: Mapping[str, torch.Tensor]
    undo: contextlib.ExitStack
    _loaded: dict[str, outcome.Loaded] = field(default_factory=dict)
    # The values that others may hold too, and that therefore have to outlast the load.
    _kept: dict[plain.KeyPath, Any] = field(default_factory=dict)
    _last_steps: list[Callable[[], None]] = field(default_factory=list)

    def load_optimizer(self, key: str, stored: Any) -> None:
        name, optimizer = label("optimizer", key), self.live.optimizers[key]
        recast = set(map(id, self.recast.values()))
        with self.blaming(name):
            if is_flat(optimizer):
                stored = Unflattened(self.live.model, optimizer).local_state(stored)
            before = optimizer_loading.restore(optimizer, name, stored, scope_of(self.live), recast, self.undo)
        if not optimizers.is_partitioned(optimizer):
            self._loaded[name] = outcome.Loaded(optimizer, stored, is_recast=bool(recast))
            reuse = functools.partial(optimizer_loading.reuse_tensors, optimizer, name, before, scope_of(self.live))
            self._last_steps.append(reuse)

    def load(self, argument: str, key: str, target: Stateful, stored: Any, on_device: Collection[str]) -> None:
        name, built = label(argument, key), self.live.built
        with self.blaming(name):
            if isinstance(target, Module) and isinstance(stored, Mapping) and self._plan_module(name, target, stored):
                return
            if built is not None and name in built.inner_modules:
                built.inner_modules[name].rebuild(stored, self.own.changed_tensors, self.undo)
            # A rank's own components are listed under the same name as the shared ones.
            stored = objects.placed(stored, (argument.removeprefix("per_rank_"), key), on_device, self.live.model)
            resized = [path for path in self.own.resized if path[0] == name]
            before = objects.restore(self.live, name, target, stored, resized, self.undo).values()
        kept = set(self.own.kept_objects)
        # An optimizer may hold a tensor that learns.
        self._kept |= {
            path: value for path, value in before.items() if path in kept or getattr(value, "requires_grad", False)
        }
        is_built_alike = built is not None and built.dtypes.get(name) == self.own.built_dtypes.get(name)
        self._loaded[name] = outcome.Loaded(target, stored, is_recast=bool(self.recast) or not is_built_alike)

    def finish(self) -> None:
        """Do what cannot be undone, now that nothing can refuse the load."""
        for step in self._last_steps:
            step()

    def check(self) -> list[str]:
        return outcome.check(self.live, self._loaded, self._kept, self.own)

    def casts(self) -> list[str]:
        return [f"stored in another dtype, and cast: {summarise(self.recast)}"] if self.recast else []

    @contextlib.contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        try:
            yield
        except MismatchError as error:
            raise MismatchError(f"Cannot load {self.path}: {name} refused its state: {error}") from error
        except TrainhooksError:
            raise
        except Exception as error:
            raise MismatchError(f"Cannot load {self.path}: {name} refused its state: {error!r}") from error

    def _plan_module(self, name: str, module: Module, stored: Mapping[str, Any]) -> bool:
        """Give the module's tensors their stored forms. True if its values can then be copied in at the end."""
        renamed = resolve_stored_names(stored, unwrapped_state_dict(module))
        values = {renamed[key]: value for key, value in stored.items()}
        rebuild(module, values, self.own.changed_tensors.get(name, {}), self.undo)
        if not objects.takes_copies(module):
            return False
        self._last_steps.append(plan_load(module, plain.decode(stored, scope_of(self.live))).apply)
        self._loaded[name] = outcome.Loaded(module, None)
        return True
