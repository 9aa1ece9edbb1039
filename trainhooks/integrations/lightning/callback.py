"""The callback: it checks the trainer, and puts a fit within a ``Run`` in the place of Lightning's own."""

from __future__ import annotations

import contextlib
import functools
import logging
import os
import signal
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from torch.nn import Module

from trainhooks import (
    BestCheckpointHook,
    CheckpointHook,
    CheckpointProcessor,
    Hook,
    PreemptionHook,
    RollbackHook,
    Run,
    UsageError,
)
from trainhooks.compat.lightning.feed import hold_back_loaders
from trainhooks.compat.lightning.packages import callback_classes, module_for
from trainhooks.compat.lightning.trainer import (
    has_loaded_checkpoint,
    remove_signal_handler,
    requeue_signal,
    stop_watching_other_ranks,
)
from trainhooks.compat.patches import replaced
from trainhooks.integrations.lightning.fit import Fit

if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    Callback = type("Callback", tuple(callback_classes()), {})

log = logging.getLogger(__name__)

_RESERVED = ("lightning", "lightning_metrics", "lightning_data")


class TrainhooksCallback(Callback):
    """Gives ``trainer.fit`` the saves, retention, automatic resume and preemption of a ``Run``, with its arguments.

    The model, the optimizers and the schedulers are the trainer's. Hooks get the metrics from ``self.log``. The
    trainer may be from ``lightning`` or from ``pytorch_lightning``.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        hooks: Iterable[Hook] | Mapping[str, Hook] | None = None,
        components: Mapping[str, Any] | None = None,
        per_rank_components: Mapping[str, Any] | None = None,
        processor: CheckpointProcessor | None = None,
        config: Any = None,
        background: bool = True,
        audit: str = "warn",
        mirror: str | os.PathLike[str] | None = None,
    ) -> None:
        if hooks is None:
            hooks = [CheckpointHook(), PreemptionHook()]
        elif isinstance(hooks, Iterable) and not isinstance(hooks, Mapping):
            hooks = list(hooks)
        run = functools.partial(
            Run, hooks=hooks, processor=processor, background=background, audit=audit, mirror=mirror
        )
        # A Run that is never entered touches nothing, and refuses bad arguments here and not deep within fit.
        unused = run(directory, model=Module(), components=components, per_rank_components=per_rank_components)
        self._new_run = functools.partial(run, unused.directory, config=config)
        self._hooks: list[Hook] = list(hooks.values() if isinstance(hooks, Mapping) else hooks)
        self._components, self._per_rank_components = dict(components or {}), dict(per_rank_components or {})
        if taken := [name for name in _RESERVED if name in self._components or name in self._per_rank_components]:
            raise UsageError(f"The component name {taken[0]!r} holds Lightning's own state. Choose another.")
        self._changes = contextlib.ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Remove Lightning's default ``ModelCheckpoint``, and refuse a trainer that cannot resume exactly."""
        _remove_default_checkpoint(trainer)
        if stage != "fit" or _is_trial(trainer):
            return
        _refuse_unsupported(trainer)
        # configure_optimizers may build the loaders already, and must not start them. A tuner is the exception: it runs
        # Lightning's own loop, which expects them started.
        callbacks = module_for(trainer, "pytorch.callbacks")
        if not _callbacks_of(trainer, callbacks.BatchSizeFinder, callbacks.LearningRateFinder):
            self._changes.enter_context(hold_back_loaders(trainer))

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Have the fit loop run inside a ``Run``."""
        if _is_trial(trainer):
            log.info("With fast_dev_run, TrainhooksCallback neither resumes nor saves.")
            return
        if has_loaded_checkpoint(trainer):
            raise UsageError(
                f"Lightning has loaded {trainer.ckpt_path}, but TrainhooksCallback resumes by itself. Leave out "
                "ckpt_path. To start from that file's weights, use LoadCheckpointHook(resume_from=..., "
                "load_all_state=False)."
            )
        self._changes.close()
        self._changes.enter_context(hold_back_loaders(trainer))
        self._changes.enter_context(replaced(trainer, "_run_stage", lambda: self._fit(trainer)))

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        """Put back what the callback changed in the trainer."""
        self._changes.close()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """Put back what the callback changed in the trainer."""
        self._changes.close()

    def _fit(self, trainer: Trainer) -> None:
        ranked = [hook.metric_key for hook in self._hooks if isinstance(hook, BestCheckpointHook)]
        fit = Fit(trainer, ranked, rolls_back=any(isinstance(hook, RollbackHook) for hook in self._hooks))
        run = self._new_run(
            model=_model_of(trainer),
            optimizer=_named(trainer.optimizers),
            lr_scheduler=_named([config.scheduler for config in trainer.lr_scheduler_configs]),
            components={**self._components, "lightning": fit.state},
            per_rank_components={
                **self._per_rank_components,
                "lightning_metrics": fit.metrics,
                "lightning_data": fit.feed,
            },
        )
        _take_signals(trainer, {n for hook in self._hooks if isinstance(hook, PreemptionHook) for n in hook.signals})
        try:
            fit.train(run)
        except SystemExit:
            # The other ranks are leaving with the same status.
            stop_watching_other_ranks(trainer)
            raise
        finally:
            self._changes.close()


def _model_of(trainer: Trainer) -> Module:
    """FSDP1's wrapper holds the parameters of the module inside it."""
    is_fsdp = isinstance(trainer.strategy, module_for(trainer, "pytorch.strategies").FSDPStrategy)
    return trainer.strategy.model if is_fsdp and trainer.strategy.model is not None else trainer.lightning_module


