"""One step's metrics, from all of its batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch


class StepMetrics:
    """Lightning keeps only the last batch's values, which would hide a bad batch earlier in the step."""

    def __init__(self, *, reports_loss: bool) -> None:
        self._reports_loss = reports_loss
        self._losses: list[torch.Tensor] = []
        self._logged: dict[str, list[Any]] = defaultdict(list)
        self._validated: dict[str, Any] = {}

    def add_loss(self, loss: object, factor: int) -> None:
        if self._reports_loss and isinstance(loss, torch.Tensor) and loss.numel() == 1:
            self._losses.append(loss.detach() * factor)

    def add_logged(self, metrics: Mapping[str, Any]) -> None:
        for name, value in metrics.items():
            self._logged[name] += [] if value is None else [value]

    def add_validated(self, metrics: Mapping[str, Any]) -> None:
        self._validated.update(metrics)

    def take(self) -> dict[str, Any]:
        """The means stay on their device. A ``loss`` that the module logs wins over the one that it returns."""
        values = {**({"loss": self._losses} if self._losses else {}), **self._logged}
        metrics = {name: _mean(each) for name, each in values.items()} | self._validated
        self._losses, self._logged, self._validated = [], defaultdict(list), {}
        return metrics


def _mean(values: list[Any]) -> Any:
    if len(values) < 2:
        return next(iter(values), None)
    # In float32 at least, so that a sum of half-precision values does not overflow.
    return sum(value.float() if isinstance(value, torch.Tensor) else value for value in values) / len(values)
