"""The model's weights."""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from trainhooks.errors import MismatchError
from trainhooks.formats import plain
from trainhooks.ranks import Ranks
from trainhooks.state.checks import outcome
from trainhooks.state.checks.differences import differences
from trainhooks.state.frozen_base import check_base
from trainhooks.state.live import LiveState
from trainhooks.state.parts.engine_weights import EnginePlan
from trainhooks.state.structure import tensors
from trainhooks.tensors.names import (
    metadata_of,
    set_metadata,
    state_and_anatomy,
    unwrapped_buffers,
    unwrapped_parameters,
    unwrapped_state_dict,
)
from trainhooks.weights.loading import LoadPlan, plan_load
from trainhooks.weights.mismatches import summarise

Plan = LoadPlan | EnginePlan


def encoded(live: LiveState, weights: Mapping[str, Any]) -> dict[str, Any]:
    """A parameter that an engine has partitioned stays the meta tensor that stands for it."""
    parameters = unwrapped_parameters(live.model) if live.engine else {}
    outlines = {name: weights[name] for name in parameters if name in weights and weights[name].is_meta}
    if outlines:
        weights = set_metadata(OrderedDict({**weights, **dict.fromkeys(outlines)}), metadata_of(weights))
    stored: dict[str, Any] = plain.encode(weights, "model")
    stored.update(outlines)
    return stored


def plan(
    live: LiveState, ranks: Ranks, weights: Mapping[str, Any], skipped: Mapping[str, str], path: str, strict: bool
) -> Plan:
    """Check on every rank that the weights fit, and change nothing yet."""

    def check() -> Plan:
        if skipped:
            check_base(unwrapped_state_dict(live.model), skipped, path)
        if live.base is not None:
            live.base.before_changing(weights)
        try:
            if live.engine is not None:
                return EnginePlan(live.engine, ranks, weights, strict=strict)
            ignored = () if strict else ("*",)
            return plan_load(live.model, weights, strict=strict, ignore_unexpected_keys=ignored, absent=skipped)
        except MismatchError as error:
            raise MismatchError(
                f"Cannot load {path}. {error}\nKernels, ignored keys and skipped shapes are options of "
                "trainhooks.weights.load_state_dict_into_model, which a model_weight_initializer can call."
            ) from error

    return ranks.together(check)


def rebuild_for_weights(live: LiveState, weights: Mapping[str, Any], undo: contextlib.ExitStack) -> None:
    """A buffer that this job keeps resizing had another size in an earlier checkpoint, such as its best."""
    changed = live.built.blueprints["model"].changes(*state_and_anatomy(live.model))[0] if live.built else {}
    buffers = unwrapped_buffers(live.model)
    resized = [
        name
        for name in changed
        if name in buffers
        and isinstance(weights.get(name), torch.Tensor)
        and weights[name].shape != buffers[name].shape
    ]
    changes = {name: tensors.as_stored(weights[name], new_dtype=False) for name in resized}
    tensors.rebuild(live.model, weights, changes, undo)


def recast_parameters(live: LiveState, weights: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The parameters to which this launch gives another dtype than the saved job had."""
    parameters = unwrapped_parameters(live.model).items()
    return {
        name: value for name, value in parameters if getattr(weights.get(name), "dtype", value.dtype) != value.dtype
    }


def check(live: LiveState, done: Plan, weights: Mapping[str, Any]) -> list[str]:
    """A caveat for what the model's own loading code has not restored. The rest was copied in, and is known."""
    names = [name for name in done.by_own_code if name in weights]
    held = unwrapped_state_dict(live.model) if names else {}
    stored, now = ({name: side[name] for name in names if name in held} for side in (weights, held))
    found = differences(plain.encode(stored, "model"), plain.encode(now, "model"), ("model",))
    return outcome.describe([item for item in found if not item.is_cast], "its module's own loading code")


def describe(done: Plan, skipped: Mapping[str, str]) -> str:
    return f"model ({len(done.loaded)} tensors" + (f", {len(skipped)} frozen ones checked)" if skipped else ")")


def caveats(done: Plan) -> tuple[str, ...]:
    lists = {"missing from the checkpoint": done.missing, "not in the model": done.unexpected}
    return tuple(f"{problem}: {summarise(names)}" for problem, names in lists.items() if names)
