"""A short account of what a checkpoint holds besides its weights."""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch

from trainhooks import storage
from trainhooks.errors import FormatError
from trainhooks.folder.locate import locate_with_outputs
from trainhooks.formats import detect, mindspore, plain, torch_file, trainer_state
from trainhooks.layouts.loose import CopiedPair
from trainhooks.layouts.reader import Reader
from trainhooks.state.live import label
from trainhooks.tools.entries import dtype_name, shape_text
from trainhooks.tools.source import Source
from trainhooks.wording import plural, size_text

_MAX_ITEMS = 24
_MAX_TEXT = 200
_LEVELS = 2
_ORIGIN = ("run", "launch", "resumed_from", "parent", "versions")
_DCP_METADATA = ".metadata"


@dataclass(frozen=True)
class Summary:
    trainer_state: dict[str, Any] | None = None
    config: Mapping[str, Any] | None = None


def summarise(source: Source, *, trusted: bool) -> Summary:
    # An output folder has the weights, and the checkpoint that it was made from has the rest.
    record = source.record or next(iter(locate_with_outputs(source.path)), None)
    if record is not None:
        saved = time.strftime("%F %T %Z", time.localtime(record.checkpoint.created))
        origin = {key: value for key, value in asdict(record.manifest.origin).items() if value and key in _ORIGIN}
        facts = {
            "checkpoint": record.name,
            "saved": saved,
            "saved_for": list(record.manifest.reasons),
            "origin": origin,
        }
        with contextlib.ExitStack() as stack:
            reader = Reader(record, stack, source.codec)
            engine = reader.parts.engine_state(0) if reader.parts is not None else None
            return _ours(reader.trainer_state(), facts, engine)
    trainer = CopiedPair.at(source.path, source.codec).trainer_tree()
    if trainer_state.is_ours(trainer):
        return _ours(trainer_state.parse(trainer, source.path), {})
    folder = source.path.removesuffix(f"/{_DCP_METADATA}")
    if storage.kind(folder) == "folder" and _DCP_METADATA in storage.names(folder):
        trainer = _dcp_outline(folder, trusted)
    elif trainer is None and storage.kind(source.path) == "file":
        # A file that only the user's processor can read holds weights and nothing else.
        own_format = [FormatError] if source.codec else []
        with storage.open_file(source.path) as file, contextlib.suppress(*own_format):
            found = detect.identify(file, source.path)
            if found in ("torch", "legacy torch"):
                trainer = torch_file.read(file, source.path, trusted=trusted, checked=True)
            elif found == "mindspore":
                trainer = mindspore.read(file, source.path)
    if not isinstance(trainer, Mapping):
        return Summary()
    rest = {str(key): _brief(value, _LEVELS) for key, value in trainer.items() if not isinstance(value, torch.Tensor)}
    return Summary({key: value for key, value in rest.items() if key not in source.entries} or None)


def _dcp_outline(folder: str, trusted: bool) -> Any:
    """All that a distributed checkpoint holds, with a meta tensor for each one that has dimensions."""
    # Importing torch.distributed.checkpoint takes a second, and few checkpoints need it.
    from trainhooks.formats import dcp

    with contextlib.ExitStack() as stack:
        open_part = dcp.part_opener(folder, stack)
        metadata = dcp.read_metadata(open_part(_DCP_METADATA), storage.join(folder, _DCP_METADATA))

        def outline_of(key: str) -> Any:
            tensor = dcp.meta_tensor(metadata, key)
            if tensor is not None and tensor.dim():
                return tensor
            return dcp.read_value(metadata, open_part, key, foreign=True, trusted=trusted)

        return dcp.nest(metadata, outline_of)


def _ours(state: trainer_state.StoredState, facts: dict[str, Any], engine: Mapping[str, Any] | None = None) -> Summary:
    first = next(filter(None, state.ranks))
    facts |= {**asdict(state.progress), "metrics": dict(state.metrics), "ranks": len(state.ranks)}
    for name, value in state.optimizer.items():
        facts[label("optimizer", name)] = _brief(plain.decode(value), _LEVELS)
    if state.optimizer_left_out:
        facts["optimizer"] = "left out"
    for name, value in state.lr_scheduler.items():
        facts[label("lr_scheduler", name)] = _brief(plain.decode(value), 1)
    sections = {"components": state.components, "per_rank_components": first.components, "hooks": state.hooks}
    for section, states in sections.items():
        facts[section] = {name: _brief(plain.decode(value), 1) for name, value in states.items()}
    facts["random_state"] = [name for name, value in (first.random or {}).items() if value is not None]
    facts["data_position"] = first.position is not None
    facts["pending_gradients"] = len(state.gradients) + len(first.gradients)
    if engine is not None:
        # An engine keeps them in flat buffers, whose number says nothing.
        facts["pending_gradients"] = engine["gradients"] is not None
    return Summary({key: value for key, value in facts.items() if value not in ({}, [])}, state.config)


def _brief(value: Any, levels: int) -> Any:
    """Plain values as they are, as far as they are small; a description of the rest."""
    if isinstance(value, np.generic) or (isinstance(value, torch.Tensor) and not value.dim() and not value.is_meta):
        value = value.item()
    if value is None or isinstance(value, bool | int | float):
        return value
    if isinstance(value, str):
        return value if len(value) <= _MAX_TEXT else f"{value[:_MAX_TEXT]}..."
    if isinstance(value, torch.Tensor):
        return f"{dtype_name(value.dtype)} {shape_text(tuple(value.shape))}"
    if isinstance(value, np.ndarray):
        return f"{value.dtype} {shape_text(value.shape)}"
    if isinstance(value, Mapping):
        return _brief_mapping(value, levels)
    if isinstance(value, list | tuple):
        flat = not any(isinstance(item, Mapping | list | tuple) for item in value)
        if len(value) > _MAX_ITEMS or not (flat or levels):
            return plural(len(value), "item")
        items = [_brief(item, max(levels - 1, 0)) for item in value]
        return dict(enumerate(items)) if any(isinstance(item, dict) for item in items) else items
    return f"<{getattr(value, 'origin', type(value).__name__)}>"


def _brief_mapping(value: Mapping[Any, Any], levels: int) -> Any:
    if isinstance(groups := value.get("param_groups"), list) and isinstance(value.get("state"), Mapping):
        return _optimizer(value["state"], groups)
    if isinstance(groups, list) and len(value) == 1:
        return _settings(groups)
    if (
        value
        and all(isinstance(item, torch.Tensor) for item in value.values())
        and any(map(torch.Tensor.dim, value.values()))
    ):
        size = sum(item.numel() * item.itemsize for item in value.values())
        return f"{plural(len(value), 'tensor')}, {size_text(size)}"
    if not levels or len(value) > _MAX_ITEMS:
        return plural(len(value), "item")
    return {str(key): _brief(item, levels - 1) for key, item in value.items()}


def _optimizer(states: Mapping[Any, Any], groups: list[Any]) -> dict[str, Any]:
    kinds = dict.fromkeys(itertools.chain.from_iterable(item for item in states.values() if isinstance(item, Mapping)))
    return {**_settings(groups), "parameters_with_state": len(states), "state": [str(kind) for kind in kinds]}


def _settings(groups: list[Any]) -> dict[str, Any]:
    return {
        key: [_brief(group.get(key), 0) for group in groups if isinstance(group, Mapping)]
        for key in ("lr", "weight_decay")
    }
