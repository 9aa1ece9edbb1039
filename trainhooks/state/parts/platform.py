"""What a rank computed with. It is not restored, but a resume on something else may round differently."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch.nn import Module


def capture(model: Module) -> dict[str, str]:
    device = next((parameter.device for parameter in model.parameters()), torch.device("cpu"))
    facts = {"torch version": str(torch.__version__), "device": device.type}
    if device.type == "cuda":
        facts["device"] = torch.cuda.get_device_name(device)
    elif device.type == "cpu":
        # Both decide in which order a CPU kernel adds.
        facts["CPU instruction set"] = torch.backends.cpu.get_cpu_capability()
        facts["number of threads"] = str(torch.get_num_threads())
    return facts


def caveats(model: Module, stored: Mapping[str, str]) -> list[str]:
    return [
        f"the {name} was {stored[name]} and is now {value}, so the bits may differ"
        for name, value in capture(model).items()
        if stored.get(name, value) != value
    ]
