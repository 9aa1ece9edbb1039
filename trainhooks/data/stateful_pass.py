"""A pass over a loader with a `state_dict`, which is trusted only as far as it can be checked.

Such a state often leaves something out, such as a shuffle buffer. So the pass takes the state every few batches as a
mark, and keeps a sample of each batch since. A resume seeks to a mark and loads those batches again. If they are the
same, the loader is where it was. If not, the whole pass is replayed.
"""

import copy
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from torch.utils.data import IterableDataset

from trainhooks.compat import stateful_loader
from trainhooks.data import carried, pipeline, random_state, replay
from trainhooks.data.changes import Readings
from trainhooks.data.passes import WAY_OUT, Pass
from trainhooks.data.resumable import length_of
from trainhooks.data.worker_draws import WorkerDraws
from trainhooks.errors import MismatchError, TrainhooksError

logger = logging.getLogger(__name__)

# The number of batches between two marks, which is also the least that a check compares. A large state takes long to
# copy, and is marked less often.
_LEAST_SPACING, _MOST_SPACING = 8, 64
_VALUES_PER_BATCH = 200

_UNCHECKED = (
    "it went back by its own state_dict, but that could not be checked: neither seeking nor a replay is known to give "
    "the batches from before the save. Seed all that it draws from, and leave it unchanged within a pass"
)


@dataclass(frozen=True)
class _Mark:
    batches: int
    place: dict[str, Any]
    sources: dict[str, Any]
    attributes: Readings


