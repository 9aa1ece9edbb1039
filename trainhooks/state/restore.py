"""Put stored state back into live objects: all of it on every rank, or none."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from trainhooks.data import random_state
from trainhooks.errors import MismatchError, TrainhooksError
from trainhooks.formats import plain
from trainhooks.ranks import Ranks
from trainhooks.state import optimizers
from trainhooks.state.capture import ddp_wrappers, zero_redundancy
from trainhooks.state.frozen_base import check_base
from trainhooks.state.gradients import restore_gradients
from trainhooks.state.holding import copy_of_state
from trainhooks.state.public_config import config_changes
from trainhooks.state.stored import RankState, StoredState
from trainhooks.state.training import (
    Stateful,
    TrainingState,
    kinds,
    label,
    loose_parameters,
    optimized_parameters,
    plain_optimizer,
)
from trainhooks.tensors.identity import is_dtensor
from trainhooks.tensors.names import metadata_of, set_metadata, unwrapped_state_dict
from trainhooks.weights.loading import LoadPlan, plan_load
from trainhooks.weights.mismatches import summarise


@dataclass(frozen=True)
class LoadReport:
    """What a load restored, what it could not, and which config values differ from the stored ones."""

    path: str
    restored: tuple[str, ...]
    caveats: tuple[str, ...] = ()
    config_changes: tuple[str, ...] = ()


def restore_weights(
    state: TrainingState, ranks: Ranks, weights: Mapping[str, Any], skipped: Mapping[str, str], path: str, strict: bool
) -> LoadReport:
    plan = plan_weights(state, ranks, weights, skipped, path, strict)
    ranks.together(plan.apply)
    return LoadReport(path, (_describe_model(plan, skipped),), _model_caveats(plan))


def restore_all(
    state: TrainingState, ranks: Ranks, weights: Mapping[str, Any], stored: StoredState, path: str, strict: bool
) -> LoadReport:
    """``stored`` has been through ``fitted``."""
    own = ranks.together(lambda: _own_state(stored, state, ranks))
    weights = set_metadata(OrderedDict({**weights, **own.buffers}), metadata_of(weights))
    plan = plan_weights(state, ranks, weights, stored.skipped, path, strict)
    loader = _ObjectLoader(state, stored, path, strict)
    try:
        ranks.together(lambda: loader.load(own, resharded=len(stored.ranks) != ranks.world_size))
        # The model goes last: its load is checked already, and undoing it would take a copy of it.
        ranks.together(plan.apply)
    except BaseException:
        loader.undo.close()
        raise
    ranks.together(lambda: restore_gradients(state, {**stored.gradients, **own.gradients}, own.zero_gradients))
    for wrapper, syncs in zip(ddp_wrappers(state.model), own.ddp_syncs_buffers, strict=False):
        wrapper.require_forward_param_sync = syncs
    state.progress, state.metrics = stored.progress, dict(stored.metrics)
    if stored.progress.step:
        for optimizer in state._optimizers.values():
            # Or torch warns that the scheduler stepped first, when the epoch has no batches left.
            optimizer._opt_called = plain_optimizer(optimizer)._opt_called = True  # type: ignore[attr-defined]
    caveats = _from_all_ranks([*_model_caveats(plan), *loader.caveats], ranks)
    if len(stored.ranks) != ranks.world_size and not stored.foreign:
        caveats.append(
            f"saved on {len(stored.ranks)} ranks and resumed on {ranks.world_size}, so the bits will differ: each rank "
            "takes the per-rank state stored under its number, and a rank without any keeps what it started with"
        )
    elif ranks.world_size > 2 and stored.progress.step and any(map(_will_move_buckets, ddp_wrappers(state.model))):
        caveats.append(
            "on 3 or more ranks DDP sums its first step's gradients in another order, so the last bits may differ; "
            "find_unused_parameters=True, from the run's start, keeps the order fixed"
        )
    changes = config_changes(stored.config, state._config) if stored.config and state.config is not None else []
    return LoadReport(path, (_describe_model(plan, stored.skipped), *loader.restored), tuple(caveats), tuple(changes))


def _will_move_buckets(wrapper: DistributedDataParallel) -> bool:
    rebuilds = wrapper.static_graph or not wrapper.find_unused_parameters
    return rebuilds and not getattr(wrapper, "_has_rebuilt_buckets", False)


def plan_weights(
    state: TrainingState, ranks: Ranks, weights: Mapping[str, Any], skipped: Mapping[str, str], path: str, strict: bool
) -> LoadPlan:
    def plan() -> LoadPlan:
        if skipped:
            check_base(unwrapped_state_dict(state.model), skipped, path)
        if state._run.base is not None:
            state._run.base.before_changing(weights)
        try:
            ignored = () if strict else ("*",)
            return plan_load(state.model, weights, strict=strict, ignore_unexpected_keys=ignored, absent=skipped)
        except MismatchError as error:
            raise MismatchError(
                f"Cannot load {path}. {error}\nKernels, ignored keys and skipped shapes are options of "
                "trainhooks.weights.load_state_dict_into_model, which a model_weight_initializer can call."
            ) from error

    return ranks.together(plan)


def _describe_model(plan: LoadPlan, skipped: Mapping[str, str]) -> str:
    return f"model ({len(plan.loaded)} tensors" + (f", {len(skipped)} frozen ones checked)" if skipped else ")")


def _model_caveats(plan: LoadPlan) -> tuple[str, ...]:
    lists = {"missing from the checkpoint": plan.missing, "not in the model": plan.unexpected}
    return tuple(f"{problem}: {summarise(names)}" for problem, names in lists.items() if names)


def _from_all_ranks(own: list[str], ranks: Ranks) -> list[str]:
    """Only the leader's report is logged, so it has to speak for every rank."""
    lists = ranks.gather_all(own)
    merged = []
    for caveat in dict.fromkeys(caveat for caveats in lists for caveat in caveats):
        where = [rank for rank, caveats in enumerate(lists) if caveat in caveats]
        merged.append(caveat if len(where) == len(lists) else f"on ranks {where}, {caveat}")
    return merged


