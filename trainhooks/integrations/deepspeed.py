"""``DeepSpeedProcessor``: checkpoints of a DeepSpeed engine under ZeRO-1, 2 or 3."""

from __future__ import annotations

from typing import Any

from trainhooks.processors.engine import EngineProcessor

__all__ = ["DeepSpeedProcessor"]


class DeepSpeedProcessor(EngineProcessor):
    """For ``Run(directory, model=engine, processor=DeepSpeedProcessor())``. Each rank writes its own part.

    The engine brings its optimizer and its scheduler. A checkpoint loads on any number of ranks and under any stage,
    and the outputs get the whole weights as ``model.safetensors``. All ranks must see the run folder, unless
    the run has a ``mirror``. A ``tokenizer`` is saved into the output folders.
    """

    def __init__(self, *, tokenizer: Any = None) -> None:
        super().__init__(tokenizer=tokenizer)
