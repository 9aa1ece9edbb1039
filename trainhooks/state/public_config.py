"""A run's config as plain JSON values with its secrets left out, and how two such configs differ."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import logging
import math
import sys
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch

from trainhooks.compat import omegaconf_nodes
from trainhooks.errors import UsageError
from trainhooks.state.secrets import is_secret, secret_items, without_secrets
from trainhooks.wording import flattened

log = logging.getLogger(__name__)

_LEFT_OUT = object()
_MAX_DEPTH = 64


def public_config(config: Any, *, report: bool = False) -> dict[str, Any]:
    """The live config is only read. With ``report``, log where something was left out."""
    if config is None:
        return {}
    left_out: list[str] = []
    result = _public(config, (), left_out)
    if not isinstance(result, dict):
        raise UsageError(f"config must be a mapping, a dataclass or a Namespace, not a {type(config).__name__}.")
    if report and left_out:
        log.info("Left out of the stored config, in whole or in part, as possible secrets: %s.", ", ".join(left_out))
    return result


def config_changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    # An earlier release may have stored a secret that this one leaves out. That is no change, and must not be shown.
    before, after = (
        {key: repr(value) for key, value in flattened(public_config(config)).items()} for config in (old, new)
    )
    return [
        f"{key}: {before.get(key, '(unset)')} -> {after.get(key, '(unset)')}"
        for key in {**before, **after}
        if before.get(key) != after.get(key)
    ]


def _public(value: Any, path: tuple[str, ...], left_out: list[str]) -> Any:
    if len(path) > _MAX_DEPTH:
        raise UsageError(f"config is nested more than {_MAX_DEPTH} deep, or contains itself.")
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is not None and omegaconf.OmegaConf.is_config(value):
        keys = value.keys() if isinstance(value, Mapping) else range(len(value))
        items = {key: _resolved(value, key) for key in keys}
        value = items if isinstance(value, Mapping) else list(items.values())
    elif isinstance(value, argparse.Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {item.name: getattr(value, item.name) for item in dataclasses.fields(value)}
    if isinstance(value, (set, frozenset)):
        value = sorted(value, key=repr)
    if isinstance(value, (Mapping, list, tuple)):
        secret, kept = secret_items(value), {}
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            inner = (*path, str(key))
            if item is _LEFT_OUT or key in secret:
                left_out.append(".".join(inner))
            else:
                kept[inner[-1]] = _public(item, inner, left_out)
        return kept if isinstance(value, Mapping) else [kept.get(str(index)) for index in range(len(value))]
    leaf = _leaf(value)
    if isinstance(leaf, str) and (cleaned := without_secrets(leaf)) != leaf:
        left_out.append(".".join(path))
        return cleaned
    return leaf


def _leaf(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, (str, PurePath, torch.dtype, torch.device)):
        return str(value)
    # Not its repr, which could show a secret, or an address that changes with each launch.
    return f"<{getattr(value, '__qualname__', type(value).__qualname__)}>"


def _resolved(container: Any, key: Any) -> Any:
    if omegaconf_nodes.draws_on_secret(container, key, is_secret):
        return _LEFT_OUT
    try:
        return container[key]
    except Exception:
        # A missing value or an interpolation that cannot be resolved here stays as it was typed.
        return omegaconf_nodes.as_typed(container, key)
