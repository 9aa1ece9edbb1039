"""Describe a model that has PEFT adapters in an output folder, without importing peft.

Such a folder gets no ``config.json``. With one, ``from_pretrained`` would look for the base model's names among the
weights, find none of them, and return a random model.
"""

from __future__ import annotations

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch.nn import Module

from trainhooks.formats import adapted_model
from trainhooks.tensors.names import unwrap, walk


def find(model: Module) -> Any:
    """The outermost module that has adapters: a ``PeftModel``, or a model that they were put into. Else None."""
    for module in model.modules():
        if isinstance(getattr(module, "peft_config", None), Mapping):
            # A model keeps this attribute after its adapters have been merged and unloaded.
            has_layers = any(type(part).__module__.startswith("peft.") for part in module.modules())
            return unwrap(module) if has_layers else None
    return None


def base_of(adapted: Any) -> Any:
    return adapted.get_base_model() if hasattr(adapted, "get_base_model") else adapted


def describe(model: Module, adapted: Any, base_config: Any, folder: str) -> None:
    """Write each adapter's config where PEFT would, and what a merge must know besides."""
    base = base_of(adapted)
    kind = next(kind for kind in type(base).__mro__ if not kind.__name__.startswith("FSDP"))
    for name, live in adapted.peft_config.items():
        config = copy.copy(live)
        config.inference_mode = True
        config.base_model_name_or_path = live.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        # The order of a set differs between processes, and the same run must give the same files.
        vars(config).update({key: sorted(value) for key, value in vars(live).items() if isinstance(value, set)})
        # AutoPeftModel finds the base's class from the task, or else from this.
        origin = None if config.task_type else {"base_model_class": kind.__name__, "parent_library": kind.__module__}
        config.save_pretrained(str(Path(folder, adapted_model.config_name(name)).parent), auto_mapping_dict=origin)
    active = getattr(adapted, "active_adapters", list(adapted.peft_config))
    loaded_dtype = getattr(getattr(base, "config", None), "dtype", None)
    facts = adapted_model.AdaptedModel(
        adapters=list(adapted.peft_config),
        active_adapters=list(active() if callable(active) else active),
        prefix=next(prefix for prefix, module in walk(model) if module is adapted),
        is_wrapped=base is not adapted,
        base_config=None if base_config is None else json.loads(base_config.to_json_string()),
        loaded_dtype=None if loaded_dtype is None else str(loaded_dtype).removeprefix("torch."),
    )
    Path(folder, adapted_model.NAME).write_bytes(facts.encode())
