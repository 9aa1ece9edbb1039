"""Take a DeepSpeed engine apart into a model, an optimizer and a scheduler that the rest of the library can use."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from trainhooks.compat import deepspeed_objects as deepspeed
from trainhooks.compat import schedulers
from trainhooks.compat.deepspeed_engine import ZeroEngine
from trainhooks.errors import MismatchError, UsageError
from trainhooks.formats.trainer_state import SOLE
from trainhooks.state.live import LiveState
from trainhooks.state.stray_engines import refuse_stray_engines, wrapped_optimizers
from trainhooks.tensors.names import unwrap

_NAME = "engine"


class EngineOptimizer:
    """The settings of the engine's optimizer, which all ranks share. Its state goes into each rank's part."""

    def __init__(self, optimizer: Any) -> None:
        self.optimizer = optimizer

    @property
    def param_groups(self) -> Any:
        return self.optimizer.param_groups

    @property
    def defaults(self) -> Any:
        return self.optimizer.defaults

    def state_dict(self) -> dict[str, Any]:
        return {"param_groups": [{key: group[key] for key in group if key != "params"} for group in self.param_groups]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if (theirs := len(state["param_groups"])) != (ours := len(self.param_groups)):
            raise MismatchError(f"it was saved with {theirs} parameter groups, and has {ours}.")
        for group, stored in zip(self.param_groups, state["param_groups"], strict=True):
            group.update(stored)


def engine_in(model: Module) -> Any:
    if not deepspeed.is_engine(found := unwrap(model)):
        raise UsageError(
            f"DeepSpeedProcessor takes the engine as model, and this is a {type(model).__name__}. Pass what "
            "deepspeed.initialize or accelerator.prepare has returned."
        )
    return found


def adopt(live: LiveState) -> None:
    """The user need not pass the engine's optimizer and scheduler, and may, in any wrapper."""
    if live.engine is not None:
        return
    engine = ZeroEngine(found := engine_in(live.model))
    own = (engine.optimizer, found.basic_optimizer)
    given = [name for name, item in live.optimizers.items() if any(inner in own for inner in wrapped_optimizers(item))]
    optimizers = {name: item for name, item in live.optimizers.items() if name not in given}
    optimizers[given[0] if given else _free_name(optimizers)] = EngineOptimizer(engine.optimizer)
    if engine.scheduler is not None and engine.scheduler not in map(schedulers.inner, live.schedulers.values()):
        live.schedulers = {**live.schedulers, _free_name(live.schedulers): engine.scheduler}
    others = {name: item for name, item in optimizers.items() if not isinstance(item, EngineOptimizer)}
    refuse_stray_engines(live, others)
    live.engine, live.model, live.optimizers = engine, engine.module, optimizers


def _free_name(named: Mapping[str, Any]) -> str:
    if SOLE in named or _NAME in named:
        raise UsageError(
            "Beside the engine's own optimizer or scheduler, another needs a name, and not 'engine': pass a mapping, "
            "as in lr_scheduler={'other': scheduler}."
        )
    return _NAME if named else SOLE
