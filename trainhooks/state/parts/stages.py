"""Find out which ranks hold the same state, so that no others are taken for replicas.

Names and shapes cannot tell: the stages of a pipeline may share both. So the ranks compare digests of their values.
"""

from __future__ import annotations

import enum
import logging
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy

from trainhooks.errors import UsageError
from trainhooks.formats import plain
from trainhooks.formats.trainer_state import RankState, Stage, StoredState
from trainhooks.layouts.snapshot import Snapshot
from trainhooks.layouts.stages import is_split, renamed, stage_of
from trainhooks.ranks import Ranks
from trainhooks.state.live import LiveState
from trainhooks.state.parts import optimizers, replicas
from trainhooks.state.parts.model import encoded
from trainhooks.tensors.digests import digest_of, digests
from trainhooks.tensors.fingerprints import local_fingerprint
from trainhooks.tensors.identity import is_dtensor, mesh_ranks
from trainhooks.tensors.names import metadata_of, set_metadata, unwrapped_buffers, unwrapped_state_dict
from trainhooks.weights.receivers import survey

log = logging.getLogger(__name__)

Mesh = Sequence[int]
_TOLD: weakref.WeakKeyDictionary[LiveState, set[str]] = weakref.WeakKeyDictionary()


class _Role(enum.IntEnum):
    PARAMETER = enum.auto()
    # A parameter that DDP keeps alike on all ranks. Where it differs all the same, the ranks are replicas that drifted.
    REPLICATED = enum.auto()
    # A buffer or extra state, which replicas may each have their own of.
    LOCAL = enum.auto()
    TRAINER = enum.auto()


# What one rank holds. A sharded value has the ranks of its mesh, and the digest of this rank's shard.
_Holding = dict[tuple[_Role, str], tuple[Mesh, str]]


def check_meshes(weights: Mapping[str, Any], shared: StoredState, ranks: Ranks) -> None:
    """Every rank of a mesh must have its sharded tensors, in one order, or a save would hang in gathering them."""
    if ranks.world_size == 1:
        return
    layout: dict[Mesh, list[str]] = {}
    for path, value in plain.tensors({"model": dict(weights), **vars(shared)}):
        if is_dtensor(value):
            layout.setdefault(mesh_ranks(value), []).append(plain.describe(path))
    if replicas.is_same(repr(layout), ranks):
        return
    layouts = ranks.gather(layout)

    def check() -> None:
        for mesh, names in {mesh: names for own in layouts for mesh, names in own.items()}.items():
            for other in [layouts[rank].get(mesh, []) for rank in mesh]:
                if other != names:
                    odd = sorted(set(other) ^ set(names))
                    raise UsageError(
                        f"The ranks of one mesh hold different state: "
                        f"{f'only some have {odd[0]}' if odd else 'its order differs'}. Build what is sharded alike on "
                        "all the ranks of its mesh."
                    )

    ranks.on_leader(check)


def check_early(live: LiveState, weights: Mapping[str, Any], shared: StoredState, ranks: Ranks) -> None:
    """Say what a save would say of ranks that differ. Before a launch has loaded, only their names mean anything."""
    if ranks.world_size == 1:
        return
    if live.built is not None:
        values = encoded(live, {name: value for name, value in weights.items() if not is_lazy(value)})
        in_stages(live, Snapshot(values, shared, RankState(), frozenset(unwrapped_buffers(live.model)), ranks))
    elif not replicas.is_same("\n".join(weights), ranks):
        _require_plain_optimizers(live, ranks)


