"""``adapted_model.json``: what the output of a model with PEFT adapters says about it, beside PEFT's own configs."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from trainhooks.errors import FormatError
from trainhooks.formats import bounded_json

NAME = "adapted_model.json"
ADAPTER_CONFIG = "adapter_config.json"
_MAX_DEPTH = 64


@dataclass(frozen=True)
class AdaptedModel:
    adapters: list[str]
    active_adapters: list[str]
    # What comes before the adapted model's own names in a checkpoint, if it is a part of a larger module.
    prefix: str
    # False where the adapters were put into the model itself, with no PeftModel around it.
    is_wrapped: bool
    # Of the transformers model under the adapters. None for a model of another kind.
    base_config: dict[str, Any] | None
    # The precision in which that model was loaded, and so quantized. It may have been cast since.
    loaded_dtype: str | None

    def encode(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"


def parse(data: bytes) -> AdaptedModel:
    match bounded_json.parse(data, NAME, _MAX_DEPTH):
        case {
            "adapters": list(names),
            "active_adapters": list(active),
            "prefix": str(prefix),
            "is_wrapped": bool(is_wrapped),
            "base_config": dict() | None as config,
            "loaded_dtype": str() | None as dtype,
        } if all(isinstance(name, str) for name in (*names, *active)):
            return AdaptedModel(names, active, prefix, is_wrapped, config, dtype)
    raise FormatError(f"{NAME} in the run's output is damaged. Run the job again, which writes it anew.")


def config_name(adapter: str) -> str:
    """Where PEFT keeps this adapter's config within a folder."""
    return ADAPTER_CONFIG if adapter == "default" else f"{adapter}/{ADAPTER_CONFIG}"
