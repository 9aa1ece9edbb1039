"""What ``self.log`` has collected: reported to the run once, and kept over a restart, half-summed epochs included."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import torch
from torchmetrics import Metric

from trainhooks.compat.lightning.packages import module_for
from trainhooks.errors import UsageError

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

_LOG_ARGUMENTS = (
    *("fx", "name", "prog_bar", "logger", "on_step", "on_epoch"),
    *("add_dataloader_idx", "dataloader_idx", "metric_attribute"),
)


class _StoredArguments:
    """Lightning refuses a name that is logged with other arguments than before, but a script may change in between."""

    def __eq__(self, other: object) -> bool:
        return True


class LoggedMetrics:
    """One rank's logged metrics. ``ranked`` names the metrics that a hook waits for."""

    def __init__(self, trainer: Trainer, ranked: Sequence[str]) -> None:
        self._trainer, self._ranked = trainer, ranked
        self._sums = trainer.fit_loop.epoch_loop._results
        self._results = module_for(trainer, "pytorch.trainer.connectors.logger_connector.result")
        self._stored_arguments = type("StoredArguments", (_StoredArguments, self._results._Metadata), {})
        self._reported: dict[str, Any] = {}
        self._stored: Mapping[str, Any] = {}
        self._is_restored = False

    @property
    def _latest(self) -> dict[str, Any]:
        # Not trainer.callback_metrics, which may start a reduction across the ranks.
        return self._trainer._logger_connector._callback_metrics

    def take_new(self) -> dict[str, Any]:
        """Lightning keeps an old validation score around, and later weights must not be ranked by it."""
        new = {name: value for name, value in self._numbers().items() if value is not self._reported.get(name)}
        self._reported.update(new)
        return {name: None for name in self._ranked if name not in self._latest} | new

    def check_ranked(self) -> None:
        """Call when everything that the module logs has had its turn."""
        for name in self._ranked:
            if not self._trainer.strategy.reduce_boolean_decision(name in self._latest, all=False):
                raise UsageError(
                    f"BestCheckpointHook ranks {name!r}, which the module has not given to self.log. Logged: "
                    f"{', '.join(map(repr, sorted(self._latest))) or 'nothing'}."
                )

    def state_dict(self) -> dict[str, Any]:
        if self._stored and not self._is_restored:
            # A load only keeps the state, and the run checks at once that it has all arrived.
            return dict(self._stored)
        latest = self._numbers()
        return {
            "latest": latest,
            "reported": [name for name, value in latest.items() if value is self._reported.get(name)],
            "sums": {key: _describe(item) for key, item in self._sums.items() if _is_summing(item)},
            "objects": {name: _metric_state(metric) for name, metric in self._objects().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stored = state

    def restore(self) -> None:
        if not self._stored:
            return
        stored, self._is_restored = copy.deepcopy(self._stored), True
        self._latest.update(stored["latest"])
        self._reported = {name: stored["latest"][name] for name in stored["reported"]}
        for name, metric in self._objects().items():
            self._set_state(metric, stored["objects"].get(name, {}), metric.device)

    def restore_epoch(self) -> None:
        self.restore()
        # A reduction across the ranks needs the metric on each, and a rank that the saved run lacked has none.
        if self._trainer.strategy.reduce_boolean_decision(bool(self._stored), all=True):
            self._sums.update({key: self._rebuilt(item) for key, item in self._stored["sums"].items()})
            # Or the next self.log takes its batch for the epoch's first, and starts the sums again.
            self._trainer._logger_connector._first_loop_iter = False

    def end_epoch(self) -> None:
        self._stored = {}
        for key in [key for key, item in self._sums.items() if isinstance(item.meta, _StoredArguments)]:
            del self._sums[key]

    def _numbers(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._latest.items()
            if isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.numel() == 1)
        }

    def _objects(self) -> dict[str, Metric]:
        """torchmetrics leaves what its objects have summed out of the module's state dict."""
        modules = self._trainer.lightning_module.named_modules()
        return {name: module for name, module in modules if isinstance(module, Metric)}

    def _rebuilt(self, stored: Mapping[str, Any]) -> Any:
        strategy, arguments = self._trainer.strategy, self._stored_arguments(**stored["arguments"])
        arguments.sync = self._results._Sync(strategy.reduce, stored["sync_dist"], stored["rank_zero_only"])
        item = self._results._ResultMetric(arguments, stored["is_tensor"])
        self._set_state(item, stored["state"], strategy.root_device)
        if not item.is_tensor:
            item.value = self._objects()[stored["arguments"]["metric_attribute"]]
        return item

    def _set_state(self, metric: Metric, state: Mapping[str, Any], device: torch.device) -> None:
        move = module_for(self._trainer, "fabric.utilities").move_data_to_device
        for name, value in state.items():
            setattr(metric, name, move(value, device))
        metric._computed = None


def _is_summing(item: Any) -> bool:
    return item.meta.on_epoch and not item.has_reset and item.meta.sync.group is None


def _describe(item: Any) -> dict[str, Any]:
    meta = item.meta
    return {
        "arguments": {name: getattr(meta, name) for name in _LOG_ARGUMENTS} | {"reduce_fx": meta.reduce_fx.__name__},
        "sync_dist": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "is_tensor": item.is_tensor,
        "state": _metric_state(item),
    }


def _metric_state(metric: Metric) -> dict[str, Any]:
    return {**metric.metric_state, "_update_count": metric.update_count}
