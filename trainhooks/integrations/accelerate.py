"""``AcceleratorState``: what an Accelerate loop holds besides its model, optimizer, scheduler and loader."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from accelerate import Accelerator, DistributedType

from trainhooks import UsageError

__all__ = ["AcceleratorState"]

log = logging.getLogger(__name__)


class AcceleratorState:
    """A component with the place within gradient accumulation and the loss scale.

    Pass it to ``Run`` as ``components={"accelerator": AcceleratorState(accelerator)}``, beside the prepared objects.
    """

    def __init__(self, accelerator: Accelerator) -> None:
        if not isinstance(accelerator, Accelerator):
            raise UsageError(f"AcceleratorState takes an accelerate.Accelerator, not a {type(accelerator).__name__}.")
        # Its optimizer keeps a different state on each rank, and shows no sign of it.
        if accelerator.distributed_type == DistributedType.MEGATRON_LM:
            raise UsageError(
                f"The optimizer state of Accelerate's {accelerator.distributed_type.value} back end cannot be saved. "
                "Use DDP, FSDP2 with ShardedProcessor, or DeepSpeed with DeepSpeedProcessor."
            )
        self._accelerator = accelerator

    def state_dict(self) -> dict[str, Any]:
        """The place within gradient accumulation, and the loss scaler's state."""
        accelerator = self._accelerator
        return {
            "step": accelerator.step,
            # Prepared optimizers and schedulers act on it also outside `accumulate`, as at an epoch's end.
            "sync_gradients": accelerator.sync_gradients,
            "scaler": {} if accelerator.scaler is None else accelerator.scaler.state_dict(),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Put back what ``state_dict`` gave."""
        accelerator = self._accelerator
        scales = accelerator.scaler is not None and accelerator.scaler.is_enabled()
        if scales and state["scaler"]:
            accelerator.scaler.load_state_dict(state["scaler"])
        elif scales or state["scaler"]:
            if state["step"] and not state["sync_gradients"]:
                raise UsageError(
                    "mixed_precision has changed to or from fp16, and the checkpoint holds gradients under the old "
                    "loss scale. Resume with the old setting, or from a checkpoint at an optimizer step."
                )
            log.warning("mixed_precision has changed to or from fp16, so the stored loss scale does not carry over.")
        accelerator.step, accelerator.sync_gradients = state["step"], state["sync_gradients"]
