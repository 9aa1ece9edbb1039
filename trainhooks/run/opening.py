"""Entering and leaving a run's block."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass

from trainhooks.checkpoints.keeper import Keeper
from trainhooks.checkpoints.saver import Saver
from trainhooks.checkpoints.starting import StartPolicy, start
from trainhooks.compat import vector_math
from trainhooks.hooks.context import HookContext
from trainhooks.processors.processor import CheckpointProcessor
from trainhooks.ranks import Ranks
from trainhooks.run.pitfalls import Pitfalls
from trainhooks.run.position import LoopPosition
from trainhooks.run.safe_points import Point, SafePoints
from trainhooks.run.stages import Stages
from trainhooks.state.capture import check_savable
from trainhooks.state.gradients import GradientWatch
from trainhooks.state.training import RunParts, TrainingState

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenRun:
    """The parts of a run that exist only within its block."""

    context: HookContext
    keeper: Keeper
    points: SafePoints
    pitfalls: Pitfalls

    def check_savable(self) -> None:
        check_savable(self.keeper.state, self.keeper.ranks, self.keeper.processor._check)

    def finish(self, stages: Stages) -> None:
        """Training has ended well: the last save, whole outputs, and the best weights if they were asked for."""
        self.points.agree(Point.BLOCK_END)
        self.points.wait()
        for stage in stages.after_run:
            stage(self.context)
        self.points.reach(Point.BLOCK_END)
        self.points.wait()
        if self.context.progress.step and not self.keeper.checkpoints:
            self.pitfalls.nothing_saved()
        self.keeper.complete_outputs()
        if self.context._restore_best is not None:
            self.keeper.restore_best(self.context._restore_best)
        for check in self.context._last_checks:
            self.keeper.ranks.together(check)


def open_run(
    directory: str,
    state: TrainingState,
    processor: CheckpointProcessor,
    stages: Stages,
    position: LoopPosition,
    stack: contextlib.ExitStack,
    *,
    background: bool,
) -> OpenRun:
    """Everything that this changes is put back when ``stack`` closes."""
    vector_math.warm_up()
    ranks = stack.enter_context(Ranks.connect(processor.should_save_on_rank))
    writer_ranks = stack.enter_context(Ranks.connect(processor.should_save_on_rank))
    state._run = RunParts(ranks, stages.stateful, position, GradientWatch(state._optimizers.values(), stack))
    stack.callback(setattr, state, "_run", RunParts())
    # Ranks that started a second apart may each have made up another name. The leader's stands.
    context = HookContext(ranks.broadcast(directory), state, ranks, position)

    def begin_hooks() -> None:
        for hook in stages.hooks:
            stack.callback(hook.close)
            hook.before_run(context)

    ranks.together(begin_hooks)
    check_savable(state, ranks, processor._check)
    keeper = context._keeper = Keeper(context.directory, processor, state, ranks, context._rules)
    keeper.open(stack)
    saver = context._saver = Saver(keeper, writer_ranks, background=background)
    stack.push(lambda kind, error, trace: _close_saver(saver, error))
    pitfalls = Pitfalls(state, speaks=ranks.is_leader)
    pitfalls.check_objects(stages.hooks)
    if not keeper.is_used:
        pitfalls.check_folder(context.directory)
    started = start(keeper, context._start or StartPolicy(), stack)
    if started.report is not None:
        context.resumed_from, context.metrics = started.report.path, dict(state.metrics)
        if not started.own:
            # What ended the other run does not end this one, whose folder has nothing yet.
            position.finished_by, position.unsaved = None, position.step > 0
        elif position.finished_by is not None and ranks.is_leader:
            log.info("This run has ended (%s). To train on, use a new folder and resume_from.", position.finished_by)
        ranks.together(lambda: [stage(context) for stage in stages.after_load])
    return OpenRun(context, keeper, SafePoints(keeper, saver, stages, context, position), pitfalls)


def _close_saver(saver: Saver, error: BaseException | None) -> None:
    failure = saver.close(cancel=isinstance(error, KeyboardInterrupt))
    if failure is None or failure is error:
        return
    if error is None or (isinstance(error, SystemExit) and not error.code):
        raise failure
    log.error("The save that was in flight failed too: %s", failure)