def in_stages(live: LiveState, snapshot: Snapshot) -> Snapshot:
    """The snapshot with its stages, if it has several, and with this rank's own buffers. A collective."""
    ranks, weights = snapshot.ranks, snapshot.model
    if ranks.world_size == 1:
        return snapshot
    holding = ranks.together(lambda: _holding(live, snapshot))
    stages: Sequence[Stage] = ()
    if not replicas.is_same(repr(holding), ranks):
        holdings = ranks.gather(ranks.together(lambda: _with_all_values(holding, weights)))
        stages, own_names = ranks.on_leader(lambda: _plan(_resolved(holdings), ranks.leader))
    if not stages:
        buffers = replicas.differing_buffers(weights, snapshot.buffers, ranks)
        return replace(snapshot, own=replace(snapshot.own, buffers=buffers))
    _require_plain_optimizers(live, ranks)
    _tell_of(stages, live, ranks)
    keys = stage_of(stages, ranks.rank)["keys"]
    return replace(
        snapshot,
        model=set_metadata(OrderedDict((keys[name], value) for name, value in weights.items()), metadata_of(weights)),
        trainer=replace(snapshot.trainer, stages=stages),
        own=replace(snapshot.own, buffers={name: weights[name] for name in own_names[ranks.rank]}),
        buffers=frozenset(keys[name] for name in snapshot.buffers if name in keys),
    )


def names_of_others(model: Module, ranks: Ranks) -> set[str]:
    """The names in the models of other ranks that this one's lacks. A collective."""
    if ranks.world_size == 1 or replicas.is_same("\n".join(survey(model).owners), ranks):
        return set()
    own = set(ranks.together(lambda: unwrapped_state_dict(model)))
    return set[str]().union(*ranks.gather_all(own)) - own


def tell_once(live: LiveState, ranks: Ranks, message: str) -> None:
    """Messages that begin with the same sentence count as one."""
    if ranks.is_leader and (topic := message.partition(". ")[0]) not in _TOLD.setdefault(live, set()):
        _TOLD[live].add(topic)
        log.warning("%s", message)


def _holding(live: LiveState, snapshot: Snapshot) -> _Holding:
    replicated, everyone = replicas.replicated_names(live.model), range(snapshot.ranks.world_size)
    found: _Holding = {}
    # The tensors of which a sample is read, and those that are read in full.
    unread: dict[bool, dict[tuple[_Role, str], torch.Tensor]] = {True: {}, False: {}}

    def note(role: _Role, name: str, value: Any) -> None:
        mesh = mesh_ranks(value) if is_dtensor(value) else ()
        found[role, name] = mesh, ""
        if role is not _Role.LOCAL:
            found[role, name] = mesh, f"{value.dtype}{tuple(value.shape)}"
            # What all the ranks shard between them is one tensor, whatever its values.
            if mesh != everyone:
                unread[role is not _Role.PARAMETER][role, name] = value

    for name, value in snapshot.model.items():
        is_local = not isinstance(value, torch.Tensor) or replicas.may_differ(name, value, snapshot.buffers)
        is_replicated = (name in replicated or live.engine is not None) and not is_dtensor(value)
        note(_Role.LOCAL if is_local else _Role.REPLICATED if is_replicated else _Role.PARAMETER, name, value)
    trainer = snapshot.trainer
    # Schedulers, components and hooks are declared to be alike, and may yet hold a reading of a rank's clock.
    whole = [
        name
        for name in trainer.optimizer
        if live.engine is None and not optimizers.is_partitioned(live.optimizers[name])
    ]
    learned = {"optimizer": {name: trainer.optimizer[name] for name in whole}, "parameters": trainer.parameters}
    for path, value in plain.tensors(vars(trainer) | learned):
        if path[0] in learned or is_dtensor(value):
            note(_Role.TRAINER, repr(path), value)
    numbers = [value for _, value in plain.leaves(learned) if type(value) in (int, float)]
    found[_Role.TRAINER, "settings"] = (), digest_of([trainer.optimizer_parameters, numbers])
    for sampled, tensors in unread.items():
        for key, digest in zip(tensors, digests(list(tensors.values()), sampled=sampled), strict=True):
            found[key] = found[key][0], found[key][1] + digest
    return found


