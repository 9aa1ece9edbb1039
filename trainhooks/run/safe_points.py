"""The ends of steps and epochs, where the ranks agree on what the hooks asked for and do it."""

from __future__ import annotations

import enum
import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from trainhooks.errors import UsageError
from trainhooks.folder.retention import PREEMPTION
from trainhooks.hooks.context import HookContext
from trainhooks.hooks.requests import FailRequest, RollbackRequest, SaveRequest, StopRequest, Wishes
from trainhooks.ranks import Ranks, RanksError
from trainhooks.run.going_back import decide
from trainhooks.run.position import LoopPosition
from trainhooks.run.recording import Recorder
from trainhooks.run.stages import Stages
from trainhooks.saving.flight import Outcome
from trainhooks.saving.saver import SaveOrder, Saver
from trainhooks.state.audit.findings import Findings
from trainhooks.state.training import numeric_metrics

log = logging.getLogger(__name__)

_ALIKE = "Every rank must have the same number of batches, and call step_end, epoch_end and save alike."


class Point(enum.IntEnum):
    STEP_END = 0
    EPOCH_END = 1
    SAVE = 2
    BLOCK_END = 3
    REPLAY = 4


class SafePoints:
    def __init__(
        self,
        saver: Saver,
        ranks: Ranks,
        stages: Stages,
        context: HookContext,
        wishes: Wishes,
        position: LoopPosition,
        findings: Findings,
        recorder: Recorder,
    ) -> None:
        self._saver, self._ranks, self._stages = saver, ranks, stages
        self._context, self._requests, self._position = context, wishes.requests, position
        self._replay_calls, self._findings, self._recorder = wishes.replay_calls, findings, recorder

    def reach(self, point: Point) -> None:
        """Serve the requests made so far. With none, this is one small collective."""
        asked, busy = bool(self._requests), self._saver.is_busy
        if self._ranks.world_size > 1:
            asked, busy = self.agree(point, asked, busy)
        if asked:
            with self._recorder.saving():
                self._serve(point)
        elif not busy and self._saver.in_flight is not None:
            self.wait()
        # At the block's end the job may have changed its model. A dropped save counts as unsaved work there.
        if self._saver.was_dropped and point in (Point.STEP_END, Point.EPOCH_END):
            order = self._saver.order
            self._requests += [
                SaveRequest(reason, False, order.optimizers, order.tolerated) for reason in order.reasons
            ]
            with self._recorder.saving():
                self._serve(point)

    def agree(self, point: Point, asked: bool = False, busy: bool = False) -> tuple[bool, bool]:
        """Each point opens with this same collective, so ranks at different points get an error and not a hang."""
        mark = self._position.step * len(Point) + point
        any_asked, any_busy, latest, earliest = self._ranks.meet(
            [asked, busy, mark, -mark],
            # A rank that is held up in a collective of the model's never gets here to be found out.
            waiting=lambda: f"Rank {self._ranks.rank} is still waiting for the others at {_place(mark)}. {_ALIKE}",
        )
        if latest != -earliest:
            raise RanksError(
                f"The ranks are out of step: one is at {_place(-earliest)}, another at {_place(latest)}. {_ALIKE}"
            )
        return bool(any_asked), bool(any_busy)

    def reach_in_replay(self, finished: bool) -> None:
        """Exit if a hook on any rank asks for that. A rank that has ``finished`` keeps step until all have."""
        while True:
            self._recorder.note_replayed()
            earlier = len(self._requests)
            for call in self._replay_calls:
                call()
            stops = [
                item
                for item in self._requests[earlier:]
                if isinstance(item, StopRequest) and item.exit_code is not None
            ]
            asked, replaying = bool(stops), not finished
            if self._ranks.world_size > 1:
                asked, replaying = self.agree(Point.REPLAY, asked, replaying)
            if asked and replaying:
                stop = next(stop for own in self._ranks.gather_all(stops) for stop in own)
                self._log(
                    logging.WARNING,
                    f"Stopped by {stop.reason} while resuming at step {self._position.step}. Run it again to carry on.",
                )
                self._recorder.stopped_by = stop.reason
                raise SystemExit(stop.exit_code)
            if not (finished and replaying):
                return

    def shared_metrics(self, metrics: Mapping[str, Any]) -> dict[str, float]:
        """Each metric from the lowest rank that has a value for it."""
        merged: dict[str, float] = {}
        for own in self._ranks.gather_all(self._ranks.together(lambda: numeric_metrics(metrics))):
            merged |= {key: value for key, value in own.items() if key not in merged or merged[key] != merged[key]}
        return merged

    def wait(self) -> None:
        with self._recorder.saving():
            self._announce(self._settle())

    def _settle(self, *, forgive: bool = False) -> Outcome | None:
        if self._saver.in_flight is None:
            return None
        outcome = self._saver.settle(forgive=forgive)
        self._position.unsaved |= outcome.saved is None
        return outcome

    def _announce(self, outcome: Outcome | None) -> None:
        if outcome is None:
            return
        if (saved := outcome.saved) is not None and self._stages.after_save:
            self._ranks.together(lambda: [stage(self._context, saved.checkpoint) for stage in self._stages.after_save])
        if outcome.error is not None:
            raise outcome.error

    def _serve(self, point: Point) -> None:
        position, own = self._position, self._requests.copy()
        self._requests.clear()
        requests = [request for asked in self._ranks.gather_all(own) for request in asked]
        if rollback := next((request for request in requests if isinstance(request, RollbackRequest)), None):
            self._roll_back(rollback, point)
        saves = [request for request in requests if isinstance(request, SaveRequest)]
        stops = [request for request in requests if isinstance(request, StopRequest)]
        interruption = next((stop for stop in stops if stop.exit_code is not None), None)
        failure = next((request for request in requests if isinstance(request, FailRequest)), None)
        if (ending := next((stop for stop in stops if stop.exit_code is None), None)) and position.finished_by is None:
            position.finished_by = ending.reason
            saves.append(SaveRequest(ending.reason, tolerated=0))
            self._log(logging.INFO, f"Training ends at step {position.step}: {ending.reason}.")
        if failure:
            saves.append(SaveRequest("error", optimizers=True, tolerated=0))
        last_chance = [SaveRequest(PREEMPTION, optimizers=True, tolerated=0)] if interruption else []
        if interruption and (saves or position.unsaved):
            self._saver.make_way()
        earlier = self._settle(forgive=interruption is not None)
        try:
            self._announce(earlier)
        except Exception:
            # If the earlier save was written, the disk works, and an error after it must not cost the run this save.
            # If it was not, this save is still worth a try when the machine is about to go.
            if interruption or (earlier and earlier.saved):
                self._save_before_raising([*saves, *last_chance])
            raise
        if saves or (interruption and position.unsaved):
            self._save([*saves, *last_chance], urgent=bool(interruption or failure))
            if problem := self._findings.announce(self._ranks):
                self.wait()
                failure = failure or FailRequest(problem)
        if failure:
            raise UsageError(f"{failure.problem} The run was saved at step {position.step}.")
        if interruption:
            self._saver.wait_for_mirror()
            self._log(
                logging.WARNING,
                f"Stopped by {interruption.reason} and saved at step {position.step}. Run it again to carry on.",
            )
            self._recorder.stopped_by = interruption.reason
            raise SystemExit(interruption.exit_code)

    def _roll_back(self, request: RollbackRequest, point: Point) -> NoReturn:
        if point is not Point.STEP_END or request.step != self._position.step:
            raise UsageError("context.request_rollback undoes a step, so it must be called in after_step.")
        self._announce(self._settle(forgive=True))
        directory, origin, records = self._context.directory, self._saver.origin, self._saver.records
        plan = self._ranks.on_leader(lambda: decide(request, directory, origin, records, self._position))
        self._saver.wait_for_mirror()
        self._log(logging.WARNING, f"Stopped for a rollback: {plan}")
        self._recorder.stopped_by = f"a rollback: {request.reason} at step {self._position.step}"
        raise SystemExit(os.EX_TEMPFAIL)

    def _save(self, requests: Sequence[SaveRequest], *, urgent: bool) -> None:
        state, position = self._context.state, self._position
        position.close_batch()
        state.progress, state.metrics = position.progress, self.shared_metrics(self._context.metrics)
        self._saver.start(_merged(requests, position.at_epoch_end, urgent=urgent))
        position.note_saved()
        if urgent or not self._saver.is_background:
            self.wait()

    def _save_before_raising(self, requests: Sequence[SaveRequest]) -> None:
        try:
            if requests:
                self._save(requests, urgent=True)
        except Exception as error:
            log.error("There was another error over the save at step %d: %s", self._position.step, error)

    def _log(self, level: int, message: str) -> None:
        if self._ranks.is_leader:
            log.log(level, "%s", message)


def _place(mark: int) -> str:
    step, point = divmod(mark, len(Point))
    return f"{Point(point).name.lower()} after step {step}"


def _merged(requests: Sequence[SaveRequest], epoch_end: bool, *, urgent: bool) -> SaveOrder:
    wishes = [request.optimizers for request in requests if request.optimizers is not None]
    return SaveOrder(
        reasons=tuple(dict.fromkeys(request.reason for request in requests)),
        epoch_end=epoch_end,
        pinned=any(request.pinned for request in requests),
        optimizers=any(wishes) or not wishes,
        tolerated=min((request.tolerated for request in requests if request.tolerated is not None), default=0),
        urgent=urgent,
    )
