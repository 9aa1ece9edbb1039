"""Hooks from a config that keys them by name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import trainhooks
from trainhooks.config.targets import build, check, closest, lacks_argument, plain
from trainhooks.errors import UsageError
from trainhooks.hooks.hook import Hook

if TYPE_CHECKING:
    from torch.nn import Module

_INITIALIZER = "model_weight_initializer"
# Our configs have these keys and values, and a user's class that takes the place of ours need not know them.
_LATER_KEYS: Mapping[str, object] = {
    "override": [],
    "grace_seconds": None,
    "slurm_margin_seconds": 10,
    "notices": None,
    "notices_address": None,
}


def build_hooks(cfg: Mapping[Any, Any] | None) -> dict[str, Hook]:
    """The hooks that ``cfg.hooks``, or a config that has ``hooks``, describes. Null entries are left out.

    A ``model_weight_initializer`` is instantiated when it is called, so a resume does not read its file.
    """
    if isinstance(cfg, Mapping) and "hooks" in cfg:
        cfg = cfg["hooks"]
    entries = {} if cfg is None else plain(cfg)
    if not isinstance(entries, Mapping):
        raise UsageError("hooks must map a name to each hook, as in `hooks: {checkpoint: {_target_: ...}}`.")
    targeted = [name for name, node in entries.items() if isinstance(node, Mapping) and "_target_" in node]
    hooks = {}
    for name, node in entries.items():
        if node is None:
            continue
        if name not in targeted:
            raise UsageError(
                f"hooks.{name} has no _target_, and null is what turns a hook off. {closest(name, targeted)}"
            )
        hooks[str(name)] = _hook(node, f"hooks.{name}")
    return hooks


def _hook(node: Mapping[str, Any], where: str) -> Hook:
    arguments, objects = dict(node), {}
    if isinstance(node.get(_INITIALIZER), Mapping):
        check(node[_INITIALIZER], f"{where}.{_INITIALIZER}")
        objects[_INITIALIZER] = _LateInitializer(arguments.pop(_INITIALIZER), f"{where}.{_INITIALIZER}")
    for key, default in _LATER_KEYS.items():
        if key in node and node[key] == default and lacks_argument(node, key, where):
            del arguments[key]
    hook = build(arguments, where, **objects)
    if not isinstance(hook, Hook):
        raise UsageError(f"{where} gives a {type(hook).__name__}. Its _target_ must be a subclass of trainhooks.Hook.")
    return hook


@dataclass(frozen=True)
class _LateInitializer:
    node: Mapping[str, Any]
    where: str

    def __call__(self, model: Module) -> None:
        initializer = build(self.node, self.where)
        if not callable(initializer):
            raise UsageError(f"{self.where} gives a {type(initializer).__name__}, not a function. Add _partial_: true.")
        trainhooks.CheckpointProcessor().initialize_model(model, initializer)
