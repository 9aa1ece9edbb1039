"""The model's weights."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from trainhooks.errors import MismatchError
from trainhooks.formats import plain
from trainhooks.ranks import Ranks
from trainhooks.state.frozen_base import check_base
from trainhooks.state.live import LiveState
from trainhooks.tensors.names import unwrapped_state_dict
from trainhooks.weights.loading import LoadPlan, plan_load
from trainhooks.weights.mismatches import summarise


def capture(live: LiveState) -> dict[str, Any]:
    weights: dict[str, Any] = plain.encode(unwrapped_state_dict(live.model), "model")
    return weights


def plan(
    live: LiveState, ranks: Ranks, weights: Mapping[str, Any], skipped: Mapping[str, str], path: str, strict: bool
) -> LoadPlan:
    """Check on every rank that the weights fit, and change nothing yet."""

    def check() -> LoadPlan:
        if skipped:
            check_base(unwrapped_state_dict(live.model), skipped, path)
        if live.base is not None:
            live.base.before_changing(weights)
        try:
            ignored = () if strict else ("*",)
            return plan_load(live.model, weights, strict=strict, ignore_unexpected_keys=ignored, absent=skipped)
        except MismatchError as error:
            raise MismatchError(
                f"Cannot load {path}. {error}\nKernels, ignored keys and skipped shapes are options of "
                "trainhooks.weights.load_state_dict_into_model, which a model_weight_initializer can call."
            ) from error

    return ranks.together(check)


def describe(done: LoadPlan, skipped: Mapping[str, str]) -> str:
    return f"model ({len(done.loaded)} tensors" + (f", {len(skipped)} frozen ones checked)" if skipped else ")")


def caveats(done: LoadPlan) -> tuple[str, ...]:
    lists = {"missing from the checkpoint": done.missing, "not in the model": done.unexpected}
    return tuple(f"{problem}: {summarise(names)}" for problem, names in lists.items() if names)
