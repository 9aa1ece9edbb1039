"""This rank's part of what a DeepSpeed engine holds: weights, master weights, optimizer state and gradients."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from trainhooks.compat import deepspeed_gradients
from trainhooks.compat.deepspeed_engine import Share, ZeroEngine
from trainhooks.formats import plain
from trainhooks.formats.pieces import Cut
from trainhooks.formats.trainer_state import RankState, StoredState
from trainhooks.layouts.snapshot import Parts, Snapshot
from trainhooks.ranks import Ranks
from trainhooks.tensors.names import metadata_of, set_metadata, unwrapped_parameters


def shares_of(engine: ZeroEngine) -> dict[str, Share]:
    """By name. A tied parameter has the same share under each."""
    shares = engine.shares()
    return {name: shares[id(item)] for name, item in unwrapped_parameters(engine.module).items() if id(item) in shares}


def cut_of(share: Share) -> Cut:
    return Cut(tuple(share.shape), share.offset, share.chunk)


def places_of(engine: ZeroEngine, shares: Mapping[str, Share]) -> dict[str, dict[str, Any]]:
    """Where the optimizer has each parameter, under its first name. It is the same on all ranks."""
    about = [{"group": item.group, "dtype": str(item.master.dtype)} for item in engine.partitions()]
    first = {id(share): name for name, share in reversed(list(shares.items()))}
    return {
        name: {"cut": vars(cut_of(share)), "partition": index, "base": share.base, **about[index]}
        for name, share in shares.items()
        if (index := share.partition) is not None and first[id(share)] == name
    }


def in_parts(snapshot: Snapshot, engine: ZeroEngine) -> Snapshot:
    """The snapshot with this rank's piece in the place of each parameter, and with the engine's state."""
    shares, rank = shares_of(engine), snapshot.ranks.rank
    weights = set_metadata(OrderedDict(snapshot.model), metadata_of(snapshot.model))
    cuts, ties, first = dict[str, Cut](), dict[str, str](), dict[int, str]()
    for name in [name for name in weights if name in shares]:
        share = shares[name]
        if (owner := first.setdefault(id(share), name)) != name:
            weights[name], ties[name] = weights[owner], owner
            continue
        cuts[name] = cut_of(share)
        own = cuts[name].of_rank(rank)
        weights[name] = share.values[own.start - share.first : own.stop - share.first]
    state = {} if snapshot.trainer.optimizer_left_out else plain.encode(_state(engine, shares), "the engine's state")
    return replace(snapshot, model=weights, parts=Parts(cuts, ties, state))


def own_values(weights: Mapping[str, Any], engine: ZeroEngine, ranks: Ranks) -> dict[str, Any]:
    """All that a save would take from the engine on this rank."""
    snapshot = in_parts(Snapshot(weights, StoredState(), RankState(), frozenset(), ranks), engine)
    return {"weights": snapshot.model, "state": snapshot.parts and snapshot.parts.engine}


def _state(engine: ZeroEngine, shares: Mapping[str, Share]) -> dict[str, Any]:
    partitions = []
    for partition in engine.partitions():
        master, state = partition.master.detach(), dict(engine.optimizer.state.get(partition.master, {}))
        is_copy = _is_copy(master, partition.weights.detach())
        on_device = [key for key, value in state.items() if any(not item.is_cpu for item in _tensors(value))]
        partitions.append(
            {"master": None if is_copy else master, "size": len(master), "state": state, "on_device": on_device}
        )
    return {
        "places": places_of(engine, shares),
        "partitions": partitions,
        "counters": engine.counters(),
        "accumulation": engine.accumulation,
        "gradients": deepspeed_gradients.capture(engine),
        "gradients_form": deepspeed_gradients.form(engine),
    }


def _is_copy(master: torch.Tensor, weights: torch.Tensor) -> bool:
    """In full precision the master weights repeat the model's, and need not be stored again."""
    is_alike = master.dtype == weights.dtype == torch.float32 and master.device == weights.device
    return is_alike and torch.equal(master.view(torch.int32), weights.view(torch.int32))


def _tensors(value: Any) -> list[torch.Tensor]:
    return [tensor for _, tensor in plain.tensors(value)]
