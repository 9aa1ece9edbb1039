"""Keep the place in the user's data, so that a resumed loop carries on from the exact batch."""

import logging
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

from torch.utils.data import DataLoader

from trainhooks.compat import loader_starts
from trainhooks.data import carried, random_state
from trainhooks.data.history import LoaderHistory
from trainhooks.data.passes import Pass, StatefulPass, pass_over
from trainhooks.data.resumable import length_of
from trainhooks.errors import MismatchError

logger = logging.getLogger(__name__)

_RESTARTS = (
    "it has started a DataLoader again, or a second one, whose shuffle cannot be repeated. "
    "Wrap the other way round, as in `while True: yield from run.batches(loader)`"
)


class DataCursor:
    """The position in the passes of the present epoch, and what each loader carries from pass to pass.

    A pass that begins while another is open, as in `zip` or a validation within the loop, is an inner pass. It is
    recorded only while it is open, since a resumed loop does not come by it again.
    """

    def __init__(self, around_replay: Callable[[], AbstractContextManager[None]] = nullcontext) -> None:
        # Undoes what loading the finished batches again does to state that is restored already.
        self._around_replay = around_replay
        self._histories: dict[str, LoaderHistory] = {}
        self._finished: list[dict[str, Any]] = []  # the random state at the end of each finished pass of this epoch
        self._next = 0  # behind len(self._finished) while a resumed epoch catches up
        self._open: list[Pass] = []
        self._pending: list[dict[str, Any]] = []  # passes that were open at the save, the outermost first
        self._saved_random: dict[str, Any] | None = None
        self._resharded = False
        self._examined: set[str] = set()
        self._warned: set[str] = set()

    @property
    def resumes_mid_epoch(self) -> bool:
        """Whether passes from before the save have yet to be met again."""
        return bool(self._pending) or self._next < len(self._finished)

    def iterate(self, loader: Iterable[Any], epoch: int | None) -> Generator[Any, None, None]:
        """Yield the batches of one pass, or those that were left of it at the save."""
        current = pass_over(loader)
        outermost = not self._open
        place = self._place(current, epoch)
        history = self._histories.setdefault(place, LoaderHistory())
        if outermost and epoch is not None and self._next < len(self._finished):
            self._pass_by(current, history)
            return
        is_new = place not in self._examined
        self._examined.add(place)
        if is_new:
            self._warn(current, list(current.caveats()))
        saved = self._pending.pop(0) if self._pending else None
        if saved is None:
            history.begin_pass(current.sources, self._holders_in_use())
        with current.at_epoch(max(history.passes - 1, 0) if epoch is None else epoch):
            iterator = current.start() if saved is None else self._resume(current, history, saved)
            self._open.append(current)
            try:
                if is_new and current.workers and current.method == "replay":
                    yield from self._probe(current, iterator)
                if not isinstance(current.loader, DataLoader | Sequence):
                    yield from self._watch_for_loaders(current, iterator)
                    return
                for batch in iterator:
                    current.batches += 1
                    yield batch
            finally:
                self._close(current, outermost, epoch)

    def end_epoch(self) -> None:
        if self._saved_random is not None and not self._resharded:
            random_state.restore(self._saved_random)
        self._finished, self._next, self._open, self._pending, self._saved_random = [], 0, [], [], None

    def state_dict(self) -> dict[str, Any]:
        with random_state.preserved():
            passes = [current.state_dict() for current in self._open] + self._pending
            loaders = {place: history.state_dict() for place, history in self._histories.items()}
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
            histories = {place: LoaderHistory(saved) for place, saved in state["loaders"].items()}
            finished, pending, random = list(state["finished"]), list(state["open"]), state["random"]
        except (AttributeError, KeyError, TypeError) as error:
            raise MismatchError(
                f"The stored data position cannot be read: {error!r}. Load only the weights with load_all_state=False."
            ) from error
        self._histories, self._finished, self._pending, self._saved_random = histories, finished, pending, random
        self._next, self._open = 0, []
        self._resharded = resharded or bool(state.get("resharded"))

    def _place(self, current: Pass, epoch: int | None) -> str:
        """Name the loader by where the loop uses it, which is all that stays the same over a restart."""
        if epoch is not None and not self._open:
            return f"pass {self._next}"
        dataset = getattr(current.loader, "dataset", None)
        return f"depth {len(self._open)}, {type(dataset).__name__} of {length_of(dataset)}"

    def _holders_in_use(self) -> set[int]:
        return {id(source.holder) for history in self._histories.values() for source in history.sources.values()}

    def _pass_by(self, current: Pass, history: LoaderHistory) -> None:
        if not self._resharded:
            history.rejoin(current.sources)
            # Not the state at the save: the user's code after this pass runs again, and must draw the same.
            random_state.restore(self._finished[self._next])
        self._next += 1

    def _resume(self, current: Pass, history: LoaderHistory, saved: Mapping[str, Any]) -> Iterator[Any]:
        saved_random, self._saved_random = self._saved_random, None
        if self._resharded:
            history.begin_pass(current.sources, self._holders_in_use())
            history.passes -= 1
            return current.resume_resharded(saved)
        with random_state.preserved(), self._around_replay():
            iterator = current.resume(saved)
        # A loader of another library has set its own parts, and may already be using them.
        history.rejoin({} if isinstance(current, StatefulPass) else current.sources)
        history.sources = current.sources
        if saved_random is not None:
            random_state.restore(saved_random)
        return iterator

    def _probe(self, current: Pass, iterator: Iterator[Any]) -> Iterator[Any]:
        """Yield two batches, and see whether the sampler still draws from the global state after the first."""
        for number in range(2):
            before = carried.fingerprint(random_state.capture())
            for batch in islice(iterator, 1):
                if number and carried.fingerprint(random_state.capture()) != before:
                    reason = "its sampler draws from the global random state while the workers read ahead"
                    self._warn(current, [f"{reason}. Give the sampler a generator, or use trainhooks.ResumableLoader"])
                current.batches += 1
                yield batch

    def _watch_for_loaders(self, current: Pass, iterator: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches, and see whether a DataLoader within the iterable begins a pass after the first."""
        with loader_starts.counted() as counter:
            for batch in iterator:
                if counter.starts and current.batches and current.method == "replay":
                    self._warn(current, [_RESTARTS])
                current.batches += 1
                yield batch
                counter.starts = 0

    def _close(self, current: Pass, outermost: bool, epoch: int | None) -> None:
        if current not in self._open:
            return
        self._open.remove(current)
        if outermost:
            self._pending = []
            if epoch is not None:
                self._finished.append(random_state.capture())
                self._next += 1

    def _warn(self, current: Pass, reasons: list[str]) -> None:
        if fresh := [reason for reason in reasons if reason not in self._warned]:
            self._warned.update(fresh)
            name = type(current.loader).__name__
            logger.warning("A resume with this %s may not be exact: %s.", name, ". Also, ".join(fresh))
