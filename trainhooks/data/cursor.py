"""Keep the place in the user's data, so that a resumed loop carries on from the exact batch."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from trainhooks.data import carried, pipeline, random_state
from trainhooks.data.history import LoaderHistory
from trainhooks.data.passes import Pass
from trainhooks.data.prepared_pass import PreparedPass
from trainhooks.data.replay import Replay
from trainhooks.data.resumable import ResumableLoader, length_of
from trainhooks.data.resumable_pass import ResumablePass
from trainhooks.data.stateful_pass import StatefulPass
from trainhooks.errors import MismatchError

logger = logging.getLogger(__name__)


class PassName(NamedTuple):
    """Both stay the same over a restart. Only ``kind`` does from epoch to epoch, but two loaders may share it."""

    kind: str
    place: str


class DataCursor:
    """The position in the passes of the present epoch, and what each loader carries from pass to pass.

    A pass that begins while another is open, as in `zip` or a validation within the loop, is an inner pass. It is
    recorded only while it is open, since a resumed loop does not come by it again.

    around_replay: undoes what loading the finished batches again does to state that is restored already.
    while_replaying: is called with False after each such batch, and with True once the pass is back at its position.
        It may raise to end the job.
    report: is told, once each, of what keeps a resume from being exact. It may raise.
    drops: is asked, with the name of its pass, whether each batch is left out.
    """

    def __init__(
        self,
        around_replay: Callable[[], AbstractContextManager[None]] = nullcontext,
        while_replaying: Callable[[bool], None] = lambda finished: None,
        report: Callable[[str], None] = logger.warning,
    ) -> None:
        self._around_replay = around_replay
        self.while_replaying = while_replaying
        self.report = report
        self.drops: Callable[[PassName], bool] = lambda name: False
        self.open_names: list[PassName] = []
        self._histories: dict[str, LoaderHistory] = {}
        self._finished: list[dict[str, Any]] = []  # the random state at the end of each finished pass of this epoch
        self._next = 0  # behind len(self._finished) while a resumed epoch catches up
        self._open: list[Pass] = []
        self._pending: list[dict[str, Any]] = []  # passes that were open at the save, the outermost first
        self._saved_random: dict[str, Any] | None = None
        self._resharded = False
        self._examined: set[str] = set()
        self._reported: set[str] = set()

    @property
    def resumes_mid_epoch(self) -> bool:
        """Whether passes from before the save have yet to be met again."""
        return bool(self._pending) or self._next < len(self._finished)

    @property
    def resumes_next_pass(self) -> bool:
        """Whether the pass that begins next was open at the save."""
        return bool(self._pending) and self._next >= len(self._finished)

    @property
    def passes_to_resume(self) -> int:
        """How many passes were open at the save, and have yet to be met again."""
        return len(self._pending)

    def iterate(self, loader: Iterable[Any], epoch: int | None, *, lasting: bool = False) -> Generator[Any, None, None]:
        """Yield the batches of one pass, or those that were left of it at the save.

        A `lasting` pass stays open at an epoch's end. It first yields None, as soon as it is at its position.
        """
        # A progress bar hides the loader whose position is kept.
        inner = getattr(loader, "iterable", loader) if pipeline.comes_from(loader, "tqdm") else loader
        outermost = not self._open
        place = self._place(inner, epoch)
        history = self._history(place)
        current = self._new_pass(loader, inner, history)
        if lasting:
            current.make_lasting()
        if outermost and epoch is not None and self._next < len(self._finished):
            self._pass_by(current, history)
            return
        if place not in self._examined:
            self._examined.add(place)
            for caveat in current.caveats():
                current.report(caveat)
        saved = self._pending.pop(0) if self._pending else None
        if saved is None:
            self._begin(current, history)
        with current.at_epoch(max(history.passes - 1, 0) if epoch is None else epoch):
            iterator = self._start(current, history) if saved is None else self._resume(current, history, saved)
            self._open.append(current)
            self.open_names.append(name := PassName(self._kind(inner, len(self._open) - 1), place))
            try:
                if lasting:
                    yield None
                    current.note_first_fetch()
                for batch in current.watch(iterator):
                    current.batches += 1
                    if not self.drops(name):
                        yield batch
                    if current.batches == 1 and current.seeks_unchecked:
                        history.attributes.look_for_lost_state(workers=False)
            finally:
                self.open_names.remove(name)
                self._close(current, history, outermost, epoch)
            history.attributes.look_for_lost_state(workers=bool(current.workers))

    def close(self) -> None:
        """Let go of the loaders and the callbacks. Those refer back to this, and would wait for a full collection."""
        self._around_replay, self.while_replaying, self.report = nullcontext, lambda finished: None, logger.warning
        self._histories, self._open, self.drops = {}, [], lambda name: False

    def end_epoch(self) -> None:
        for history in self._histories.values():
            history.attributes.changes.read()
        if self._saved_random is not None and not self._resharded:
            random_state.restore(self._saved_random)
        self._finished, self._next, self._saved_random = [], 0, None
        self._open = [current for current in self._open if current.is_lasting]
        self._pending = [saved for saved in self._pending if saved.get("lasting")]

    def state_dict(self) -> dict[str, Any]:
        with random_state.preserved():
            # The histories go first: they note what has changed, and a pass stores only that.
            loaders = {place: history.state_dict() for place, history in self._histories.items()}
            passes = [current.state_dict() for current in self._open] + self._pending
        return {
            "finished": list(self._finished),
            "open": passes,
            "random": (self._saved_random or random_state.capture()) if passes else None,
            "loaders": loaders,
            # Still true in a save that comes before the stored passes were met.
            "resharded": self._resharded and self.resumes_mid_epoch,
        }

    def load_state_dict(self, state: Mapping[str, Any], *, resharded: bool = False) -> None:
        try:
            histories = {place: LoaderHistory(saved, self._found) for place, saved in state["loaders"].items()}
            finished, pending, random = list(state["finished"]), list(state["open"]), state["random"]
        except (AttributeError, KeyError, TypeError) as error:
            raise MismatchError(
                f"The stored data position cannot be read: {error!r}. Load only the weights with load_all_state=False."
            ) from error
        self._histories, self._finished, self._pending, self._saved_random = histories, finished, pending, random
        self._next, self._open = 0, []
        self._resharded = resharded or bool(state.get("resharded"))

    def _place(self, loader: object, epoch: int | None) -> str:
        """Name the loader by where the loop uses it, which is all that stays the same over a restart."""
        if epoch is not None and not self._open:
            return f"pass {self._next}"
        dataset = getattr(loader, "dataset", None)
        return f"depth {len(self._open)}, {type(dataset).__name__} of {length_of(dataset)}"

    @staticmethod
    def _kind(loader: object, depth: int) -> str:
        data = getattr(loader, "dataset", loader)
        return f"{type(data).__name__} of {length_of(data)} at depth {depth}"

    def _history(self, place: str) -> LoaderHistory:
        if place not in self._histories:
            self._histories[place] = LoaderHistory(None, self._found)
        return self._histories[place]

    def _new_pass(self, iterable: Iterable[Any], loader: object, history: LoaderHistory) -> Pass:
        kind = StatefulPass if pipeline.is_stateful(loader) else Pass
        if pipeline.comes_from(loader, "accelerate"):
            kind = PreparedPass
        elif isinstance(loader, ResumableLoader):
            kind = ResumablePass
        opening = f"A resume with this {type(loader).__name__} may not be exact"
        replay = Replay(lambda: self.while_replaying(False))
        return kind(iterable, loader, history.attributes.changes, replay, lambda why: self._say(f"{opening}: {why}."))

    def _begin(self, current: Pass, history: LoaderHistory) -> None:
        histories = self._histories.values()
        parts = {id(part) for other in histories for part in other.attributes.changes.parts.values()}
        holders = {id(source.holder) for other in histories for source in other.sources.values()}
        passes = history.passes
        history.attributes.meet(current.parts, current.sources, passes)
        restored = history.begin_pass(current.sources, holders)
        history.attributes.begin_pass(passes, parts)
        carried.write_if_dropped(current.sources, restored)
        current.loaded = {name: value for name, value in restored.items() if current.sources[name].is_state_dict}

    def _start(self, current: Pass, history: LoaderHistory) -> Iterator[Any]:
        iterator = current.start()
        return self._again_if_empty(current, history, iterator) if history.attributes.has_guessed else iterator

    def _again_if_empty(self, current: Pass, history: LoaderHistory, iterator: Iterator[Any]) -> Iterator[Any]:
        """An empty pass shows that a restored attribute was a position, which the user's loop had rightly reset."""
        yield from iterator
        if not current.batches:
            current.rewind()
            history.attributes.take_back_guesses()
            yield from current.start()

    def _pass_by(self, current: Pass, history: LoaderHistory) -> None:
        if not self._resharded:
            attributes = history.attributes.rejoin(current.parts, current.sources)
            carried.write(current.sources, history.rejoin(current.sources))
            current.changes.write(attributes)
            # Not the state at the save: the user's code after this pass runs again, and must draw the same.
            random_state.restore(self._finished[self._next])
        self._next += 1

    def _resume(self, current: Pass, history: LoaderHistory, saved: Mapping[str, Any]) -> Iterator[Any]:
        saved_random, self._saved_random = self._saved_random, None
        attributes = history.attributes.rejoin(current.parts, current.sources)
        if self._resharded:
            in_use = {id(source.holder) for other in self._histories.values() for source in other.sources.values()}
            history.begin_pass(current.sources, in_use)
            history.passes -= 1
            iterator = current.resume_resharded(saved)
            return current.catch_up(iterator, {}, attributes) if current.batches else iterator
        with random_state.preserved(), self._around_replay():
            iterator = current.resume(saved)
        self.while_replaying(True)
        iterator = current.catch_up(iterator, history.rejoin(current.sources), attributes)
        if saved_random is not None:
            random_state.restore(saved_random)
        return iterator

    def _close(self, current: Pass, history: LoaderHistory, outermost: bool, epoch: int | None) -> None:
        if current not in self._open:
            return
        self._open.remove(current)
        history.attributes.end_pass()
        if outermost:
            self._pending = []
            if epoch is not None:
                self._finished.append(random_state.capture())
                self._next += 1

    def _found(self, path: str, problem: str) -> None:
        self._say(f"A resume may not be exact: loader.{path} {problem}.")

    def _say(self, message: str) -> None:
        if message not in self._reported:
            self._reported.add(message)
            self.report(message)
