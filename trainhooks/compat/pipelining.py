"""The passes by which a stage of ``torch.distributed.pipelining`` learns its shapes, in a process's first step."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from trainhooks.compat.patches import replaced

TRIAL_PASSES = ("_prepare_forward_infra", "_prepare_backward_infra")


def around_trial_passes(
    guard: Callable[[Module], contextlib.AbstractContextManager[object]], stack: contextlib.ExitStack
) -> None:
    """Run them within ``guard(the stage's module)``. The class is patched, since a run may know only that module."""
    if (kind := getattr(sys.modules.get("torch.distributed.pipelining"), "PipelineStage", None)) is None:
        return

    def guarded(original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def prepare(stage: Any, *arguments: Any, **keywords: Any) -> Any:
            with guard(stage.submod):
                return original(stage, *arguments, **keywords)

        return prepare

    for name in TRIAL_PASSES:
        stack.enter_context(replaced(kind, name, guarded(getattr(kind, name))))


def keep_gradients(stack: contextlib.ExitStack) -> None:
    """Newer schedules clear an FSDP2 stage's gradients after the trial, and with them those that a resume put back."""
    kind = getattr(sys.modules.get("torch.distributed.pipelining.schedules"), "_PipelineSchedule", None)
    if (original := getattr(kind, "_initialize_pp_stages", None)) is None:
        return

    @functools.wraps(original)
    def initialize(schedule: Any, stages: Any, *arguments: Any, **keywords: Any) -> Any:
        held = [(item, item.grad) for stage in stages for item in stage.submod.parameters() if item.grad is not None]
        for parameter, _ in held:
            parameter.grad = None
        try:
            return original(schedule, stages, *arguments, **keywords)
        finally:
            for parameter, gradient in held:
                parameter.grad = gradient

    stack.enter_context(replaced(kind, "_initialize_pp_stages", initialize))
