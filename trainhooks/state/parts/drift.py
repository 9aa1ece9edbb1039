"""Sharded tensors whose placements call them replicas, and whose values differ all the same.

Under tensor parallelism, ranks that draw their own dropout get there in one step. The shared state has one of the
replicas, so each rank stores its own shards of those tensors too.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

from trainhooks.formats import plain
from trainhooks.formats.trainer_state import RankState, StoredState
from trainhooks.layouts.snapshot import Snapshot
from trainhooks.state.live import LiveState
from trainhooks.state.parts import optimizers
from trainhooks.state.parts.stages import tell_once
from trainhooks.tensors.digests import digest_of, digests
from trainhooks.tensors.identity import is_dtensor, like, local_part, mesh_ranks
from trainhooks.tensors.names import unwrapped_state_dict


def with_drifted(live: LiveState, snapshot: Snapshot) -> Snapshot:
    """A collective. Tensors that are spread alike are compared as one, so each rank sends only a few digests."""
    ranks = snapshot.ranks
    if ranks.world_size == 1:
        return snapshot
    alike: dict[Hashable, list[tuple[plain.KeyPath, Any]]] = {}
    for path, value in plain.tensors({"model": dict(snapshot.model), **vars(snapshot.trainer)}):
        if is_dtensor(value) and (copied := _replicated_dimensions(value)):
            alike.setdefault((mesh_ranks(value), tuple(value.device_mesh.shape), copied), []).append((path, value))
    if not ranks.maximum([bool(alike)])[0]:
        return snapshot
    own = {
        (kind, _shard_number(found[0][1])): digest_of(digests([value for _, value in found], sampled=True))
        for kind, found in alike.items()
    }
    reports = ranks.gather(own)
    first = {key: digest for report in reports for key, digest in report.items()}
    kinds = ranks.broadcast({key[0] for report in reports for key in report if report[key] != first[key]})
    if not kinds:
        return snapshot
    message = (
        "Sharded tensors differ between ranks that should hold replicas of them. Each rank's are saved, and it resumes "
        "with them; outputs, and other meshes, get one rank's. Under tensor parallelism, give the ranks of a group "
        "the same batches and random state."
    )
    tell_once(live, ranks, message)
    drifted = [
        [path, _form(value), local_part(value)] for kind in alike if kind in kinds for path, value in alike[kind]
    ]
    return replace(snapshot, own=replace(snapshot.own, drifted=drifted))


def restore(live: LiveState, weights: Mapping[str, Any], stored: StoredState, own: RankState) -> dict[str, Any]:
    """Put this rank's shards into ``stored``, which is fitted, and return the weights that they replace."""
    held, parameters = unwrapped_state_dict(live.model), optimizers.parameters_of(live)
    names = [path[1] for path, _, _ in own.drifted if path[0] == "model" and path[1] in weights]
    model = {name: like(weights[name], held.get(name)) for name in names}
    # An optimizer's state goes by number.
    in_order = {
        name: state
        for name, state in stored.optimizer.items()
        if list(stored.optimizer_parameters.get(name, ())) == list(parameters.get(name, ()))
    }
    tree = {**vars(stored), "model": model, "optimizer": in_order}
    for path, form, shard in own.drifted:
        if is_dtensor(value := plain.at(tree, path)) and _form(value) == form:
            local_part(value).copy_(shard)
    return model


def _replicated_dimensions(tensor: Any) -> tuple[int, ...]:
    sizes = tensor.device_mesh.shape
    return tuple(index for index, part in enumerate(tensor.placements) if part.is_replicate() and sizes[index] > 1)


def _shard_number(tensor: Any) -> tuple[int, ...]:
    copied = _replicated_dimensions(tensor)
    return tuple(place for index, place in enumerate(tensor.device_mesh.get_coordinate()) if index not in copied)


def _form(tensor: Any) -> list[list[int]]:
    """Which part of which tensor this rank has."""
    split = [getattr(part, "dim", -1) for part in tensor.placements]
    return [list(tensor.shape), list(tensor.device_mesh.shape), list(tensor.device_mesh.get_coordinate()), split]