def _named(objects: Sequence[Any]) -> Any:
    """A lone optimizer or scheduler is stored bare, as from any other loop."""
    return objects[0] if len(objects) == 1 else {str(index): item for index, item in enumerate(objects)}


# Trainer's class does not declare fast_dev_run or callbacks, hence Any.
def _is_trial(trainer: Any) -> bool:
    return bool(trainer.fast_dev_run)


def _remove_default_checkpoint(trainer: Any) -> None:
    kind = module_for(trainer, "pytorch.callbacks").ModelCheckpoint
    kept = [callback for callback in trainer.callbacks if not _is_default_checkpoint(callback, kind)]
    if len(kept) < len(trainer.callbacks):
        trainer.callbacks = kept
        if trainer.is_global_zero:
            log.info("TrainhooksCallback takes the place of Lightning's default ModelCheckpoint.")


def _callbacks_of(trainer: Any, *kinds: type[Callback]) -> list[Callback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kinds)]


def _is_default_checkpoint(callback: Callback, kind: type) -> bool:
    """Whether this is what ``enable_checkpointing`` adds. One with any setting of the user's stays."""
    if type(callback) is not kind:
        return False
    default = kind()
    settings = ("state_key", "dirpath", "filename", "save_last", "save_top_k", "save_weights_only", "save_on_exception")
    return all(getattr(callback, name) == getattr(default, name) for name in settings)


def _refuse_unsupported(trainer: Trainer) -> None:
    callbacks, strategies = module_for(trainer, "pytorch.callbacks"), module_for(trainer, "pytorch.strategies")
    if len(_callbacks_of(trainer, TrainhooksCallback)) > 1:
        raise UsageError("A trainer takes one TrainhooksCallback. Give that one all the hooks.")
    if isinstance(trainer.strategy, (strategies.DeepSpeedStrategy, strategies.XLAStrategy)):
        raise UsageError(
            f"{type(trainer.strategy).__name__} keeps its state where TrainhooksCallback cannot reach it. "
            "Use strategy='ddp', or Lightning's own checkpoints."
        )
    for callback in _callbacks_of(trainer, callbacks.BaseFinetuning, callbacks.StochasticWeightAveraging):
        raise UsageError(
            f"{type(callback).__name__} replaces parameter groups or schedulers during the fit, so its checkpoints "
            "could not be resumed. Build them all in configure_optimizers; to average weights, use WeightAveraging."
        )


def _take_signals(trainer: Trainer, numbers: set[signal.Signals]) -> None:
    """Remove Lightning's handlers, or the hook would call them after its save, as it does the user's own."""
    if threading.current_thread() is not threading.main_thread():
        return
    for number in numbers:
        remove_signal_handler(trainer, number)
    if requeue_signal(trainer) in numbers and trainer.is_global_zero:
        log.warning(
            "PreemptionHook takes over the signal on which Lightning would requeue this SLURM job: it saves and exits. "
            "Requeue on its exit status in the job script, and pass plugins=SLURMEnvironment(auto_requeue=False)."
        )
