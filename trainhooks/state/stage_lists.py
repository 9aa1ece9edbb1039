"""One model from the several pipeline stages that a rank holds."""

from __future__ import annotations

import logging
from collections import Counter
from typing import Any

from torch.nn import Module, ModuleList

from trainhooks.compat.torch_modules import buffer_table, has_own_loading, unsaved_buffers
from trainhooks.tensors.names import StageList, walk
from trainhooks.weights.receivers import survey

log = logging.getLogger(__name__)


def as_model(given: Any) -> Any:
    """A ``PipelineStage`` stands for its module. Anything but a stage or a list of stages comes back as it is."""
    parts = given if isinstance(given, (list, tuple)) else [given]
    modules = [part if isinstance(part, Module) else getattr(part, "submod", None) for part in parts]
    stages = [module for module in modules if isinstance(module, Module)]
    if not stages or len(stages) != len(modules):
        return given
    if len(stages) == 1:
        return stages[0]
    if (shared := _shared_name(stages)) is None:
        return StageList(stages)
    log.warning("Several stages of this rank have %r, so each one's names begin with its place in the list.", shared)
    return ModuleList(stages)


def _shared_name(stages: list[Module]) -> str | None:
    """A name that would not tell which of the stages is meant."""
    places: dict[str, int] = {}
    for found in map(survey, stages):
        for name, owner in found.owners.items():
            if places.setdefault(name, place := id(found.tensors.get(name, owner))) != place:
                return name
    # A load finds these modules by their paths.
    paths = Counter(prefix for stage in stages for prefix in dict(walk(stage)))
    for prefix, module in (item for stage in stages for item in walk(stage) if paths[item[0]] > 1):
        if buffers := [name for name in buffer_table(module) if name not in unsaved_buffers(module)]:
            return prefix + buffers[0]
        if has_own_loading(module, is_root=False):
            return f"{prefix}load_state_dict"
    return None
