"""What Lightning's own checkpoints hold besides weights, optimizers and schedulers, as one component."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities.core.apply_func import apply_to_collection
from torch.utils.weak import WeakIdKeyDictionary

from trainhooks.compat.lightning.packages import module_for

if TYPE_CHECKING:
    from lightning.pytorch import Trainer


class TrainerState:
    """A load only keeps the state. ``restore`` hands it out, once the weights are in place for the hooks to see."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer: Any = trainer  # Its connectors set attributes that its class does not declare.
        self._loop: Any = trainer.fit_loop
        self._call = module_for(trainer, "pytorch.trainer.call")
        self.stored: dict[str, Any] = {}
        # The tensors in it that came from a device, and that device.
        self._devices: Any = WeakIdKeyDictionary()
        # No checkpoint hook is called until training has begun: the user's may need what on_train_start makes.
        self.has_begun = False
        self.in_epoch = False
        # The epoch in which the training loader was built, as of the start of this one.
        self.loader_epoch = 0

    def state_dict(self) -> dict[str, Any]:
        if not self.has_begun:
            return self.stored
        return {
            "in_epoch": self.in_epoch,
            "loader_epoch": self.loader_epoch,
            "should_stop": bool(self._trainer.should_stop),
            "counters": {name: counter.state_dict() for name, counter in _counters(self._loop)},
            "logger_step": self._loop.epoch_loop._batches_that_stepped,
            "checkpoint": self._collect(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        # It is kept until the resumed epoch begins, and may hold whole models, for which a device has no room.
        self._devices.clear()
        on_host = apply_to_collection(state, torch.Tensor, self._to_host, allow_frozen=True)
        self.stored = dict(on_host if self._devices else state)

    def _to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_cpu or type(tensor) is not torch.Tensor:
            return tensor
        on_host = tensor.cpu()
        self._devices[on_host] = tensor.device
        return on_host

    def restore(self) -> None:
        """Lightning is not told that it restarts: it would then guess where, and skip or repeat a part of the epoch."""
        returned = {id(tensor): tensor.to(device) for tensor, device in self._devices.items()}
        stored = copy.deepcopy(self.stored, returned)
        for name, counter in _counters(self._loop):
            counter.load_state_dict(stored["counters"][name])
        self._loop.epoch_loop._batches_that_stepped = stored["logger_step"]
        self._trainer.should_stop = stored["should_stop"]
        self.in_epoch, self.loader_epoch = stored["in_epoch"], stored["loader_epoch"]
        self._hand_out(stored["checkpoint"])

    def restore_callbacks(self) -> None:
        states = copy.deepcopy(self.stored["checkpoint"].get("callbacks"))
        self._call._call_callbacks_load_state_dict(self._trainer, {"callbacks": states})

    def restore_counts(self, epoch: int, step: int) -> None:
        """For a checkpoint that another trainer wrote, whose open epoch starts again."""
        epoch_loop = self._loop.epoch_loop
        for counter, count in (
            (self._loop.epoch_progress, epoch),
            (epoch_loop.automatic_optimization.optim_progress.optimizer.step, step),
            (epoch_loop.manual_optimization.optim_step_progress, step),
        ):
            counter.reset()
            counter.increment_by(count)
        epoch_loop._batches_that_stepped = step

    def has_datamodule_state(self) -> bool:
        return type(self._trainer.datamodule).__qualname__ in self.stored.get("checkpoint", {})

    def _collect(self) -> dict[str, Any]:
        trainer, elsewhere = self._trainer, self._kept_elsewhere()
        weights = dict(elsewhere["state_dict"])
        checkpoint = {
            **elsewhere,
            "epoch": trainer.current_epoch,
            "global_step": trainer.global_step,
            "pytorch-lightning_version": module_for(trainer, "pytorch").__version__,
            "callbacks": self._call._call_callbacks_state_dict(trainer),
        }
        for part in (trainer.precision_plugin, trainer.datamodule):
            if part is not None and (state := part.state_dict()):
                checkpoint[type(part).__qualname__] = state
        trainer.precision_plugin.on_save_checkpoint(checkpoint)
        self._call._call_callbacks_on_save_checkpoint(trainer, checkpoint)
        self._call._call_lightning_module_hook(trainer, "on_save_checkpoint", checkpoint)
        # A hook may have put in weights of its own, as WeightAveraging does, and expects to find them again.
        own = {
            name: value for name, value in checkpoint.get("state_dict", {}).items() if value is not weights.get(name)
        }
        return {**{key: value for key, value in checkpoint.items() if key not in elsewhere}, "state_dict": own}

    def _hand_out(self, stored: dict[str, Any]) -> None:
        trainer, elsewhere = self._trainer, self._kept_elsewhere()
        elsewhere["state_dict"].update(stored["state_dict"])
        checkpoint = {**stored, **elsewhere}
        self._call._call_lightning_module_hook(trainer, "on_load_checkpoint", checkpoint)
        trainer.precision_plugin.on_load_checkpoint(checkpoint)
        for part in (trainer.precision_plugin, trainer.datamodule):
            if part is not None and type(part).__qualname__ in checkpoint:
                part.load_state_dict(checkpoint[type(part).__qualname__])
        self._call._call_callbacks_on_load_checkpoint(trainer, checkpoint)
        self._call._call_callbacks_load_state_dict(trainer, checkpoint)

    def _kept_elsewhere(self) -> dict[str, Any]:
        """Entries that checkpoint hooks expect to find. The run stores them itself, or the script builds them."""
        trainer, module = self._trainer, self._trainer.lightning_module
        return {
            "state_dict": module.state_dict(),
            "optimizer_states": [optimizer.state_dict() for optimizer in trainer.optimizers],
            "lr_schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
            module.CHECKPOINT_HYPER_PARAMS_KEY: dict(module.hparams),
        }


def _counters(loop: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    loops = module_for(loop, "pytorch.loops")
    for name, value in vars(loop).items():
        if isinstance(value, loops.progress._BaseProgress):
            yield prefix + name, value
        elif isinstance(value, loops.loop._Loop):
            yield from _counters(value, f"{prefix}{name}.")
