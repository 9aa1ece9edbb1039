"""One launch of a run, from entering its block to leaving it."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping
from typing import Any

from trainhooks.compat import vector_math
from trainhooks.errors import DamageError, TrainhooksError, UsageError
from trainhooks.folder.catalogue import Checkpoint
from trainhooks.folder.ownership import latest_rules
from trainhooks.folder.retention import best_records
from trainhooks.folder.rollback import skips_in_force
from trainhooks.formats.manifest import Origin, Ranking
from trainhooks.formats.trainer_state import StoredState
from trainhooks.hooks.context import HookContext
from trainhooks.hooks.requests import StartPolicy, Wishes, is_abort
from trainhooks.journal.launches import read_launches
from trainhooks.processors.processor import CheckpointProcessor, layout_of
from trainhooks.ranks import Ranks
from trainhooks.run import going_back
from trainhooks.run.opening import open_folder
from trainhooks.run.pitfalls import Pitfalls
from trainhooks.run.position import LoopPosition
from trainhooks.run.recording import Past, Recorder
from trainhooks.run.resume import Start, refuse_fresh_start, start
from trainhooks.run.safe_points import Point, SafePoints
from trainhooks.run.stages import Stages
from trainhooks.run.trial_passes import undo_trial_passes
from trainhooks.saving.fork import inherit_best
from trainhooks.saving.saver import Saver
from trainhooks.saving.whole_weights import put_back_base
from trainhooks.state.audit.audit import Audit
from trainhooks.state.audit.findings import Findings
from trainhooks.state.capture import check_savable
from trainhooks.state.live import RunParts
from trainhooks.state.parts.gradients import GradientWatch
from trainhooks.state.training import TrainingState, live_state

log = logging.getLogger(__name__)


class Launch:
    """The parts of a run that exist only within its block. All that it changes is put back when ``stack`` closes."""

    def __init__(
        self,
        directory: str,
        state: TrainingState,
        processor: CheckpointProcessor,
        stages: Stages,
        position: LoopPosition,
        stack: contextlib.ExitStack,
        *,
        mirror: str | None,
        background: bool,
        findings: Findings,
    ) -> None:
        self.recorder = recorder = Recorder()
        vector_math.warm_up()
        self._state, self._processor, self._stages, self._wishes = state, processor, stages, Wishes()
        self._position = position
        self._ranks = ranks = stack.enter_context(Ranks.connect(processor.should_save_on_rank))
        writer_ranks = stack.enter_context(Ranks.connect(processor.should_save_on_rank))
        live, savers = live_state(state), list[Saver]()
        self._findings, audit = findings, None if findings.mode == "off" else Audit(live, findings)
        if audit is not None:
            stack.callback(audit.stepped.close)
        live.run = RunParts(ranks, stages.stateful, position, GradientWatch(live, stack), audit)
        undo_trial_passes(stack)
        # These refer to each other, and would keep the model in memory until a full garbage collection.
        stack.callback(self._wishes.replay_calls.clear)
        stack.callback(self._wishes.followers.clear)
        for release in (self._wishes.last_calls.clear, position.close, lambda: setattr(live, "run", RunParts())):
            stack.callback(release)
        # Ranks that started a second apart may each have made up another name. The leader's stands.
        directory, mirror = ranks.broadcast((directory, mirror))
        self.context = context = HookContext(
            directory, state, ranks, position, self._wishes, lambda: savers[0] if savers else None
        )
        context.mirror = mirror
        position.cursor.report = lambda message: findings.tell(message, context.request_error)
        ranks.together(lambda: self._begin_hooks(stack))
        recorder.supervision.open(stack, position, (ranks, writer_ranks), lambda: recorder.stopped_by)
        self.check_savable()
        with recorder.supervision.awaiting_files():
            self._to = open_folder(context, processor, self._wishes, ranks, stack)
        self.pitfalls = Pitfalls(live, speaks=ranks.is_leader)
        self.pitfalls.check_objects(stages.hooks)
        self.pitfalls.check_devices()
        if not self._to.store.is_used:
            self.pitfalls.check_folder(mirror or directory)
        else:
            self._check_start(self._wishes.start or StartPolicy())
        with recorder.supervision.awaiting_files():
            started, origin = self._start(stack)
        context.run_id = origin.run
        if self._to.mirror is not None and ranks.is_leader:
            self._to.mirror.start()
        self._saver = saver = Saver(state, self._to, origin, ranks, writer_ranks, background, recorder)
        savers.append(saver)
        stack.push(lambda kind, error, trace: _close_saver(saver, error))
        # Before anything that may take long: once one rank has gone, its launcher may kill the others.
        stack.push(
            lambda kind, error, trace: recorder.supervision.note_ending(error, recorder.stopped_by, is_open=True)
        )
        if started.own:
            recorder.supervision.note_resumed(position.step, position.epoch)
        self.points = SafePoints(saver, ranks, stages, context, self._wishes, position, findings, recorder)
        position.note_saved()
        if problem := findings.announce(ranks):
            raise UsageError(problem)
        if started.report is not None:
            context.resumed_from, context.metrics = started.report.path, dict(state.metrics)
            if not started.own:
                # What ended the other run does not end this one, whose folder has nothing yet.
                position.finished_by, position.unsaved, position.saved = None, position.step > 0, None
            elif position.finished_by is not None and ranks.is_leader:
                log.info(
                    "This run has ended (%s). To train on, use a new folder and resume_from.", position.finished_by
                )
            ranks.together(lambda: [stage(context) for stage in stages.after_load])
            # To agree on a stop during a replay, the ranks meet in each pass over a loader that they resume. That
            # would put them out of step if they had different numbers of such passes.
            most, negated_least = ranks.maximum([position.cursor.passes_to_resume, -position.cursor.passes_to_resume])
            if most == -negated_least:
                position.cursor.while_replaying = self.points.reach_in_replay

    def check_savable(self) -> tuple[Mapping[str, Any], StoredState]:
        return check_savable(live_state(self._state), self._ranks, layout_of(self._processor).check)

    def check_first_step(self) -> None:
        """Much state appears only with the first step."""
        self.points.agree(Point.STEP_END)
        self._saver.prepare(*self.check_savable())
        if problem := self._findings.announce(self._ranks):
            self.context.request_error(problem)

    def finish(self) -> None:
        """Training has ended well: the last save, whole outputs, and the best weights if they were asked for."""
        self.points.agree(Point.BLOCK_END)
        self.points.wait()
        for stage in self._stages.after_run:
            stage(self.context)
        if self.context.has_unsaved_work:
            self.pitfalls.check_optimizer_modes()
        # The second round serves what a hook asks for in the last save's after_save.
        for _ in range(2):
            self.points.reach(Point.BLOCK_END)
            self.points.wait()
        if self.context.progress.step and not self._to.store.is_used:
            self.pitfalls.nothing_saved()
        if self._position.skipper.is_skipping:
            self.pitfalls.skipped_to_the_end()
        with self.recorder.saving():
            self._to.complete(self._ranks)
        if self._wishes.restore_best is not None:
            with self.recorder.supervision.awaiting_files():
                self._restore_best(self._wishes.restore_best)
        for call in self._wishes.last_calls:
            self._ranks.together(call)

    def _check_start(self, policy: StartPolicy) -> None:
        """For a folder that has checkpoints: the mistakes of a user who means to change its course."""
        records = self._to.store.records
        if policy.override and latest_rules(records).periodic and not self._to.rules.periodic:
            self.pitfalls.lost_checkpoint_hook()
        for record in records[:-1]:
            if policy.resume_from in (record.path, *(record.path + file.suffix for file in record.manifest.files)):
                self.pitfalls.source_within_the_run(record.name)

    def _start(self, stack: contextlib.ExitStack) -> tuple[Start, Origin]:
        """Carry out a rollback, load what the launch starts from, and enter it in the journal."""
        store, ranks, live = self._to.store, self._ranks, live_state(self._state)
        launches = ranks.together(lambda: read_launches(store.directory) if ranks.is_leader else [])
        decision = going_back.carry_out(store, launches, ranks)
        past = Past(store, launches, decision)
        stack.push(lambda kind, error, trace: self.recorder.close(error))
        try:
            started = start(self._to, self._state, ranks, self._wishes.start or StartPolicy(), stack)
        except Exception:
            # A folder that has no journal may be another job's, and is left as it was.
            if launches:
                with contextlib.suppress(TrainhooksError):
                    self.recorder.open_for_error(self.context, past)
            raise
        origin = ranks.on_leader(lambda: self.recorder.open(self.context, past, started, self._wishes.followers))
        self._position.skipper.skips = skips = skips_in_force(decision, origin.run)
        if ranks.is_leader and (ahead := sum(skip.count for skip in skips if skip.step >= self._position.step)):
            log.info("Rollbacks leave out %d of the batches to come.", ahead)
        if not started.own:
            inherit_best(self._to, live, ranks, origin, started.parent)
        return started, origin

    def _begin_hooks(self, stack: contextlib.ExitStack) -> None:
        for hook in self._stages.hooks:
            stack.callback(hook.close)
            earlier = self._wishes.start
            hook.before_run(self.context)
            # At once, since the next hook may write into the folder.
            if (policy := self._wishes.start) is not None and policy is not earlier and policy.resume == "must":
                self._ranks.on_leader(lambda: refuse_fresh_start(self.context.directory, self.context.mirror))
        self._wishes.has_started = True

    def _restore_best(self, ranking: Ranking) -> None:
        def load(checkpoint: Checkpoint) -> None:
            record = next(record for record in best if record.path == checkpoint.path)
            put_back_base(self._processor, record, live_state(self._state), self._ranks)
            self._processor.load_checkpoints(checkpoint, self._state, load_all_state=False)
            log.info("Restored the weights of %s, the best by %s.", checkpoint.name, ranking.metric_key)

        def none_whole(errors: list[DamageError]) -> DamageError:
            return DamageError(
                f"The best weights by {ranking.metric_key} cannot be restored. {' '.join(map(str, errors))} "
                "Restore them from a copy, or run again to have the damaged files set aside."
            )

        if best := best_records(self._to.store.records, ranking):
            self._to.store.load_first(best, load, none_whole)
        else:
            log.warning("No checkpoint has a score for %s, so the model keeps its last weights.", ranking.metric_key)


def _close_saver(saver: Saver, error: BaseException | None) -> None:
    aborted = is_abort(error)
    if isinstance(error, KeyboardInterrupt) and saver.is_busy and not aborted:
        log.warning("Waiting for the save in flight. Another Ctrl-C drops it.")
    elif isinstance(error, Exception) and saver.is_busy:
        log.error("Waiting for the save in flight, before raising %s: %s", type(error).__name__, error)
    failure = saver.close(cancel=aborted, has_failed=isinstance(error, Exception))
    if failure is None or failure is error:
        return
    if error is None or (isinstance(error, SystemExit) and not error.code):
        raise failure
    log.error("The save that was in flight failed too: %s", failure)