class StatefulPass(Pass):
    """A pass over torchdata's StatefulDataLoader, or any other loader with `state_dict` and `load_state_dict`."""

    method = "state_dict"

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._marks: list[_Mark | Mapping[str, Any]] = []
        self._next_mark = 1
        self._first: list[replay.Fetch | Mapping[str, Any]] = []
        self._ended: frozenset[int] = frozenset()
        self._draws: WorkerDraws | None = None
        self._drew_before = self._is_checked = False
        self.seeks_unchecked = self._seeks_by_index()

    def state_dict(self) -> dict[str, Any]:
        return {
            **super().state_dict(),
            **self._place(),
            "marks": [self._stored(mark) for mark in self._marks],
            "next_mark": self._next_mark,
            "first": [replay.stored(fetch) for fetch in self._first],
            "workers_draw": self._drew_before or (self._draws is not None and self._draws.seen),
        }

    def watch(self, iterator: Iterator[Any]) -> Iterator[Any]:
        if self.seeks_unchecked:
            yield from iterator
            return
        for batch, fetch in replay.fetches(iterator, workers=self.workers):
            if not self.batches:
                self._first = [fetch]
            elif self._marks:
                self._fetches.append(fetch)
            yield batch
            if self.batches >= self._next_mark:
                self._mark()

    def catch_up(
        self, iterator: Iterator[Any], sources: Mapping[str, Any], attributes: Mapping[str, Any]
    ) -> Iterator[Any]:
        # The loader has set its stateful parts itself, and is using them.
        carried.write(self._plain_sources(), sources)
        self.changes.write(attributes if self._is_checked else {"values": attributes.get("values", {})})
        return iterator

    def _find_sources(self) -> dict[str, carried.Source]:
        found = super()._find_sources()
        if not self._is_torchdata():
            return {**found, "state": carried.stateful(self.loader)}
        # Between passes only its parts are restored: given a finished state, the loader makes two iterators, and
        # so draws twice from the global generator.
        links = pipeline.SAMPLER_LINKS if self.workers else (*pipeline.SAMPLER_LINKS, "dataset")
        for prefix, part in pipeline.parts(self.loader, links):
            if prefix and pipeline.is_stateful(part):
                found[f"{prefix}state"] = carried.stateful(part)
        return found

    def _is_torchdata(self) -> bool:
        return pipeline.comes_from(self.loader, "torchdata.stateful_dataloader")

    def _seeks_by_index(self) -> bool:
        """Tell whether the position is no more than a count of the indices from one of torch's own samplers."""
        if not self._is_torchdata() or self.workers or self.loader.batch_sampler is None:
            return False
        return (
            not isinstance(self.loader.dataset, IterableDataset)
            and len(self._plain_sources()) == len(self.sources)
            and all(
                pipeline.package_of(part) in ("torch", "torchdata")
                for _, part in pipeline.parts(self.loader, pipeline.SAMPLER_LINKS)
            )
        )

    def _place(self) -> dict[str, Any]:
        position = copy.deepcopy(self.loader.state_dict())
        ended = stateful_loader.ended_in(position) if self._is_torchdata() else set()
        return {"position": position, "ended_workers": sorted(ended | self._ended)}

    def _mark(self) -> None:
        """Take a mark, and drop what came before the last one."""
        with random_state.preserved():
            place = self._place()
        attributes = self.changes.read()
        if self._marks:
            del self._fetches[: _batches_of(self._marks[-1]) - _batches_of(self._marks[0])]
        self._marks = [*self._marks[-1:], _Mark(self.batches, place, carried.read(self._plain_sources()), attributes)]
        spacing = (_size(place) + 10 * len(attributes)) // _VALUES_PER_BATCH
        self._next_mark = self.batches + min(max(spacing, _LEAST_SPACING), _MOST_SPACING)

    def _stored(self, mark: _Mark | Mapping[str, Any]) -> Mapping[str, Any]:
        if not isinstance(mark, _Mark):
            return mark
        # An attribute that was None may be where the loader puts a loaded state until it needs it.
        changed = self.changes.stored({path: item for path, item in mark.attributes.items() if item.value is not None})
        return {"batches": mark.batches, **mark.place, "sources": mark.sources, "attributes": changed}

    def _iterator(self) -> Iterator[Any]:
        self._draws = WorkerDraws(self.loader) if self.workers and self._is_torchdata() else None
        with (
            self._draws.watching(self.loader) if self._draws else nullcontext(),
            stateful_loader.kept_ended(self.loader, self._ended),
        ):
            return super()._iterator()

    def _seek(self, state: Mapping[str, Any]) -> Iterator[Any]:
        if not self.batches:
            return self._iterator()
        self._check_fit(state)
        if self.seeks_unchecked:
            return self._load(state)
        self._marks, self._first = list(state.get("marks", ())), list(state.get("first", ()))
        self._fetches, self._drew_before = list(state.get("fetches", ())), state.get("workers_draw", False)
        untouched = self.changes.read()
        ways = [self._from_mark, self._from_start]
        if self._drew_before or self.batches <= 2 * _LEAST_SPACING:
            # A replay is the only exact way for workers that draw, and early in a pass it costs no more.
            ways = [self._from_start] if self._drew_before else ways[::-1]
        for way in ways:
            if (iterator := way(state)) is not None:
                self._is_checked, self._next_mark = True, state["next_mark"]
                return iterator
            self._ended = frozenset()
            self.changes.undo(untouched)
            self.rewind()
        self.report(_UNCHECKED)
        self._marks, self._fetches = [], []
        return self._load(state)

    def rewind(self) -> None:
        if self._is_torchdata():
            stateful_loader.forget_position(self.loader)
        super().rewind()

    def _from_mark(self, state: Mapping[str, Any]) -> Iterator[Any] | None:
        if not state.get("marks") or not all(fetch["digest"] for fetch in state["fetches"]):
            return None
        mark = state["marks"][0]
        try:
            iterator = self._load(mark)
            if not self.workers:
                carried.write(self._plain_sources(), mark["sources"])
                self.changes.write(mark["attributes"])
            return iterator if self._gives(iterator, state["fetches"]) else None
        except TrainhooksError:
            raise
        except Exception as error:
            # An error that has nothing to do with the state comes again in the replay.
            logger.info("This %s failed on its own state: %r.", type(self.loader).__name__, error)
            return None

    def _from_start(self, state: Mapping[str, Any]) -> Iterator[Any] | None:
        if not state.get("first"):
            return None
        iterator = self._iterator_to_replay()
        # The first batch shows a hopeless replay before it has taken hours.
        if not self._gives(iterator, state["first"]):
            return None
        if (between := self.batches - 1 - len(state["fetches"])) > 0:
            logger.info(
                "The state of this %s does not hold all that its batches depend on, so its %d finished batches are "
                "loaded again.",
                type(self.loader).__name__,
                self.batches,
            )
            self._replay.skip(iterator, between)
        return iterator if self._gives(iterator, state["fetches"]) else None

    def _load(self, place: Mapping[str, Any]) -> Iterator[Any]:
        self.loader.load_state_dict(copy.deepcopy(place["position"]))
        self._ended = frozenset(place["ended_workers"])
        return self._iterator()

    def _check_fit(self, state: Mapping[str, Any]) -> None:
        length = length_of(self.loader)
        if length is not None and length != state["length"] and length < self.batches:
            raise MismatchError(
                f"The checkpoint was saved after batch {self.batches}, but this loader has only {length}. {WAY_OUT}"
            )
        if state["workers"] != self.workers:
            raise MismatchError(
                f"The loader's position was saved with num_workers={state['workers']} and does not fit "
                f"num_workers={self.workers}. {WAY_OUT}"
            )


def _batches_of(mark: _Mark | Mapping[str, Any]) -> int:
    return mark.batches if isinstance(mark, _Mark) else int(mark["batches"])


def _size(state: Any) -> int:
    """Estimate the work of copying a state, in values."""
    if isinstance(state, Mapping):
        return sum(map(_size, state.values()))
    if isinstance(state, list | tuple | deque):
        return len(state) * _size(state[0]) if len(state) > _MOST_SPACING else sum(map(_size, state))
    return 1 + int(getattr(state, "nbytes", 0)) // 4096
