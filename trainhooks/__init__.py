"""Checkpointing for PyTorch trainers: stop at any moment, run the same command again, and end with the same bits."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

if _TYPE_CHECKING:
    from trainhooks import config as config
    from trainhooks import tools as tools
    from trainhooks import weights as weights
    from trainhooks.data.resumable import ResumableLoader
    from trainhooks.errors import DamageError, FormatError, MismatchError, StorageError, TrainhooksError, UsageError
    from trainhooks.folder.catalogue import Checkpoint, list_checkpoints
    from trainhooks.formats.manifest import Progress
    from trainhooks.hooks.best import BestCheckpointHook
    from trainhooks.hooks.context import HookContext
    from trainhooks.hooks.hook import Hook
    from trainhooks.hooks.periodic import CheckpointHook
    from trainhooks.hooks.preemption import PreemptionHook
    from trainhooks.hooks.rollback import RollbackHook
    from trainhooks.hooks.start import LoadCheckpointHook
    from trainhooks.processors.processor import CheckpointProcessor
    from trainhooks.processors.safetensors import SafetensorsProcessor
    from trainhooks.processors.sharded import ShardedProcessor
    from trainhooks.run.run import Run
    from trainhooks.state.restore import LoadReport
    from trainhooks.state.training import TrainingState
    from trainhooks.trainer import EpochTrainer
    from trainhooks.weights.reading import load_weights

__all__ = [
    "BestCheckpointHook",
    "Checkpoint",
    "CheckpointHook",
    "CheckpointProcessor",
    "DamageError",
    "EpochTrainer",
    "FormatError",
    "Hook",
    "HookContext",
    "LoadCheckpointHook",
    "LoadReport",
    "MismatchError",
    "PreemptionHook",
    "Progress",
    "ResumableLoader",
    "RollbackHook",
    "Run",
    "SafetensorsProcessor",
    "ShardedProcessor",
    "StorageError",
    "TrainhooksError",
    "TrainingState",
    "UsageError",
    "list_checkpoints",
    "load_weights",
]

# Each name is imported on first use, so that listing checkpoints does not wait for torch.
_HOMES = {
    "data.resumable": ["ResumableLoader"],
    "errors": ["DamageError", "FormatError", "MismatchError", "StorageError", "TrainhooksError", "UsageError"],
    "folder.catalogue": ["Checkpoint", "list_checkpoints"],
    "formats.manifest": ["Progress"],
    "hooks.best": ["BestCheckpointHook"],
    "hooks.context": ["HookContext"],
    "hooks.hook": ["Hook"],
    "hooks.rollback": ["RollbackHook"],
    "hooks.start": ["LoadCheckpointHook"],
    "hooks.periodic": ["CheckpointHook"],
    "hooks.preemption": ["PreemptionHook"],
    "processors.processor": ["CheckpointProcessor"],
    "processors.safetensors": ["SafetensorsProcessor"],
    "processors.sharded": ["ShardedProcessor"],
    "run.run": ["Run"],
    "state.restore": ["LoadReport"],
    "state.training": ["TrainingState"],
    "trainer": ["EpochTrainer"],
    "weights.reading": ["load_weights"],
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in ("config", "tools", "weights"):
            return _import_module(f"{__name__}.{name}")
        for home, names in _HOMES.items():
            if name in names:
                return getattr(_import_module(f"{__name__}.{home}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "config", "tools", "weights"]
