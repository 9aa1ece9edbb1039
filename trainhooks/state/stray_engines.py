"""Refuse DeepSpeed's objects wherever a save would store only a part of their state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from trainhooks.compat import deepspeed_objects as deepspeed
from trainhooks.errors import UsageError
from trainhooks.state.live import LiveState, label, stateful_objects

_WAY_OUT = (
    "Pass the engine itself as model, with processor=DeepSpeedProcessor() from trainhooks.integrations.deepspeed."
)


def refuse_stray_engines(live: LiveState) -> None:
    if not deepspeed.is_in_use():
        return
    optimizers = {label("optimizer", name): item for name, item in live.optimizers.items()}
    for name, item in {"model": live.model, **optimizers, **stateful_objects(live)}.items():
        if (found := _stray_in(item)) is not None:
            aside = "" if name in ("model", *optimizers) else " Leave out a model that does not train."
            raise UsageError(
                f"{name} holds {found}, whose state DeepSpeed spreads over the ranks, so it would not be saved whole. "
                f"{_WAY_OUT}{aside}"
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
        return next((f"a {type(inner).__name__}" for inner in wrapped_optimizers(item) if _is_engines(inner)), None)
    if engine := next((part for part in item.modules() if _is_engines(part)), None):
        return f"a {type(engine).__name__}"
    return "ZeRO's parameters" if any(map(deepspeed.is_managed, item.parameters())) else None


def _is_engines(item: object) -> bool:
    return deepspeed.wraps_optimizer(item) or (deepspeed.is_engine(item) and not deepspeed.is_like_ddp(item))
