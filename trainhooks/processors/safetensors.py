"""``SafetensorsProcessor``: the model's file as safetensors."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, BinaryIO

from trainhooks.formats import safetensors_file
from trainhooks.formats.lazy import LazyWeights
from trainhooks.layouts.pair import PairLayout
from trainhooks.processors.processor import CheckpointProcessor, layout_of
from trainhooks.tensors.identity import local_part


class SafetensorsProcessor(CheckpointProcessor):
    """Writes ``epoch_3.safetensors`` and ``output/model.safetensors``. Tied weights are stored once and stay tied."""

    model_suffix = ".safetensors"
    """The ending of the model's file."""

    def save_model_state(self, state_dict: Mapping[str, Any], file: BinaryIO) -> None:
        """Write the model's file as safetensors."""
        if isinstance(state_dict, LazyWeights):
            safetensors_file.write(file, state_dict.with_blanks(), state_dict.__getitem__)
        else:
            safetensors_file.write(file, state_dict)


class _SafetensorsLayout(PairLayout):
    def check(self, weights: Mapping[str, Any]) -> None:
        super().check(weights)
        safetensors_file.check({name: local_part(value) for name, value in weights.items()})


layout_of.register(SafetensorsProcessor, _SafetensorsLayout)
