"""From live objects to a snapshot. Each kind of state is captured by its module in ``parts``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from trainhooks.compat import fsdp1
from trainhooks.data import random_state
from trainhooks.errors import UsageError
from trainhooks.formats import plain
from trainhooks.formats.manifest import Progress
from trainhooks.formats.scope import Scope
from trainhooks.formats.trainer_state import RankState, StoredState
from trainhooks.layouts.snapshot import Snapshot
from trainhooks.ranks import Ranks
from trainhooks.state.checks import views
from trainhooks.state.frozen_base import CheckLater
from trainhooks.state.live import LiveState, label, scope_of
from trainhooks.state.parts import (
    buckets,
    drift,
    engine,
    flat_optimizers,
    gradients,
    model,
    objects,
    optimizers,
    platform,
    replicas,
    stages,
)
from trainhooks.state.parts.gradients import Gradients
from trainhooks.state.training import numeric_metrics
from trainhooks.tensors.identity import is_dtensor, on_mesh
from trainhooks.tensors.names import Anatomy, state_and_anatomy, unwrapped_buffers


def check_savable(
    live: LiveState, ranks: Ranks, check_model: Callable[[Mapping[str, Any]], None]
) -> tuple[Mapping[str, Any], StoredState]:
    """Raise now what a save would raise later. Returns the weights and the shared state that it would hold."""

    def check() -> tuple[Mapping[str, Any], StoredState]:
        weights, anatomy = state_and_anatomy(live.model)
        check_model(model.encoded(live, {name: value for name, value in weights.items() if not is_lazy(value)}))
        own = _own(live, anatomy, Gradients(), scope_of(live, anatomy))
        gradients.refuse_unreduced(anatomy)
        shared = _shared(live, ranks, weights, {}, Gradients(), scope_of(live, anatomy), with_optimizers=True)
        _audited(live, weights, shared, own)
        return weights, shared

    weights, shared = ranks.together(check)
    stages.check_meshes(weights, shared, ranks)
    stages.check_early(live, weights, shared, ranks)
    if live.engine is not None:
        weights = ranks.together(partial(engine.own_values, weights, live.engine, ranks))
    return weights, shared


def capture(
    live: LiveState,
    ranks: Ranks,
    progress: Progress,
    metrics: Mapping[str, Any],
    *,
    with_optimizers: bool = True,
    later: CheckLater | None = None,
    when_settled: Callable[[Mapping[str, Any]], None] = lambda weights: None,
) -> Snapshot:
    """A collective. It changes nothing, the random state included.

    ``when_settled`` gets the weights once the job's own ``state_dict`` methods have run, since one may swap others in
    for a moment. Nothing that comes after it may write to them.
    """

    def collect() -> tuple[Anatomy, dict[str, Any], StoredState, RankState]:
        held, anatomy = state_and_anatomy(live.model)
        weights = model.encoded(live, held)
        parameters = optimizers.parameters_of(live, anatomy)
        pending = gradients.capture(live, anatomy, parameters, ranks) if with_optimizers else Gradients()
        scope = scope_of(live, anatomy)
        shared, own = (
            _shared(live, ranks, weights, parameters, pending, scope, with_optimizers),
            _own(live, anatomy, pending, scope),
        )
        shared, own = _with_structure(live, anatomy, weights, parameters, shared, own, scope)
        when_settled(weights)
        own = replace(_audited(live, weights, shared, own), ddp_buckets=buckets.capture(live, ranks))
        return anatomy, weights, replace(shared, progress=progress, metrics=numeric_metrics(metrics)), own

    anatomy, weights, shared, own = ranks.together(collect)
    if ranks.world_size > 1:
        stages.check_meshes(weights, shared, ranks)
        weights, fields = plain.map_tensors((weights, vars(shared)), _summed)
        shared = StoredState(**fields)
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()  # Other threads read these tensors, on other streams.
    skipped = _skipped(live, weights, ranks, later)
    for name in skipped:
        del weights[name]
    snapshot = Snapshot(weights, replace(shared, skipped=skipped), own, frozenset(anatomy.buffers), ranks)
    snapshot = stages.in_stages(live, drift.with_drifted(live, snapshot))
    return snapshot if live.engine is None else ranks.together(partial(engine.in_parts, snapshot, live.engine))


def _skipped(live: LiveState, weights: Mapping[str, Any], ranks: Ranks, later: CheckLater | None) -> dict[str, str]:
    """A checkpoint has one base. Ranks whose frozen tensors differ store them."""
    if ranks.world_size > 1 and not replicas.is_same(repr(live.base and live.base.fingerprints), ranks):
        stages.tell_once(live, ranks, "The ranks' frozen tensors differ, so checkpoints do not leave them out.")
        return {}
    return live.base.unchanged(weights, ranks, later) if live.base else {}


def _shared(
    live: LiveState,
    ranks: Ranks,
    weights: Mapping[str, Any],
    parameters: optimizers.Parameters,
    pending: Gradients,
    scope: Scope,
    with_optimizers: bool,
) -> StoredState:
    sections: dict[str, Any] = {
        "lr_scheduler": objects.capture(live.schedulers, "lr_scheduler", scope),
        "components": objects.capture(live.components, "components", scope),
        "hooks": objects.capture(live.run.hooks, "hooks", scope),
    }
    flat = flat_optimizers.outlines(live.model, live.optimizers, weights) if parameters else {}
    named_parameters = {**parameters, **{name: outline.parameters for name, outline in flat.items()}}
    return StoredState(
        optimizer=optimizers.capture(live, ranks, scope) if with_optimizers else {},
        optimizer_left_out=not with_optimizers,
        optimizer_parameters={
            owner: {name: list(value.shape) for name, value in named.items()}
            for owner, named in named_parameters.items()
        },
        parameters=objects.capture(optimizers.loose_parameters(live, parameters), "parameters", scope_of(live)),
        gradients=plain.encode(pending.sharded, "gradients"),
        config=live.config or {},
        settings=vars(live.settings.in_force) if live.settings else {},
        kinds=optimizers.kinds(live),
        on_device=objects.on_device(sections),
        **sections,
    )


def _own(live: LiveState, anatomy: Anatomy, pending: Gradients, scope: Scope) -> RankState:
    components, position = objects.capture(live.per_rank_components, "per_rank_components", scope), live.run.position
    for path, value in plain.tensors(components, ("per_rank_components",)):
        if is_dtensor(value):
            raise UsageError(f"{plain.describe(path)} is sharded across the ranks. Pass it in components.")
    return RankState(
        random=random_state.capture(),
        position=plain.encode(position.state_dict(), "the loader's state") if position else None,
        components=components,
        on_device=objects.on_device({"components": components}),
        gradients=plain.encode(pending.own, "gradients"),
        zero_gradients=pending.zeros,
        ddp_syncs_buffers=replicas.capture_sync_flags(anatomy),
        platform=platform.capture(live.model),
    )


def _audited(live: LiveState, weights: Mapping[str, Any], shared: StoredState, own: RankState) -> RankState:
    if live.run.audit is None:
        return own
    if working := fsdp1.working_tensors(live.model):
        # FSDP1's state dicts are copies, by which the audit would not know that these tensors are saved.
        buffers = unwrapped_buffers(live.model)
        flat = [item.state_dict() for item in live.optimizers.values() if flat_optimizers.is_flat(item)]
        weights = {**weights, "": [working, flat, [buffers[name] for name in buffers if name in weights]]}
    return replace(own, audit=live.run.audit.look(weights, shared, own))


def _with_structure(
    live: LiveState,
    anatomy: Anatomy,
    weights: Mapping[str, Any],
    parameters: optimizers.Parameters,
    shared: StoredState,
    own: RankState,
    scope: Scope,
) -> tuple[StoredState, RankState]:
    """Add what no state dict says: which values are one, and how the job has changed the objects that it built."""
    sections = {name: vars(shared)[name] for name in ("optimizer", "lr_scheduler", "components", "hooks")}
    sections["per_rank_components"] = own.components
    states = {label(argument, name): state for argument, states in sections.items() for name, state in states.items()}
    own = replace(own, same_objects=scope.repeats, views=views.capture({views.MODEL: weights, **states}))
    if (built := live.built) is None:
        return shared, own
    changed, kept = built.changed_tensors(anatomy, weights, states), built.kept_values(scope)
    own = replace(
        own, changed_tensors=changed, built_dtypes=built.dtypes, resized=built.resized(states), kept_objects=kept
    )
    return replace(shared, added_groups=built.added_groups(parameters)), own


def _summed(tensor: torch.Tensor) -> torch.Tensor:
    """Tensor parallelism leaves some gradients as a sum over the ranks that is yet to be taken."""
    if not is_dtensor(tensor) or not any(placement.is_partial() for placement in tensor.placements):
        return tensor
    from torch.distributed.tensor import Replicate

    return on_mesh(tensor).redistribute(
        placements=[Replicate() if part.is_partial() else part for part in tensor.placements]
    )
