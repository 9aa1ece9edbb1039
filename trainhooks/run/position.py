"""Where this rank is in the user's loop, and how it gets back there."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from trainhooks.data import random_state
from trainhooks.data.cursor import DataCursor, PassName
from trainhooks.errors import UsageError
from trainhooks.formats.manifest import Progress
from trainhooks.run.early_code import EarlyCode
from trainhooks.run.skipping import Skipper
from trainhooks.state.audit.audit import Work
from trainhooks.state.holding import hold
from trainhooks.state.live import LiveState, Stateful, label
from trainhooks.state.wrappers import GeneratorState


class LoopPosition:
    def __init__(self, live: LiveState) -> None:
        self._live = live
        self.epoch = self.step = self.batch = 0
        self.last_epoch: int | None = None
        self.in_epoch = False
        self.at_epoch_end = False
        self.step_open = False
        self.batch_open = False
        self._open_passes = 0
        self.finished_by: str | None = None
        self.unsaved = False
        # The progress of the run's newest checkpoint. No load may take the run back behind it.
        self.saved: Progress | None = None
        self.cursor, self.skipper = DataCursor(self._around_replay), Skipper()
        self.cursor.drops = self._drops
        self.early = EarlyCode(live, self.cursor)
        self._epoch_random: dict[str, Any] | None = None
        self._resumed_random: dict[str, Any] | None = None
        self._epoch_generators: dict[str, Any] = {}
        # Undoes what the top of a resumed epoch does again to state that is restored already.
        self.put_back: Callable[[], None] | None = None
        self._before_first_step = True

    @property
    def progress(self) -> Progress:
        return Progress(self.epoch, self.step, self.batch)

    def note_saved(self) -> None:
        self.saved, self.unsaved = self.progress, False

    def close(self) -> None:
        """Let go of the loaders, and of the cursor's way back to this object."""
        self.cursor.close()
        self.early.close()
        self.put_back = None

    def begin_epoch(self) -> None:
        if self.at_epoch_end and (audit := self._live.run.audit):
            audit.check_epoch_end()
        self.in_epoch, self.at_epoch_end = True, False

    def note_epoch_random(self) -> None:
        self._epoch_random = random_state.capture()
        self._epoch_generators = {name: item.state_dict() for name, item in self._generators().items()}
        if audit := self._live.run.audit:
            audit.note_epoch()

    def reenter_epoch(self) -> None:
        """The user's code between the epoch's start and its batches is about to run again, and must draw the same."""
        if not self.cursor.resumes_mid_epoch:
            return
        self.put_back = hold(self._live)
        if self._epoch_random is not None:
            random_state.restore(self._epoch_random)
            for name, item in self._generators().items():
                if name in self._epoch_generators:
                    item.load_state_dict(self._epoch_generators[name])
            if audit := self._live.run.audit:
                audit.rewind_generators()

    def catch_up(self) -> None:
        """If the loop is back where it was saved, so is everything that the repeated code has touched."""
        if self.put_back is not None and not self.cursor.resumes_mid_epoch:
            put_back, self.put_back = self.put_back, None
            put_back()

    @contextlib.contextmanager
    def _around_replay(self) -> Iterator[None]:
        # Loading the finished batches again may advance a component, such as a generator that the data set uses.
        put_back, self.put_back = self.put_back or hold(self._live), None
        yield
        put_back()

    def enter_epochs(self, count: int | None) -> None:
        """Undo the work of code between the start of the block and the loop, which ran before the save too."""
        self.last_epoch = count
        self.early.begin_epochs()
        if audit := self._live.run.audit:
            audit.note_settings()
            if self._resumed_random is not None:
                audit.put_back()
            audit.note_setup()
        if self._resumed_random is not None:
            random_state.restore(self._resumed_random)
            if count is None or self.epoch <= count:
                self._resumed_random = None

    def skip_passes(self) -> None:
        """A hook ended the training within this epoch. The code after its batches must draw as it would have then."""
        if self.cursor.resumes_mid_epoch:
            self.cursor.end_epoch()
        self.catch_up()

    @contextlib.contextmanager
    def within_pass(self) -> Iterator[None]:
        self.early.begin_pass(in_epoch=self.in_epoch)
        if self._before_first_step and (audit := self._live.run.audit):
            # A resumed pass may have no batch left.
            audit.note_setup()
        self._open_passes += 1
        try:
            yield
        finally:
            self._open_passes -= 1

    def open_batch(self) -> None:
        self.batch_open, self.at_epoch_end, self._resumed_random = True, False, None
        if self.put_back is not None:
            self.catch_up()
        if self._before_first_step:
            self._note_work(Work.BATCH)

    def close_batch(self) -> None:
        self.batch += self.batch_open
        self.batch_open = False

    def end_step(self) -> None:
        self.close_batch()
        self.skipper.end_step(self.cursor.open_names, self.step, self.epoch)
        self.step += 1
        self.step_open = self.at_epoch_end = False
        self.unsaved = True
        self._resumed_random = None
        if self._before_first_step:
            self._note_work(Work.STEP)
            self._before_first_step = False

    def end_epoch(self) -> None:
        self.cursor.end_epoch()
        self.catch_up()
        self._note_work(Work.EPOCH)
        self.early.close()
        self.epoch, self.batch = self.epoch + 1, 0
        self.in_epoch = self.batch_open = False
        self.at_epoch_end = self.unsaved = True
        self._epoch_random, self._resumed_random, self._epoch_generators = None, None, {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "in_epoch": self.in_epoch,
            "at_epoch_end": self.at_epoch_end,
            "step_open": self.step_open,
            "finished_by": self.finished_by,
            "epoch_random": self._epoch_random,
            "epoch_generators": self._epoch_generators,
            "data": self.cursor.state_dict(),
            "since_step": self.skipper.state_dict(),
        }

    def resume(self, state: dict[str, Any] | None, progress: Progress, *, resharded: bool) -> None:
        """``state`` is None for a checkpoint that no ``Run`` wrote, whose open epoch then starts again."""
        goes_back = self.saved is not None and (progress.step, progress.epoch) < (self.saved.step, self.saved.epoch)
        if goes_back or self._open_passes:
            raise UsageError(
                "An open Run cannot load an older checkpoint, or any within run.batches(): its later saves would not "
                "resume. Take the weights alone with load_all_state=False, or start a new folder with resume_from."
            )
        self.early.close()
        self.epoch, self.step, self.batch = progress.epoch, progress.step, progress.batch if state else 0
        self._resumed_random, self._before_first_step = random_state.capture(), True
        if state is None:
            self.at_epoch_end = progress.epoch > 0 and not progress.batch
            return
        self.cursor.load_state_dict(state["data"], resharded=resharded)
        self.skipper.load_state_dict(state.get("since_step", {}))
        self.in_epoch, self.at_epoch_end = state["in_epoch"], state["at_epoch_end"]
        self.step_open, self.finished_by = state["step_open"], state["finished_by"]
        self._epoch_random = None if resharded else state["epoch_random"]
        self._epoch_generators = state["epoch_generators"]

    def _drops(self, name: PassName) -> bool:
        dropped = self.skipper.drops(name, self.step, self.epoch)
        self.batch += dropped
        return dropped

    def _note_work(self, work: Work) -> None:
        if audit := self._live.run.audit:
            audit.note_work(work)

    def _generators(self) -> dict[str, Stateful]:
        """The components that are random generators."""
        groups = {"components": self._live.components, "per_rank_components": self._live.per_rank_components}
        return {
            label(argument, name): value
            for argument, objects in groups.items()
            for name, value in objects.items()
            if isinstance(value, GeneratorState)
        }
