"""``Run``: checkpointing for a training loop of the user's own."""

from __future__ import annotations

import contextlib
import os
import posixpath
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from types import TracebackType
from typing import Any, TypeVar

from torch.nn import Module

from trainhooks import storage
from trainhooks.errors import UsageError
from trainhooks.formats.manifest import Progress
from trainhooks.hooks import arguments
from trainhooks.processors.processor import CheckpointProcessor, live_for
from trainhooks.run.held_parameters import with_parameters
from trainhooks.run.lifecycle import Launch
from trainhooks.run.loops import Loops
from trainhooks.run.opening import mirror_of
from trainhooks.run.position import LoopPosition
from trainhooks.run.safe_points import Point
from trainhooks.run.stages import Hooks, Stages
from trainhooks.state.audit.findings import Findings
from trainhooks.state.stage_lists import as_model
from trainhooks.state.training import TrainingState, live_state, numeric_metrics

T = TypeVar("T")
RunT = TypeVar("RunT", bound="Run")

# A loop shows its habits in its first steps; after those, steps pay nothing for the checks.
_WATCHED_STEPS = 3


class Run:
    """Makes a training loop resumable. Use it as ``with Run(...) as run:``.

    Entering the block resumes, if there is anything to resume. Leaving it waits for the save in flight.

    Args:
        directory: The run folder, local or remote. It must be the same at every launch.
        model: The model, with or without wrappers such as DDP; or a list of this rank's pipeline stages.
        optimizer: An optimizer, or a mapping from names to optimizers.
        lr_scheduler: A scheduler, or a mapping from names to schedulers.
        components: Named objects with ``state_dict`` and ``load_state_dict``, the same on all ranks.
        per_rank_components: The same, stored for each rank.
        hooks: A list, or a mapping from names. Without it the run saves each epoch and handles preemption.
        processor: How the files are written. The default is ``CheckpointProcessor()``.
        config: The job's settings, which are stored without their secrets.
        background: Whether a save holds up training only for a copy of the state.
        audit: State that changes and is in no state dict is stored if it is plain data. For the rest, ``"warn"`` logs
            its name, and ``"error"`` saves and raises. ``"off"`` neither looks for such state nor restores it.
        mirror: A safer folder, local or remote, to which checkpoints, outputs and the history are copied behind the
            training. A start takes the newest good checkpoint of the two.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        model: Module | Sequence[Module],
        optimizer: Any = None,
        lr_scheduler: Any = None,
        components: Mapping[str, Any] | None = None,
        per_rank_components: Mapping[str, Any] | None = None,
        hooks: Hooks | None = None,
        processor: CheckpointProcessor | None = None,
        config: Any = None,
        background: bool = True,
        audit: str = "warn",
        mirror: str | os.PathLike[str] | None = None,
    ) -> None:
        if processor is not None and not isinstance(processor, CheckpointProcessor):
            raise UsageError(f"processor must be an instance of CheckpointProcessor, and {processor!r} is not.")
        self._directory = storage.resolve(directory)
        self._mirror = mirror_of(self._directory, mirror)
        self._state = TrainingState(
            as_model(model),
            optimizer,
            lr_scheduler,
            components=components,
            per_rank_components=per_rank_components,
            config=config,
        )
        self._processor = processor or CheckpointProcessor()
        self._stages = Stages(hooks)
        self._background = arguments.flag(background, "background")
        self._findings = Findings(audit)
        self._position = LoopPosition(live_for(self._processor, self._state))
        self._stack = contextlib.ExitStack()
        self._open: Launch | None = None
        self._entered = False
        self._resumed_from: str | None = None
        self._id: str | None = None
        self._loops = Loops(self._position, self._stages)
        self._steps_to_watch = _WATCHED_STEPS
        self._metric_names: set[str] = set()

    @property
    def directory(self) -> str:
        """The run folder; once the block is entered, the one that all ranks agreed on."""
        return self._directory

    @property
    def id(self) -> str:
        """Names the run, and is the same at every launch and on every rank. Give it to your experiment tracker."""
        if self._id is None:
            raise UsageError("A Run has its id once the block is entered, since the id is read from its folder.")
        return self._id

    @property
    def progress(self) -> Progress:
        """The epochs, steps and batches that are completed. Count with these, since they outlast a restart."""
        return self._position.progress

    @property
    def resumed_from(self) -> str | None:
        """The path of the checkpoint that was loaded on entering the block."""
        return self._resumed_from

    @property
    def resumed_own(self) -> bool:
        """Whether that checkpoint is in the run's own folder. One from ``resume_from`` is another run's."""
        return posixpath.dirname(self._resumed_from or "") == self._directory

    @property
    def in_epoch(self) -> bool:
        """Whether an epoch has begun and not ended. On entering the block: whether the run was saved within one."""
        return self._position.in_epoch

    @property
    def batches_to_skip(self) -> int:
        """How many of the batches to come rollbacks leave out. It falls as they are dropped, within a fetch."""
        return self._position.skipper.to_come(self._position.step)

    @property
    def should_stop(self) -> bool:
        """Whether a hook has ended the training. ``epochs`` and ``batches`` heed this; a loop of bare steps must."""
        return self._position.finished_by is not None

    def __enter__(self: RunT) -> RunT:
        if self._entered:
            raise UsageError("A Run is entered once. Make a new one to resume.")
        self._entered = True
        with contextlib.ExitStack() as stack:
            self._open = Launch(
                self._directory,
                self._state,
                self._processor,
                self._stages,
                self._position,
                stack,
                mirror=self._mirror,
                background=self._background,
                findings=self._findings,
            )
            if self._open.context.resumed_from and self._position.step:
                self._position.early.note_loaded()
            self._stack = stack.pop_all()
        self._directory, self._resumed_from = self._open.context.directory, self._open.context.resumed_from
        self._id = self._open.context.run_id
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        run, self._open = self._opened(), None
        # Loader workers stop now, while they are still shielded, and not whenever a traceback is dropped.
        for batches in list(self._loops.passes):
            self._stack.callback(batches.close)
        if isinstance(error, SystemExit) and not error.code and self._position.unsaved:
            run.pitfalls.left_unsaved(self._position.step)
        if error is not None:
            self._stack.__exit__(kind, error, trace)
            return
        with self._stack:
            run.finish()

    def epochs(self, n: int) -> Iterator[int]:
        """The zero-based numbers of the epochs that are left of ``n``. An epoch that the user did not end is ended."""
        return self._loops.epochs(self._opened(), arguments.whole(n, "The number of epochs", least=0), self.epoch_end)

    def batches(self, loader: Iterable[T]) -> Iterator[T]:
        """The loader's batches; after a resume, those that were left."""
        return self._new_pass(loader, lasting=False)

    def iterator(self, loader: Iterable[T]) -> Generator[T, None, None]:
        """``iter(loader)`` with its place kept, for a loop whose epochs are not passes: it outlasts ``epoch_end``.

        Close it before you make the next. After a resume, the first call gets back to the one that was open.
        """
        batches = self._new_pass(loader, lasting=True)
        next(batches, None)
        return batches

    def epoch_start(self, total_epochs: int | None = None) -> int:
        """Begin the next epoch, or go back into the one that was interrupted, and return its zero-based number.

        It is for a trainer that owns its loop, and so cannot use ``epochs``. Call it first in each epoch, and
        ``epoch_end`` last. With ``total_epochs``, the last epoch is saved as it ends, before any later code runs.
        It begins an epoch whenever it is called, so the trainer must heed ``should_stop`` and its own total.
        In an interrupted epoch it copies the parameters, to undo what the trainer does to them before the next batch.
        """
        run, position = self._opened(), self._position
        if self._loops.started_epoch == position.epoch:
            raise UsageError("epoch_start was called twice in one epoch. Call epoch_end as each epoch ends.")
        total = None if total_epochs is None else arguments.whole(total_epochs, "total_epochs")
        position.enter_epochs(total)
        run.pitfalls.check_schedulers()
        self._loops.begin_epoch(run)
        if position.put_back is not None:
            # Frozen parameters that no checkpoint holds may be far more than the host has room for.
            stores_all = not (self._processor.skip_frozen or self._processor.skip_saving_parameters)
            position.put_back = with_parameters(position.put_back, live_state(self._state).model, frozen_too=stores_all)
        return position.epoch

    def take_over(self, *, epoch: int, step: int) -> None:
        """Count on from a checkpoint in a trainer's own format, which the trainer has loaded by itself.

        ``epoch`` and ``step`` are the numbers completed. Call it on every rank, before any epoch or step, and only if
        this run had nothing to resume. The next epoch begins at its first batch.
        """
        self._opened()
        position = self._position
        if position.progress != Progress() or position.in_epoch:
            raise UsageError("take_over is for a run that has not resumed or trained. Check run.progress first.")
        position.epoch, position.step = arguments.whole(epoch, "epoch", least=0), arguments.whole(step, "step", least=0)
        position.unsaved = step > 0

    def step_start(self) -> None:
        """Run the hooks' ``before_step``. ``batches`` does so itself; a loop without it may call this."""
        context, position = self._opened().context, self._position
        if not position.step_open:
            position.step_open, position.at_epoch_end, context.metrics = True, False, {}
            for stage in self._stages.before_step:
                stage(context)

    def step_end(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Call once per optimizer step, after everything else that belongs to it. It may save, and it may exit."""
        run, position = self._opened(), self._position
        if not position.step_open:
            self.step_start()
        run.context.metrics = {} if metrics is None else self._checked(metrics)
        position.end_step()
        for stage in self._stages.after_step:
            stage(run.context)
        run.recorder.add(position.step, position.epoch, run.context.metrics)
        if is_watched := self._steps_to_watch:
            self._watch_step(run)
        run.points.reach(Point.STEP_END)
        run.pitfalls.late.watched = None
        if not position.unsaved and self._loops.passes:
            run.pitfalls.late.note_save("step_end", position.step)
        if is_watched:
            position.early.end_step()

    def epoch_end(self, metrics: Mapping[str, Any] | None = None) -> None:
        """Call last in an epoch, after validation and the scheduler's step. It may save, and it may exit."""
        run = self._opened()
        if self._loops.counts_epochs and not self._position.in_epoch:
            raise UsageError("epoch_end was called twice in one epoch, or after the last.")
        run.points.agree(Point.EPOCH_END)
        run.context.metrics = dict(run.points.shared_metrics({} if metrics is None else self._checked(metrics)))
        self._position.end_epoch()
        for stage in self._stages.after_epoch:
            stage(run.context)
        # Sharing has turned None into NaN.
        without_value = {key for key, value in (metrics or {}).items() if value is None}
        shown = {key: value for key, value in run.context.metrics.items() if key not in without_value or value == value}
        run.recorder.add(self._position.step, self._position.epoch, shown)
        self._loops.after_batches = False
        run.pitfalls.check_optimizer_modes()
        run.pitfalls.note_schedulers("epoch_end")
        run.points.reach(Point.EPOCH_END)
        if not self._position.unsaved and self._loops.counts_epochs:
            run.pitfalls.late.note_save("epoch_end", self._position.step)

    def save(self) -> None:
        """Save now, on every rank. The checkpoint resumes exactly if this follows ``step_end`` or ``epoch_end``."""
        run, position = self._opened(), self._position
        if position.batch_open or (position.in_epoch and self._loops.after_batches):
            run.pitfalls.save_midway()
        run.context.request_save("manual")
        run.points.reach(Point.SAVE)

    def wait(self) -> None:
        """Wait until the save in flight is on disk, and raise its error if it failed. Call it on every rank."""
        self._opened().points.wait()

    def _opened(self) -> Launch:
        if self._open is None:
            raise UsageError("This Run is not open. Use it as `with trainhooks.Run(...) as run:`.")
        return self._open

    def _checked(self, metrics: Mapping[str, Any]) -> dict[str, Any]:
        if type(metrics) is not dict and not isinstance(metrics, Mapping):
            raise UsageError(
                f"metrics must map names to numbers, as in {{'loss': loss}}; got {type(metrics).__name__}."
            )
        # Reading a GPU tensor waits for the GPU, so a value is read only when its name is new, or for a save.
        if not self._metric_names.issuperset(metrics):
            self._metric_names.update(numeric_metrics(metrics))
        return dict(metrics)

    def _watch_step(self, run: Launch) -> None:
        if self._steps_to_watch == _WATCHED_STEPS:
            run.check_first_step()
            if self._position.in_epoch and not self._loops.has_batches:
                run.pitfalls.steps_without_batches()
        self._steps_to_watch -= 1
        if self._loops.passes:
            run.pitfalls.note_schedulers("step_end")

    def _new_pass(self, loader: Iterable[T], *, lasting: bool) -> Generator[T, None, None]:
        if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
            raise UsageError(f"run.batches takes a DataLoader or another iterable, not a {type(loader).__name__}.")
        return self._loops.new_pass(self._opened(), loader, self.step_start, lasting=lasting)
