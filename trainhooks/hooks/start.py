"""``LoadCheckpointHook``: what a run starts from."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from trainhooks.errors import UsageError
from trainhooks.hooks import arguments
from trainhooks.hooks.context import HookContext
from trainhooks.hooks.hook import Hook

# Another hook may make its own folder within the run's, and so at the mount point of a volume that is missing.
_BEFORE_ALL = -1_000_000


class LoadCheckpointHook(Hook):
    """Says what a run starts from while its folder has no checkpoint of its own.

    The run's own newest good checkpoint wins; else ``resume_from``, which is never modified; else the initializer.
    With ``resume=False``, a folder that has checkpoints is refused. With ``resume="must"``, one that has none is,
    before anything is written: neither ``resume_from`` nor the initializer stands in for them. With ``strict=False``,
    keys and components that only one side has are reported and not refused.

    ``load_all_state=False`` takes only the weights of ``resume_from``: the run's own checkpoints always load whole.
    ``model_weight_initializer`` is called with the model. ``initialize_after_preemption`` runs it before a resume too,
    and lets it set skipped tensors; that is the default when the processor skips any.

    A resume keeps the stored settings, except those in ``override``: ``"lr"`` or any other key of a parameter group,
    and ``"lr_scheduler"``, with which this launch's schedule takes over at the stored position. It may stay on.
    """

    priority = 90
    """It runs after your own hooks, which have 50 unless you set another. With ``resume="must"`` it runs first."""

    def __init__(
        self,
        resume: bool | Literal["must"] = True,
        resume_from: str | os.PathLike[str] | None = None,
        load_all_state: bool = True,
        strict: bool = True,
        model_weight_initializer: Callable[..., Any] | None = None,
        initialize_after_preemption: bool | None = None,
        override: str | Sequence[str] | None = (),
    ) -> None:
        self.resume = arguments.resume_mode(resume)
        if self.resume == "must":
            self.priority = _BEFORE_ALL
        self.resume_from = resume_from
        self.load_all_state = arguments.flag(load_all_state, "load_all_state")
        self.strict = arguments.flag(strict, "strict")
        self.model_weight_initializer = model_weight_initializer
        self.initialize_after_preemption = initialize_after_preemption
        self.override = arguments.words(override, "override")
        if initialize_after_preemption is not None:
            arguments.flag(initialize_after_preemption, "initialize_after_preemption")
        if resume_from is not None and not (isinstance(resume_from, (str, os.PathLike)) and os.fspath(resume_from)):
            raise UsageError(f"resume_from must be a path, not {resume_from!r}.")
        if not load_all_state and resume_from is None:
            raise UsageError(
                "load_all_state=False needs resume_from: a run's own checkpoints always load whole. "
                "To start again from a run's weights, use a new folder and pass the old one as resume_from."
            )
        if model_weight_initializer is not None and not callable(model_weight_initializer):
            is_config = isinstance(model_weight_initializer, Mapping)
            raise UsageError(
                f"model_weight_initializer must be callable, and is a {type(model_weight_initializer).__name__}."
                + (" Build hooks from a config with trainhooks.config.build_hooks." if is_config else "")
            )

    def before_run(self, context: HookContext) -> None:
        """Tell the run what to start from."""
        context.start_from(
            self.resume_from,
            resume=self.resume,
            load_all_state=self.load_all_state,
            strict=self.strict,
            model_weight_initializer=self.model_weight_initializer,
            initialize_after_preemption=self.initialize_after_preemption,
            override=self.override,
        )
