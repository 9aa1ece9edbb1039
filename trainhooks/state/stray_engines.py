"""Refuse DeepSpeed's objects wherever a save would store only a part of their state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch.nn import Module

from trainhooks.compat import deepspeed_objects as deepspeed
from trainhooks.errors import UsageError
from trainhooks.state.live import LiveState, label, stateful_objects

_WAY_OUT = (
    "Pass the engine itself as model, with processor=DeepSpeedProcessor() from trainhooks.integrations.deepspeed."
)
_ONLY_ONE = "A run holds one engine, as its model. Leave out a model that does not train."


def refuse_stray_engines(live: LiveState, beside_engine: Mapping[str, Any] | None = None) -> None:
    """Where the model is an engine that will be saved, ``beside_engine`` has the optimizers that are not its own."""
    if not deepspeed.is_in_use():
        return
    model, given = ({"model": live.model}, live.optimizers) if beside_engine is None else ({}, beside_engine)
    optimizers = {label("optimizer", name): item for name, item in given.items()}
    for name, item in {**model, **optimizers, **stateful_objects(live)}.items():
        if (found := _stray_in(item)) is not None:
            way_out = _WAY_OUT if beside_engine is None and name in (*model, *optimizers) else _ONLY_ONE
            raise UsageError(
                f"{name} holds {found}, whose state DeepSpeed spreads over the ranks, so it would not be saved whole. "
                f"{way_out}"
            )


def wrapped_optimizers(optimizer: Any) -> Iterator[Any]:
    """The optimizer, and each one within it."""
    seen = set[int]()
    while optimizer is not None and id(optimizer) not in seen:
        seen.add(id(optimizer))
        yield optimizer
        optimizer = getattr(optimizer, "optimizer", None)


def _stray_in(item: object) -> str | None:
    if not isinstance(item, Module):
        # A scheduler has an optimizer too, but stores nothing of it.
        within = wrapped_optimizers(item) if hasattr(item, "param_groups") else [item]
        return next((f"a {type(inner).__name__}" for inner in within if _is_engines(inner)), None)
    if engine := next((part for part in item.modules() if _is_engines(part)), None):
        return f"a {type(engine).__name__}"
    return "ZeRO's parameters" if any(map(deepspeed.is_managed, item.parameters())) else None


def _is_engines(item: object) -> bool:
    return deepspeed.wraps_optimizer(item) or (deepspeed.is_engine(item) and not deepspeed.is_like_ddp(item))
