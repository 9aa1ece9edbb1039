"""The hook: it checks the runner, gathers what holds its state, and puts its training within a ``Run``."""

from __future__ import annotations

import functools
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from mmengine import hooks as their_hooks
from mmengine.model import BaseAveragedModel
from mmengine.optim import OptimWrapper, OptimWrapperDict, ZeroRedundancyOptimizer
from mmengine.registry import HOOKS
from mmengine.runner import EpochBasedTrainLoop, IterBasedTrainLoop, Runner
from torch.nn import Module

import trainhooks
from trainhooks import BestCheckpointHook, CheckpointHook, CheckpointProcessor, Hook, PreemptionHook, Run, UsageError
from trainhooks.compat.mmengine_runner import WRAPPER_STATE, built_train_loop, has_chosen_seed, resumes_by_itself
from trainhooks.integrations.mmengine.training import Training
from trainhooks.integrations.toolkit import Attributes, RunFactory, scalars, watched

log = logging.getLogger(__name__)


class TrainhooksHook(their_hooks.Hook):  # type: ignore[misc]
    """Gives ``runner.train`` the saves, retention, automatic resume and preemption of a ``Run``, with its arguments.

    ``directory`` defaults to ``checkpoints`` in the runner's ``work_dir``. A step is one of mmengine's iterations.
    In a config file, write each of ``hooks`` and the ``processor`` as ``dict(type="CheckpointHook", keep_last=3)``.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str] | None = None,
        *,
        hooks: Iterable[Hook | Mapping[str, Any]] | None = None,
        components: Mapping[str, Any] | None = None,
        per_rank_components: Mapping[str, Any] | None = None,
        processor: CheckpointProcessor | Mapping[str, Any] | None = None,
        config: Any = None,
        background: bool = True,
        audit: str = "warn",
        mirror: str | os.PathLike[str] | None = None,
    ) -> None:
        if isinstance(hooks, Mapping) or not isinstance(hooks, Iterable | None):
            raise UsageError(f"hooks must be a list of hooks, not a {type(hooks).__name__}.")
        self._directory, self._hooks = directory, None if hooks is None else [_built(hook) for hook in hooks]
        objects = {"components": components, "per_rank_components": per_rank_components}
        options = {"processor": _built(processor), "config": config, "background": background, "audit": audit}
        self._runs = RunFactory("mmengine", directory or ".", hooks=self._hooks, mirror=mirror, **objects, **options)
        self._outputs: dict[str, Any] = {}

    def before_run(self, runner: Runner) -> None:
        """Have the training loop run inside a ``Run``."""
        if (loop := built_train_loop(runner)) is not None:
            loop.run = functools.partial(self._train, runner)

    def after_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Any = None) -> None:
        """Keep the losses for the step's end."""
        self._outputs = scalars(outputs, "") if isinstance(outputs, Mapping) else {}

    def _take_outputs(self) -> dict[str, Any]:
        outputs, self._outputs = self._outputs, {}
        return outputs

    def _train(self, runner: Runner) -> Module:
        directory = self._directory or os.path.join(runner.work_dir, "checkpoints")
        optim, loop = runner.optim_wrapper, runner.train_loop
        wrappers = dict(optim.items()) if isinstance(optim, OptimWrapperDict) else {"optimizer": optim}
        _refuse_unsupported(runner, wrappers.values())
        _check_hooks(runner, directory, self._hooks or ())
        hooks = self._hooks
        if hooks is None and isinstance(loop, IterBasedTrainLoop):
            hooks = [CheckpointHook(every_steps=loop.val_interval), PreemptionHook()]
        optimizers = {name: wrapper.optimizer for name, wrapper in wrappers.items()}

        def new_run(place: Any) -> Run:
            parts = _stateful_parts(runner, wrappers)
            # An averaged model takes each rank's own buffers, such as BatchNorm's statistics.
            averages = [name for name, part in parts.items() if isinstance(part, BaseAveragedModel)]
            own = {name: parts.pop(name) for name in averages if list(parts[name].module.buffers())}
            return self._runs.build(
                {**parts, "place": place},
                own,
                directory=directory,
                model=runner.model,
                optimizer=optimizers if isinstance(optim, OptimWrapperDict) else optim.optimizer,
                lr_scheduler=_schedulers(runner),
                hooks=hooks,
            )

        Training(runner, self._take_outputs).train(new_run)
        model: Module = runner.model
        return model


HOOKS.register_module(module=TrainhooksHook)


def _built(given: Any) -> Any:
    if not isinstance(given, Mapping):
        return given
    arguments = dict(given)
    kind = arguments.pop("type", None)
    if not callable(build := getattr(trainhooks, kind) if kind in trainhooks.__all__ else kind):
        raise UsageError(f"type={kind!r} is no class of trainhooks. Name one as in dict(type='CheckpointHook').")
    return build(**arguments)


