"""A quick look at what the state dicts hold, which is enough to name what some code has changed."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from trainhooks.compat.deepspeed_objects import partition_of
from trainhooks.formats import plain
from trainhooks.state.checks.differences import differences
from trainhooks.state.live import LiveState, label, scope_of, stateful_objects
from trainhooks.tensors.identity import is_dense, local_part
from trainhooks.tensors.names import unwrapped_buffers, unwrapped_parameters
from trainhooks.weights.receivers import reshard, survey

_SAMPLED_VALUES = 64


class Glance:
    """It keeps a sample of each tensor. ``only_large`` leaves out all but the parameters and the optimizers' state."""

    def __init__(self, live: LiveState, *, only_large: bool = False) -> None:
        self._live, self._only_large = live, only_large
        self._seen = self._look()
        # A state may hold a reading of a clock, which differs with no code in between.
        self._restless = set[str]() if only_large else set(self._differing())

    def changed(self) -> list[str]:
        """The key paths that differ by now."""
        return [name for name in self._differing() if name not in self._restless]

    def _differing(self) -> list[str]:
        now, names = self._look(), []
        for name, seen in self._seen.items():
            names += [plain.describe(item.path) for item in differences(seen, now.get(name, seen), (name,))]
        return names

    def _look(self) -> dict[str, Any]:
        live, scope = self._live, scope_of(self._live)
        reshard(live.model)
        parameters = unwrapped_parameters(live.model).items()
        seen: dict[str, Any] = {f"model.{name}": partition_of(item) for name, item in parameters}
        for key, optimizer in live.optimizers.items():
            name = label("optimizer", key)
            if isinstance(state := getattr(optimizer, "state", None), Mapping):
                seen[f"{name}.state"] = [_tensors_in(values) for values in state.values() if values]
            for index, group in enumerate(() if self._only_large else getattr(optimizer, "param_groups", ())):
                seen[f"{name}.param_groups[{index}]"] = {"lr": group.get("lr")}
        if not self._only_large:
            saved = survey(live.model).tensors
            seen |= {f"model.{name}": item for name, item in unwrapped_buffers(live.model).items() if name in saved}
            for name, item in stateful_objects(live, hooks=False).items():
                seen[name] = plain.encode(item.state_dict(), name, scope)
        return {name: plain.map_tensors(value, _sample) for name, value in seen.items()}


def is_setting(name: str) -> bool:
    """Whether this is a learning rate or its schedule, which a script may well change at a resume on purpose."""
    return name.startswith("lr_scheduler") or (name.startswith("optimizer") and ".param_groups[" in name)


def _tensors_in(values: Any) -> list[torch.Tensor]:
    return [item for item in values.values() if torch.is_tensor(item)] if isinstance(values, Mapping) else []


def _sample(tensor: torch.Tensor) -> Any:
    values = local_part(tensor)
    if not is_dense(values) or values.is_meta:
        return None
    # An odd step does not stay in one column of a matrix.
    return values.detach().reshape(-1)[:: values.numel() // _SAMPLED_VALUES | 1].to("cpu", copy=True)
