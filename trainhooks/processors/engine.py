"""The base of a processor whose model is an engine that partitions its own state."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from trainhooks.compat.deepspeed_engine import ZeroEngine
from trainhooks.errors import UsageError
from trainhooks.layouts.parts import PartsLayout
from trainhooks.processors.processor import layout_of, live_for
from trainhooks.processors.safetensors import SafetensorsProcessor
from trainhooks.state.engine import adopt, engine_in
from trainhooks.state.live import LiveState
from trainhooks.state.training import TrainingState, live_state


class EngineProcessor(SafetensorsProcessor):
    def initialize_model(
        self, model: Module, initializer: Callable[..., Any], *, may_set_skipped: bool = False
    ) -> None:
        """Run ``initializer`` on the engine's module with all parameters gathered, and renew the master weights."""
        engine = ZeroEngine(engine_in(model))
        with engine.gathered():
            super().initialize_model(engine.module, initializer, may_set_skipped=may_set_skipped)


def _with_engine(processor: EngineProcessor, state: TrainingState) -> LiveState:
    if processor.skip_saving_parameters or processor.skip_frozen or processor.output_from:
        raise UsageError(f"{type(processor).__name__} takes neither skipped tensors nor output_from.")
    adopt(live := live_state(state))
    return live


layout_of.register(EngineProcessor, PartsLayout)
live_for.register(EngineProcessor, _with_engine)