def _own_state(stored: StoredState, state: TrainingState, ranks: Ranks) -> RankState:
    """This rank's part, in tensors of its own."""
    own = stored.ranks[ranks.rank] if ranks.rank < len(stored.ranks) else RankState()
    resharded = len(stored.ranks) != ranks.world_size
    if resharded:
        first = stored.ranks[0]
        # What decides on collectives has to be the same on all ranks, the new ones included.
        own = replace(
            own, position=first.position, zero_gradients=first.zero_gradients, buffers={}, ddp_syncs_buffers=()
        )
    sharded = {
        name for named in optimized_parameters(state).values() for name, value in named.items() if is_dtensor(value)
    }
    if resharded or not sharded.isdisjoint(stored.ranks[0].gradients):
        # Ranks average their gradients, so the mean on every rank amounts to the same step.
        pending: dict[str, torch.Tensor] = {}
        for other in stored.ranks:
            for name, gradient in other.gradients.items():
                share = gradient / len(stored.ranks)
                pending[name] = pending[name] + share if name in pending else share
        own = replace(own, gradients=pending)
    return replace(
        own,
        **{
            key: plain.map_tensors(getattr(own, key), torch.clone)
            for key in ("random", "position", "components", "gradients")
        },
    )


class _ObjectLoader:
    """Loads everything but the model, and remembers how to take it back."""

    def __init__(self, state: TrainingState, stored: StoredState, path: str, strict: bool) -> None:
        self._state, self._stored, self._path = state, stored, path
        self._strict = strict and not stored.foreign
        self.undo = contextlib.ExitStack()
        self.restored: list[str] = []
        self.caveats = [f"the checkpoint lacks {name}" for name in stored.lacking]

    def load(self, own: RankState, *, resharded: bool) -> None:
        state, stored = self._state, self._stored
        self.undo.callback(random_state.restore, random_state.capture())
        self._check_kinds()
        self._section(
            "parameters", loose_parameters(state, optimized_parameters(state)), stored.parameters, self._load_object
        )
        if not stored.optimizer_left_out:
            self._section("optimizer", state._optimizers, stored.optimizer, self._load_optimizer)
        elif state._optimizers:
            self.caveats.append("saved with save_optimizers=False, so the optimizer starts afresh")
        for argument, objects, states in (
            ("lr_scheduler", state._schedulers, stored.lr_scheduler),
            ("components", state._components, stored.components),
            ("hooks", state._run.hooks, stored.hooks),
        ):
            self._section(argument, objects, self._placed(states, argument, stored.on_device), self._load_object)
        if own.random is not None or not resharded:
            states = self._placed(own.components, "components", own.on_device)
            self._section("per_rank_components", state._per_rank_components, states, self._load_object)
        if own.random is not None:
            random_state.restore(own.random)
            self.restored.append("random state")
        elif stored.foreign:
            self.caveats.append("the checkpoint lacks random state")
        if state._run.position is not None:
            state._run.position.resume(plain.decode(own.position), stored.progress, resharded=resharded)
            self.restored += ["data position"] if own.position else []

    def _check_kinds(self) -> None:
        for name, kind in kinds(self._state).items():
            if (stored := self._stored.kinds.get(name, kind)) != kind:
                problem = f"the stored {name} is a {stored}, and this one is a {kind}"
                if self._strict:
                    raise MismatchError(f"Cannot load {self._path}: {problem}. {optimizers.WEIGHTS_ALONE}")
                self.caveats.append(problem)

    def _section(
        self,
        argument: str,
        objects: Mapping[str, Stateful],
        states: Mapping[str, Any],
        load: Callable[[Any, Any], None],
    ) -> None:
        problems = [f"the checkpoint lacks {label(argument, name)}" for name in objects if name not in states]
        problems += [f"nothing takes the stored {label(argument, name)}" for name in states if name not in objects]
        # Hooks come and go with the config, and that is no reason to refuse a resume.
        if problems and self._strict and argument != "hooks":
            raise MismatchError(
                f"Cannot load {self._path}: {'; '.join(problems)}. Pass the same objects as when it was saved, "
                "or strict=False to load those that match."
            )
        self.caveats += problems
        for name in [name for name in objects if name in states]:
            try:
                load(objects[name], plain.decode(states[name]))
            except TrainhooksError:
                raise
            except Exception as error:
                raise MismatchError(
                    f"Cannot load {self._path}: {label(argument, name)} refused its state: {error!r}"
                ) from error
            self.restored.append(label(argument, name))

    def _load_optimizer(self, optimizer: Stateful, value: Any) -> None:
        if (zero := zero_redundancy(optimizer)) is None:
            # An optimizer replaces its tensors rather than writing into them, so the old ones need no copy.
            before = plain.map_tensors(optimizer.state_dict(), lambda tensor: tensor)
            self.undo.callback(optimizers.load, optimizer, before)
            optimizers.load(optimizer, value)
            return
        # It has a state_dict only once consolidated. Its own part is in an inner optimizer, and its settings outside.
        self.undo.callback(setattr, zero, "param_groups", zero.param_groups)
        self.undo.callback(optimizers.load, zero.optim, plain.map_tensors(zero.optim.state_dict(), lambda item: item))
        zero.load_state_dict(value)
        # The load leaves a second copy there, which no step updates.
        zero.state.clear()

    def _load_object(self, target: Stateful, value: Any) -> None:
        before = copy_of_state(target)

        def take_back() -> None:
            # An object that cannot load even its own state must not hide the first error, or stop the others.
            with contextlib.suppress(Exception):
                target.load_state_dict(plain.decode(before))

        self.undo.callback(take_back)
        target.load_state_dict(value)

    def _placed(self, states: Mapping[str, Any], section: str, on_device: frozenset[str]) -> Mapping[str, Any]:
        """Files hold CPU tensors. Those that were on an accelerator go to the model's."""
        device = next((value.device for value in self._state.model.parameters()), None)
        if not on_device or device is None:
            return states
        moved = {id(value) for path, value in plain.leaves(states, (section,)) if plain.describe(path) in on_device}
        placed: Mapping[str, Any] = plain.map_tensors(
            states, lambda tensor: tensor.to(device) if id(tensor) in moved and not is_dtensor(tensor) else tensor
        )
        return placed
