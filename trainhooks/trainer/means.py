"""The means of the loss and the metrics, over samples and ranks."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from accelerate import Accelerator
from torch import Tensor


class Means:
    """The means since the last ``take``."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._totals: dict[str, Any] = {}
        self._samples = 0

    def add(self, values: Mapping[str, Tensor], samples: int) -> None:
        self._samples += samples
        for name, value in values.items():
            # Tensors stay on their device, where adding does not wait for it.
            mean = torch.as_tensor(value).detach().float()
            self._totals[name] = self._totals.get(name, 0) + mean * samples

    def take(self) -> dict[str, float]:
        """Every rank must call this."""
        shares = [self.state_dict()] * self._accelerator.num_processes
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, shares[0])
        self.clear()
        samples = sum(share["samples"] for share in shares)
        names = dict.fromkeys(name for share in shares for name in share["totals"])
        return {name: sum(share["totals"].get(name, 0.0) for share in shares) / samples for name in names}

    def clear(self) -> None:
        self._totals, self._samples = {}, 0

    def state_dict(self) -> dict[str, Any]:
        return {"totals": {name: float(total) for name, total in self._totals.items()}, "samples": self._samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._totals, self._samples = dict(state["totals"]), state["samples"]


class TrainingMeans:
    """These are saved, so that an interrupted run reports what an unbroken one does."""

    def __init__(self, accelerator: Accelerator) -> None:
        self.of_epoch, self.since_report = Means(accelerator), Means(accelerator)

    def add(self, values: Mapping[str, Tensor], samples: int) -> None:
        self.of_epoch.add(values, samples)
        self.since_report.add(values, samples)

    def state_dict(self) -> dict[str, Any]:
        return {**self.of_epoch.state_dict(), "since_report": self.since_report.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.of_epoch.load_state_dict(state)
        self.since_report.load_state_dict(state.get("since_report", state))
