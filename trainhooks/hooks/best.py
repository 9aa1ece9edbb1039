"""``BestCheckpointHook``: keep the checkpoints that score best on a metric."""

from __future__ import annotations

import difflib
import math

from trainhooks.errors import UsageError
from trainhooks.folder.retention import BEST, ranked
from trainhooks.formats.manifest import Ranking
from trainhooks.hooks import arguments
from trainhooks.hooks.context import HookContext
from trainhooks.hooks.hook import Hook
from trainhooks.state.training import numeric_metrics


class BestCheckpointHook(Hook):
    """Saves when ``metric_key``, given to ``epoch_end`` or ``step_end``, is among the ``keep`` best so far.

    NaN never ranks, and the earlier wins a tie. The scores live in the manifests, so they outlast a restart.
    With ``restore_best`` the model has the best weights once the block has ended.
    """

    priority = 90
    """It runs after your own hooks, which have 50 unless you set another."""

    def __init__(self, metric_key: str, rule: str = "max", keep: int = 1, restore_best: bool = False) -> None:
        ranking = arguments.ranking(metric_key, rule, keep)
        self.metric_key, self.rule, self.keep = ranking.metric_key, ranking.rule, ranking.keep
        self.restore_best = arguments.flag(restore_best, "restore_best")
        self._reported: set[str] = set()
        self._trained = False

    def before_run(self, context: HookContext) -> None:
        """Have the run keep and publish the best checkpoints."""
        context.keep_best(self.metric_key, self.rule, self.keep, restore=self.restore_best)
        self._reported, self._trained = set(), False
        context.call_at_end(lambda: self._check_at_the_end(context))

    def after_load(self, context: HookContext) -> None:
        """Note which metrics earlier launches reported."""
        self._reported.update(key for checkpoint in context.checkpoints for key in checkpoint.metrics)

    def after_step(self, context: HookContext) -> None:
        """Ask for a save if the step's score is among the best."""
        self._trained = True
        if context.metrics:
            self._consider(context, epoch_end=False)

    def after_epoch(self, context: HookContext) -> None:
        """Ask for a save if the epoch's score is among the best."""
        self._trained = True
        self._consider(context, epoch_end=True)

    def _consider(self, context: HookContext, *, epoch_end: bool) -> None:
        metrics, key = context.metrics, self.metric_key
        if key in metrics:
            self._reported.add(key)
            if self._ranks(numeric_metrics({key: metrics[key]})[key], context):
                context.request_save(BEST, optimizers=None, max_failed_saves=None)
        elif key not in self._reported and (epoch_end or not metrics.keys() <= self._reported):
            self._reported.update(metrics)
            if any(self._suggests_a_typo(other, epoch_end) for other in metrics):
                context.request_error(self._never_reported())

    def _ranks(self, score: float, context: HookContext) -> bool:
        if math.isnan(score):
            return False
        best = ranked(context.checkpoints, Ranking(self.metric_key, self.rule, self.keep))
        if len(best) < self.keep:
            return True
        worst = best[-1].metrics[self.metric_key]
        return score < worst if self.rule == "min" else score > worst

    def _suggests_a_typo(self, other: str, epoch_end: bool) -> bool:
        """Validation may simply not have run yet. Another metric that looks like its result says that it has."""
        key = self.metric_key
        if other.lower().startswith(("train", "lr", "learning_rate")) and not key.lower().startswith("train"):
            return False
        if epoch_end:
            return other != "loss" or not key.lower().startswith(("val", "eval", "test"))
        if key.endswith(f"/{other}"):
            # The training's "decode.loss_ce" looks much like "val/decode.loss_ce".
            return False
        same_group = "/" in key and other.partition("/")[0] == key.partition("/")[0]
        return same_group or difflib.SequenceMatcher(None, key, other).ratio() >= 0.85

    def _check_at_the_end(self, context: HookContext) -> None:
        on_any_rank = any(self.metric_key in checkpoint.metrics for checkpoint in context.checkpoints)
        if self._trained and self.metric_key not in self._reported and not on_any_rank:
            raise UsageError(self._never_reported())

    def _never_reported(self) -> str:
        return (
            f"BestCheckpointHook ranks {self.metric_key!r}, which was not reported. Reported: "
            f"{', '.join(map(repr, sorted(self._reported))) or 'nothing'}. If the name is right and the metric "
            "comes later, report it as None until then."
        )
