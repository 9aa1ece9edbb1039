"""A run's hooks in their order, sorted into the stages that they take part in."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping

from trainhooks.errors import UsageError
from trainhooks.hooks.hook import Hook
from trainhooks.hooks.periodic import CheckpointHook
from trainhooks.hooks.preemption import PreemptionHook
from trainhooks.hooks.probe import PLAN_VARIABLE, Probe

Hooks = Iterable[Hook] | Mapping[str, Hook]


class Stages:
    def __init__(self, hooks: Hooks | None) -> None:
        named = _named([CheckpointHook(), PreemptionHook()] if hooks is None else hooks)
        if os.environ.get(PLAN_VARIABLE):
            named.append(("check-resume", Probe.from_environment()))
        named.sort(key=lambda entry: entry[1].priority)
        self.hooks = [hook for _, hook in named]
        self.stateful: dict[str, Hook] = {}
        for name, hook in named:
            if _overrides(hook, "state_dict") != _overrides(hook, "load_state_dict"):
                raise UsageError(f"The hook {name} needs both state_dict and load_state_dict, or neither.")
            if _overrides(hook, "state_dict") and self.stateful.setdefault(name, hook) is not hook:
                raise UsageError(f"Two hooks with state are called {name!r}. Set another `name` on one of them.")
        self.after_load = self._stage("after_load")
        self.before_epoch = self._stage("before_epoch")
        self.before_step = self._stage("before_step")
        self.before_batch = self._stage("before_batch")
        self.after_step = self._stage("after_step")
        self.after_epoch = self._stage("after_epoch")
        self.after_save = self._stage("after_save")
        self.after_run = self._stage("after_run")

    def _stage(self, method: str) -> list[Callable[..., None]]:
        return [getattr(hook, method) for hook in self.hooks if _overrides(hook, method)]


def _overrides(hook: Hook, method: str) -> bool:
    return getattr(getattr(hook, method), "__func__", None) is not getattr(Hook, method)


def _named(hooks: Hooks) -> list[tuple[str, Hook]]:
    if not isinstance(hooks, Iterable):
        raise UsageError(f"hooks must be a list or a mapping of hooks, not a {type(hooks).__name__}.")
    entries = list(hooks.items()) if isinstance(hooks, Mapping) else [(None, hook) for hook in hooks]
    for _, hook in entries:
        if not isinstance(hook, Hook):
            hint = " Build hooks from a config with trainhooks.config.build_hooks." if isinstance(hook, Mapping) else ""
            raise UsageError(f"Each hook must be an instance of trainhooks.Hook, and {hook!r} is not.{hint}")
    return [(str(key or hook.name or type(hook).__name__), hook) for key, hook in entries]
