"""Turn a step's metrics into numbers without waiting for a device."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

# So many rows may wait for a device that cannot say when it is done.
_MOST_WAITING = 10_000


class Readings:
    """Passes each step's numbers to ``deliver``, in order, once they have all arrived. On the training thread only.

    Another thread could do the waiting, but any CUDA call from one breaks the capture of a CUDA graph.
    """

    def __init__(self, deliver: Callable[[int, int, Mapping[str, float]], None]) -> None:
        self._deliver = deliver
        self._waiting: deque[tuple[int, int, dict[str, Any], _Arrival]] = deque()

    def add(self, step: int, epoch: int, metrics: Mapping[str, Any]) -> None:
        values: dict[str, Any] = {}
        devices = []
        for key, value in metrics.items():
            if not isinstance(key, str):
                continue
            if type(value) is float:
                values[key] = value
            elif type(value) is torch.Tensor and value.is_cpu:
                # No contextlib.suppress: each step would pay more for it than for the reading.
                try:
                    values[key] = float(value.item())
                except (TypeError, RuntimeError):
                    continue
            elif isinstance(value, torch.Tensor) and not value.is_cpu:
                if value.numel() != 1:
                    continue
                # Both copies are queued behind the step's work, so they take the value that it has now.
                held = value.detach()
                values[key] = held.to("cpu", non_blocking=True) if value.is_cuda else held.clone()
                devices.append(value.device)
            elif (number := _number(value)) is not None:
                values[key] = number
        if not devices and not self._waiting:
            self._deliver(step, epoch, values)
            return
        self._waiting.append((step, epoch, values, _Arrival(set(devices))))
        while self._waiting and self._waiting[0][3].has_happened():
            self._deliver_next()
        if len(self._waiting) > _MOST_WAITING:
            self.wait()

    def wait(self) -> None:
        while self._waiting:
            self._waiting[0][3].wait()
            self._deliver_next()

    def _deliver_next(self) -> None:
        step, epoch, values, _ = self._waiting.popleft()
        numbers = {key: _number(value) for key, value in values.items()}
        self._deliver(step, epoch, {key: number for key, number in numbers.items() if number is not None})


class _Arrival:
    """The moment when the work that is now queued on these devices is done."""

    def __init__(self, devices: set[torch.device]) -> None:
        self._events = [torch.cuda.current_stream(item).record_event() for item in devices if item.type == "cuda"]
        self._can_tell = len(self._events) == len(devices)

    def has_happened(self) -> bool:
        return self._can_tell and all(event.query() for event in self._events)

    def wait(self) -> None:
        for event in self._events:
            event.synchronize()


def _number(value: Any) -> float | None:
    """None for a metric without a value, and for whatever else a hook has put among the metrics."""
    try:
        return None if isinstance(value, (str, bytes)) else float(value.item() if hasattr(value, "item") else value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        return None