def _with_all_values(holding: _Holding, weights: Mapping[str, Any]) -> _Holding:
    """A sample shows that replicas have drifted, but not in which tensors: an embedding may differ in a few rows."""
    local = {key: ((), local_fingerprint(weights[key[1]])) for key in holding if key[0] is _Role.LOCAL}
    sampled = [key for key in holding if key[0] is _Role.REPLICATED]
    in_full = zip(sampled, digests([weights[name] for _, name in sampled], sampled=False), strict=True)
    return {**holding, **local, **{key: ((), holding[key][1] + digest) for key, digest in in_full}}


def _resolved(holdings: Sequence[_Holding]) -> list[dict[tuple[_Role, str], str]]:
    """For each rank, the digests of its whole values."""
    whole: dict[tuple[Any, Mesh], str] = {}

    def of(key: tuple[_Role, str], mesh: Mesh, own: str) -> str:
        if mesh and (key, mesh) not in whole:
            whole[key, mesh] = digest_of([holdings[rank][key][1] for rank in mesh])
        return whole[key, mesh] if mesh else own

    return [{key: of(key, *value) for key, value in holding.items()} for holding in holdings]


def _plan(held: Sequence[Mapping[tuple[_Role, str], str]], leader: int) -> tuple[list[Stage], list[list[str]]]:
    """The stages, or none if there is only one; and for each rank, the names whose stored values are not its own."""

    def summary(rank: int, counts: Callable[[_Role], bool]) -> str:
        items = [(key, value if counts(key[0]) else "") for key, value in held[rank].items()]
        return digest_of(sorted(item for item in items if counts(_Role.TRAINER) or item[0][0] is not _Role.TRAINER))

    groups: dict[str, list[int]] = {}
    for rank in sorted(range(len(held)), key=lambda rank: rank != leader):
        groups.setdefault(summary(rank, lambda role: role is not _Role.LOCAL), []).append(rank)
    if len(groups) == 1:
        return [], []
    stages: list[Stage] = []
    weights = [{name: value for (role, name), value in own.items() if role is not _Role.TRAINER} for own in held]
    # The keys of each different model, the key of each name's every value, and the value at each key.
    models: dict[str, dict[str, str]] = {}
    known: dict[tuple[str, str], str] = {}
    stored: dict[str, str] = {}
    for members in groups.values():
        if (model := summary(first := members[0], lambda role: role is _Role.PARAMETER)) not in models:
            models[model] = {}
            for name, value in weights[first].items():
                key = known.setdefault((name, value), renamed(name, first) if name in stored else name)
                models[model][name], stored[key] = key, value
        stages.append(Stage(ranks=members, keys=models[model]))
    keys = {rank: stage["keys"] for stage in stages for rank in stage["ranks"]}
    own = [[name for name in own if own[name] != stored[keys[rank][name]]] for rank, own in enumerate(weights)]
    return stages, own


def _require_plain_optimizers(live: LiveState, ranks: Ranks) -> None:
    """For ranks that hold different models."""
    if ranks.maximum([live.engine is not None or any(map(optimizers.is_partitioned, live.optimizers.values()))])[0]:
        raise UsageError(
            "The ranks hold different models, and the state of an engine or a ZeroRedundancyOptimizer can be saved "
            "only where all train one. Use a plain optimizer, and shard each model with fully_shard if need be."
        )


def _tell_of(stages: Sequence[Stage], live: LiveState, ranks: Ranks) -> None:
    if clash := next((key for stage in stages for name, key in stage["keys"].items() if key != name), None):
        message = (
            "The ranks' parameters differ under the same names. Each rank's are saved, and it resumes with them, but "
            f"they make no one model: outputs have keys such as {clash!r}. Give the layers of each stage names of "
            "their own, or, if the ranks are meant to be replicas, wrap the model in DDP."
        )
        tell_once(live, ranks, message)
    elif not is_split(stages):
        message = (
            "The ranks hold one model, but their parameters differ, or their optimizers' states. Each rank's are "
            f"saved, and it resumes with them. Outputs, and other numbers of ranks, get those of rank {ranks.leader}."
        )
        tell_once(live, ranks, message)
