"""What a trainer's private connectors and launcher know of its checkpoint, its signals and its other ranks."""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING, Any

from trainhooks.compat.lightning.packages import module_for

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


def has_loaded_checkpoint(trainer: Trainer) -> bool:
    return bool(trainer._checkpoint_connector._loaded_checkpoint)


def remove_signal_handler(trainer: Trainer, number: signal.Signals) -> None:
    """Put back the handler that the signal had before Lightning set its own."""
    original: Any = trainer._signal_connector._original_handlers.get(number)
    signal.signal(number, original or signal.SIG_DFL)


def requeue_signal(trainer: Trainer) -> signal.Signals | None:
    """The signal on which Lightning would requeue its SLURM job, if there is one."""
    cluster: Any = trainer._accelerator_connector.cluster_environment
    is_slurm = isinstance(cluster, module_for(trainer, "fabric.plugins.environments").SLURMEnvironment)
    return cluster.requeue_signal if is_slurm and cluster.auto_requeue else None


def stop_watching_other_ranks(trainer: Trainer) -> None:
    """Lightning's launcher kills this process when a rank that it started exits with any status but 0."""
    launcher: Any = trainer.strategy.launcher
    if isinstance(launcher, module_for(trainer, "pytorch.strategies.launchers")._SubprocessScriptLauncher):
        launcher.procs.clear()
