"""``HookContext``: what a hook sees of the run, and what it may ask of it."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar

from trainhooks import storage
from trainhooks.errors import UsageError
from trainhooks.folder.roster import checkpoints_of
from trainhooks.formats.manifest import Progress
from trainhooks.hooks import arguments
from trainhooks.hooks.requests import FailRequest, RollbackRequest, SaveRequest, StartPolicy, StopRequest, Wishes

if TYPE_CHECKING:
    from trainhooks.folder.catalogue import Checkpoint
    from trainhooks.ranks import Ranks
    from trainhooks.saving.saver import Saver
    from trainhooks.state.training import TrainingState

T = TypeVar("T")


class Counters(Protocol):
    step: int
    last_epoch: int | None
    unsaved: bool

    @property
    def progress(self) -> Progress: ...


class SaveTimes(NamedTuple):
    """When a save began, on ``time.monotonic``; how long it held up training; and whether it is still being written."""

    started_at: float
    stall_seconds: float
    is_busy: bool


class HookContext:
    """What a hook sees of the run, and what it may ask of it. The built-in hooks use nothing else.

    Requests are served once every hook has run, at the end of this step or epoch. Those that fall together make one
    save, and it is enough that one rank asks.
    """

    directory: str
    """The run folder."""
    mirror: str | None
    """The run's mirror, if it has one."""
    state: TrainingState
    """The model, the optimizer and the rest, as they were given to ``Run``."""
    metrics: dict[str, Any]
    """The metrics of the step or epoch that has just ended. A hook may add to them."""
    resumed_from: str | None
    """The path of the checkpoint that this launch loaded, if any."""
    run_id: str | None
    """The same as ``Run.id``. It is None in ``before_run``."""
    rank: int
    """This process's number in the job."""
    world_size: int
    """The number of processes in the job."""
    is_leader: bool
    """Whether this is the rank that commits checkpoints. It is rank 0, unless the processor says otherwise."""

    def __init__(
        self,
        directory: str,
        state: TrainingState,
        ranks: Ranks,
        counters: Counters,
        wishes: Wishes,
        saver: Callable[[], Saver | None],
    ) -> None:
        self.directory, self.state, self.metrics, self.resumed_from = directory, state, {}, None
        self.run_id = self.mirror = None
        self.rank, self.world_size, self.is_leader = ranks.rank, ranks.world_size, ranks.is_leader
        self._ranks, self._counters, self._wishes, self._saver = ranks, counters, wishes, saver

    @property
    def progress(self) -> Progress:
        """The epochs, steps and batches that are completed."""
        return self._counters.progress

    @property
    def step(self) -> int:
        """The same as ``progress.step``, and quicker to read in every step."""
        return self._counters.step

    @property
    def total_epochs(self) -> int | None:
        """The number given to ``run.epochs`` or ``run.epoch_start``, if any was."""
        return self._counters.last_epoch

    @property
    def has_unsaved_work(self) -> bool:
        """Whether a step or an epoch has ended since the last save."""
        return self._counters.unsaved

    @property
    def checkpoints(self) -> Sequence[Checkpoint]:
        """The run's checkpoints, oldest first, including one that is still being written."""
        return () if (saver := self._saver()) is None else checkpoints_of(saver.records)

    @property
    def last_save(self) -> SaveTimes | None:
        """The ``started_at``, ``stall_seconds`` and ``is_busy`` of this launch's latest save, if it has made one."""
        if (saver := self._saver()) is None or not saver.started_at:
            return None
        return SaveTimes(saver.started_at, saver.stall_seconds, saver.is_busy)

    @property
    def save_seconds(self) -> float | None:
        """How long this launch's latest finished save took until it was safe, in the mirror too if there is one."""
        return None if (saver := self._saver()) is None else saver.save_seconds

    def request_save(
        self,
        reason: str = "hook",
        *,
        keep: bool = False,
        optimizers: bool | None = True,
        max_failed_saves: int | None = 0,
    ) -> None:
        """Ask for a checkpoint. With ``keep``, no retention rule removes it.

        It has the optimizers' state unless every request that cares says ``optimizers=False``. A storage error only
        warns while no more than ``max_failed_saves`` saves in a row have failed. None leaves either to other requests.
        """
        self._wishes.requests.append(SaveRequest(str(reason), bool(keep), optimizers, max_failed_saves))

    def request_stop(self, reason: str = "hook", *, exit_code: int | None = None) -> None:
        """Ask to save and stop.

        With an ``exit_code`` the run is interrupted by ``SystemExit``, and the same command carries on from there.
        Without one it is finished: ``run.epochs`` and ``run.batches`` end, now and at any later launch.
        """
        if exit_code is not None and not (type(exit_code) is int and 0 <= exit_code <= 255):
            raise UsageError(f"exit_code must be a whole number from 0 to 255, not {exit_code!r}.")
        self._wishes.requests.append(StopRequest(str(reason), exit_code))

    def request_error(self, message: str) -> None:
        """Ask to save, and then to raise a ``UsageError`` on every rank. Unlike a ``raise``, this loses no work."""
        self._wishes.requests.append(FailRequest(str(message)))

    def request_rollback(self, reason: str = "hook", *, max_rollbacks: int = 3) -> None:
        """In ``after_step``: ask to undo this step, as ``RollbackHook`` does. It overrules the other requests.

        The run exits with status 75 and saves nothing. Its next launch goes back, and leaves out this step's batches.
        """
        limit = arguments.whole(max_rollbacks, "max_rollbacks", least=0)
        self._wishes.requests.append(RollbackRequest(str(reason), limit, self.step))

    def gather(self, value: T) -> list[T]:
        """Each rank's ``value``, which must be small and picklable. Every rank must call this at the same point."""
        return self._ranks.gather_all(value)

    def on_any_rank(self, flag: bool) -> bool:
        """Whether ``flag`` is true on any rank. Every rank must call this at the same point."""
        return bool(self._ranks.maximum([bool(flag)])[0])

    def call_at_end(self, function: Callable[[], None]) -> None:
        """Have ``function`` called once training has ended well, after the last save and the outputs."""
        self._wishes.last_calls.append(function)

    def call_while_replaying(self, function: Callable[[], None]) -> None:
        """Have ``function`` called after each finished batch that a resume loads again, which may take long.

        If it requests a stop with an ``exit_code``, the run exits at once: there is nothing new to save.
        """
        self._wishes.replay_calls.append(function)

    def follow_history(self, function: Callable[[list[dict[str, Any]]], None]) -> None:
        """In ``before_run``: have ``function`` called with the rows of ``tools.history``, a list at a time.

        At each launch it gets the history up to the resume, even if that is empty, and then the new rows. It is
        called on the leader, on a thread of its own, and for the last time before ``close``.
        """
        self._before_start("follow_history").followers.append(function)

    def retain(
        self,
        *,
        keep_last: int | None = None,
        keep_every_epochs: int | None = None,
        policy: Callable[[Sequence[Checkpoint]], Iterable[Checkpoint]] | None = None,
    ) -> None:
        """In ``before_run``: set the retention rules, as ``CheckpointHook`` does with its arguments."""
        wishes = self._before_start("retain")
        if wishes.rules.periodic:
            raise UsageError(
                "A run takes one CheckpointHook, or one call of context.retain. Give that one all the rules."
            )
        wishes.policy = arguments.optional_function(policy, "retention")
        wishes.rules = replace(
            wishes.rules,
            periodic=True,
            keep_last=arguments.optional_whole(keep_last, "keep_last"),
            keep_every_epochs=arguments.optional_whole(keep_every_epochs, "keep_every_epochs"),
            policy=None if policy is None else _name_of(policy),
        )

    def keep_best(self, metric_key: str, rule: str = "max", keep: int = 1, *, restore: bool = False) -> None:
        """In ``before_run``: keep and publish the best checkpoints, as ``BestCheckpointHook`` does. It saves none."""
        wishes, ranking = self._before_start("keep_best"), arguments.ranking(metric_key, rule, keep)
        if any(other.metric_key == metric_key for other in wishes.rules.best):
            raise UsageError(f"Two BestCheckpointHooks rank {metric_key!r}. Use one for each metric.")
        if restore and wishes.restore_best is not None:
            raise UsageError("Only one BestCheckpointHook may have restore_best=True.")
        wishes.rules = replace(wishes.rules, best=(*wishes.rules.best, ranking))
        wishes.restore_best = ranking if restore else wishes.restore_best

    def start_from(
        self,
        resume_from: str | os.PathLike[str] | None = None,
        *,
        resume: bool | Literal["must"] = True,
        load_all_state: bool = True,
        strict: bool = True,
        model_weight_initializer: Callable[..., Any] | None = None,
        initialize_after_preemption: bool | None = None,
        override: str | Sequence[str] | None = (),
    ) -> None:
        """In ``before_run``: say what the run starts from, as ``LoadCheckpointHook`` does with its arguments."""
        wishes = self._before_start("start_from")
        if wishes.start is not None:
            raise UsageError("A run takes one LoadCheckpointHook.")
        source = None if resume_from is None else storage.resolve(resume_from)
        wishes.start = StartPolicy(
            arguments.resume_mode(resume),
            source,
            load_all_state,
            strict,
            model_weight_initializer,
            initialize_after_preemption,
            arguments.words(override, "override"),
        )

    def _before_start(self, method: str) -> Wishes:
        if self._wishes.has_started:
            raise UsageError(f"context.{method} must be called in before_run. The run has started already.")
        return self._wishes


def _name_of(function: Any) -> str:
    function = getattr(function, "func", function)
    return str(getattr(function, "__qualname__", type(function).__qualname__))
