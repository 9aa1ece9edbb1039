"""The hooks of an attached trainer: the user's, or those that its arguments stand for."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Mapping
from typing import Any

from trainhooks import BestCheckpointHook, CheckpointHook, Hook, HookContext, PreemptionHook, UsageError
from trainhooks.integrations.toolkit import scalars

_TIMES = ("_runtime", "_samples_per_second", "_steps_per_second", "_model_preparation_time")


class Saves(Hook):
    """Without hooks of the user's, it saves when the trainer would have, and keeps the trainer's best."""

    _context: HookContext

    def __init__(self, trainer: Any, hooks: Iterable[Hook] | Mapping[str, Hook] | None) -> None:
        args = trainer.args
        self._trainer, self._follows_trainer = trainer, hooks is None
        self._metric = args.metric_for_best_model and "eval_" + args.metric_for_best_model.removeprefix("eval_")
        self._rule = "max" if args.greater_is_better else "min"
        if hooks is None:
            keep_last = args.save_total_limit if (args.save_total_limit or 0) > 0 else None
            last = CheckpointHook(every_epochs=None, keep_last=keep_last, save_optimizers=not args.save_only_model)
            hooks = [last, PreemptionHook()]
        given = list(hooks.values() if isinstance(hooks, Mapping) else hooks)
        self._rankers = [hook for hook in given if isinstance(hook, BestCheckpointHook)]
        added = [self, *([] if self._follows_trainer else self._for_load_best_model())]
        self.hooks: list[Hook] | dict[str, Hook] = (
            {**hooks, **{f"trainer {type(hook).__name__}": hook for hook in added}}
            if isinstance(hooks, Mapping)
            else [*given, *added]
        )

    def before_run(self, context: HookContext) -> None:
        self._context, args = context, self._trainer.args
        if self._follows_trainer and self._metric and args.save_strategy != "no":
            context.keep_best(self._metric, self._rule, restore=args.load_best_model_at_end)

    def scores(self, metrics: Mapping[str, Any], *, wants_save: bool) -> dict[str, float]:
        """The metrics that a checkpoint of this moment is to carry. Times differ from run to run, and are left out."""
        state, ranked = self._trainer.state, {self._metric, *(hook.metric_key for hook in self._rankers)}
        scores = {
            key: float(value)
            for key, value in scalars(metrics, "").items()
            if key in ranked or not key.endswith(_TIMES)
        }
        scores.pop("epoch", None)
        if self._metric not in scores:
            return scores
        if state.best_global_step == state.global_step and (wants_save or not self._follows_trainer):
            # The best is no longer in a checkpoint-N from before attach.
            state.best_model_checkpoint = None
        elif self._follows_trainer and state.best_metric not in self._kept_scores(self._metric):
            # The trainer passes over a best score that it does not save, and a preemption must not change that.
            scores[f"unranked/{self._metric}"] = scores.pop(self._metric)
        return scores

    def request(self) -> None:
        """The trainer would have saved now."""
        if self._follows_trainer:
            self._context.request_save("save_strategy", optimizers=not self._trainer.args.save_only_model)

    def best_folder(self) -> str | None:
        """The output folder that holds the best model, if the run has one."""
        if self._follows_trainer:
            metric = self._metric if self._trainer.args.save_strategy != "no" else None
        else:
            metric = self._rankers[0].metric_key if self._rankers else None
        return posixpath.join(self._context.directory, "output_best") if self._kept_scores(metric) else None

    def _kept_scores(self, metric: str | None) -> list[float]:
        return [item.metrics[metric] for item in self._context.checkpoints if metric and metric in item.metrics]

    def _for_load_best_model(self) -> list[BestCheckpointHook]:
        if not self._trainer.args.load_best_model_at_end or any(hook.restore_best for hook in self._rankers):
            return []
        if self._rankers:
            raise UsageError(
                "load_best_model_at_end is on, but no BestCheckpointHook among the hooks restores its best. "
                "Give one of them restore_best=True."
            )
        self._rankers = [BestCheckpointHook(self._metric, self._rule, restore_best=True)]
        return self._rankers
