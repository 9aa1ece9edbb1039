"""The 4-bit weights of bitsandbytes: make them as a run did, and turn them back into floating point."""

from __future__ import annotations

import importlib.util
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from trainhooks.errors import MismatchError, UsageError

# Beside each packed weight, a state dict holds its scales and one entry whose name has this in it.
_MARK = ".quant_state.bitsandbytes__"


def describes(quantization: object) -> bool:
    """Whether this ``quantization_config`` of transformers is that of 4-bit bitsandbytes."""
    return isinstance(quantization, dict) and quantization.get("load_in_4bit") is True


def is_packed(names: Iterable[str]) -> bool:
    return any(_MARK in name for name in names)


def quantized(model_class: Any, folder: str, quantization: Mapping[str, Any], dtype: str | None) -> dict[str, Any]:
    """The state dict of a pretrained model that is quantized while it loads."""
    import transformers

    _require_bitsandbytes()
    config_class: Any = transformers.BitsAndBytesConfig
    settings = config_class.from_dict(dict(quantization))
    try:
        with torch.random.fork_rng(devices=[]):
            model = model_class.from_pretrained(
                folder, quantization_config=settings, dtype=dtype or "auto", attn_implementation="eager"
            )
    except (OSError, ValueError, RuntimeError) as error:
        raise MismatchError(f"{folder} does not open as the {model_class.__name__} of this run: {error}") from error
    return {name: value.cpu() for name, value in model.state_dict().items()}


def dequantized(weights: Mapping[str, Any], model: torch.nn.Module, dtype: str | None) -> dict[str, Any]:
    """``weights`` with the values that each packed one stands for, shaped for the unquantized ``model``."""
    _require_bitsandbytes()
    from bitsandbytes.functional import QuantState, dequantize_4bit
    from transformers.pytorch_utils import Conv1D

    result = dict(weights)
    for name in [key.partition(_MARK)[0] for key in weights if _MARK in key]:
        scales = {key: result.pop(key) for key in weights if key.startswith(f"{name}.")}
        values = dequantize_4bit(weights[name], QuantState.from_dict(scales, torch.device("cpu")))
        # transformers quantizes GPT-2's kind of layer as an ordinary linear one, whose weight is the transpose.
        is_transposed = isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)
        result[name] = (values.T.contiguous() if is_transposed else values).to(getattr(torch, dtype or "float32"))
    return result


def _require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise UsageError("This run trained on a 4-bit base, so merging needs bitsandbytes. Install it with pip.")