def _schedulers(runner: Runner) -> dict[str, Any]:
    given = runner.param_schedulers or []
    # Not their own state_dict, in which OneCycleLR has a function.
    return {
        f"{owner}[{index}] {type(scheduler).__name__}": Attributes(scheduler)
        for owner, schedulers in (given if isinstance(given, dict) else {"param_scheduler": given}).items()
        for index, scheduler in enumerate(schedulers)
    }


def _stateful_parts(runner: Runner, wrappers: Mapping[str, Any]) -> dict[str, Any]:
    parts: dict[str, Any] = {}
    for name, wrapper in wrappers.items():
        parts[f"wrapper/{name}"] = Attributes(wrapper, only=WRAPPER_STATE)
        if hasattr(wrapper, "loss_scaler"):
            parts[f"loss_scaler/{name}"] = wrapper.loss_scaler
    for hook in runner.hooks:
        if (state := _state_of(hook)) is not None:
            name = type(hook).__name__
            while name in parts:
                name += "'"
            parts[name] = state
    own = [hook for hook in runner.hooks if not type(hook).__module__.startswith(("mmengine.", "trainhooks."))]
    parts["others"] = watched(hook for hook in own if _state_of(hook) is None)
    return parts


def _state_of(hook: Any) -> Any:
    if hasattr(hook, "state_dict") and hasattr(hook, "load_state_dict"):
        return hook
    if isinstance(hook, their_hooks.EarlyStoppingHook):
        return Attributes(hook, only=("wait_count", "best_score"))
    return hook.ema_model if isinstance(hook, their_hooks.EMAHook) else None


def _refuse_unsupported(runner: Runner, wrappers: Iterable[Any]) -> None:
    loop = runner.train_loop
    if not isinstance(runner, Runner):
        raise UsageError(f"TrainhooksHook cannot reach the state of a {type(runner).__name__}. Use mmengine's Runner.")
    base = IterBasedTrainLoop if isinstance(loop, IterBasedTrainLoop) else EpochBasedTrainLoop
    if any(getattr(type(loop), name, None) is not getattr(base, name, None) for name in ("run", "run_epoch")):
        raise UsageError(
            f"TrainhooksHook would skip {type(loop).__name__}'s own run or run_epoch. Move that code to run_iter or "
            "to a hook."
        )
    for wrapper in wrappers:
        for part in (runner.model, wrapper, wrapper.optimizer):
            is_sharded = isinstance(part, ZeroRedundancyOptimizer) or "FullySharded" in type(part).__name__
            if is_sharded or (part is wrapper and (not isinstance(part, OptimWrapper) or hasattr(part, "opt_level"))):
                raise UsageError(
                    f"{type(part).__name__} keeps its state where TrainhooksHook cannot reach it. Use DDP with "
                    "OptimWrapper or AmpOptimWrapper, or mmengine's own checkpoints."
                )
    if resumes_by_itself(runner):
        raise UsageError(
            "This runner has resume=True, or has trained already. TrainhooksHook resumes by itself, in a new runner: "
            "leave out resume. To start from the weights of one of mmengine's checkpoints, use load_from."
        )
    if not has_chosen_seed(runner):
        raise UsageError(
            "Without a seed, mmengine shuffles the data differently at each launch, so a resume could not be exact. "
            "Set randomness=dict(seed=0)."
        )


def _check_hooks(runner: Runner, directory: str | os.PathLike[str], ours: Iterable[Hook]) -> None:
    if sum(isinstance(hook, TrainhooksHook) for hook in runner.hooks) > 1:
        raise UsageError("A runner takes one TrainhooksHook. Give that one all the hooks.")
    for hook in runner.hooks:
        problem = None
        saves_own_state = type(hook).before_save_checkpoint is not their_hooks.Hook.before_save_checkpoint
        if isinstance(hook, their_hooks.CheckpointHook):
            if os.path.realpath(hook.out_dir or runner.work_dir) == os.path.realpath(directory):
                raise UsageError(
                    f"mmengine's CheckpointHook writes files of the same names to {directory}. Choose another "
                    "directory, or set default_hooks=dict(checkpoint=None)."
                )
            if hook.save_best is not None:
                problem = "forgets its best score at a resume. Use trainhooks.BestCheckpointHook in place of save_best"
        elif isinstance(hook, their_hooks.EMAHook) and any(isinstance(own, BestCheckpointHook) for own in ours):
            problem = (
                "has validation score the averaged weights, but output_best holds the trained ones unless the "
                "processor has output_from='mmengine/EMAHook'"
            )
        elif saves_own_state and _state_of(hook) is None:
            problem = "saves by before_save_checkpoint, which is not called. Give it state_dict and load_state_dict"
        if problem is not None and runner.rank == 0:
            log.warning("%s %s.", type(hook).__name__, problem)
