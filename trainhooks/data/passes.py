"""One pass over a loader: what to record of it, and how to get back to the same batch."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice, takewhile
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from trainhooks.compat import loader_starts, stateful_loader
from trainhooks.data import carried, pipeline, random_state, replay
from trainhooks.data.changes import Changes, Readings
from trainhooks.data.resumable import length_of
from trainhooks.errors import MismatchError

logger = logging.getLogger(__name__)

WAY_OUT = "Undo the change, or resume from a checkpoint at an epoch's end."
_USE_OURS = "Use trainhooks.ResumableLoader"
_RESTARTS = (
    "it has started a DataLoader again, or a second one, whose shuffle cannot be repeated. "
    "Wrap the other way round, as in `while True: yield from run.batches(loader)`"
)
_SAMPLER_DRAWS = (
    "its sampler draws from the global random state while the workers read ahead. "
    "Give the sampler a generator, or use trainhooks.ResumableLoader"
)
_DIFFERS = (
    "the last finished batch came out differently when it was loaded again. Give a shuffle buffer a seeded generator "
    "of its own, and shuffle a fresh copy of the data in each epoch"
)


class Pass:
    """A pass over any iterable. It gets back by making the same iterator again and discarding the finished batches."""

    method = "replay"
    # Whether a resume jumps to the position, past anything in the pipeline that could not be stored.
    seeks_unchecked = False

    def __init__(
        self,
        iterable: Iterable[Any],
        loader: Any,
        tracked: Changes,
        replaying: replay.Replay,
        report: Callable[[str], None],
    ) -> None:
        self.iterable = iterable
        self.loader = loader
        self.changes = tracked
        self.report = report
        self.batches = 0
        self.is_lasting = False
        self.workers: int = getattr(loader, "num_workers", 0)
        self.parts = pipeline.all_parts(loader)
        self.sources = self._find_sources()
        # The state dicts that were loaded for this pass. A holder may not show one until it is iterated.
        self.loaded: dict[str, Any] = {}
        self._replay = replaying
        self._start: dict[str, Any] = {}
        self._attributes_at_start: Readings = {}
        self._fetches: list[replay.Fetch | Mapping[str, Any]] = []
        self._sampler = pipeline.distributed_sampler(loader)

    def caveats(self) -> Iterator[str]:
        """Yield each reason why a resume would not be exact, with its remedy."""
        if self.workers and getattr(self.loader, "persistent_workers", False):
            yield f"persistent workers keep random state that cannot be saved. {_USE_OURS}, or persistent_workers=False"
        if self.workers and not getattr(self.loader, "in_order", True):
            yield "with in_order=False the order of its batches depends on timing. Leave that argument out"

    def make_lasting(self) -> None:
        """The pass belongs to no epoch. So only the user sets a DistributedSampler's, and may do so within the pass."""
        self.is_lasting = True
        if self._sampler is not None:
            self.sources["distributed_sampler.epoch"], self._sampler = carried.attribute(self._sampler, "epoch"), None

    @contextmanager
    def at_epoch(self, epoch: int) -> Iterator[None]:
        """Have a DistributedSampler shuffle for this epoch, unless the user does."""
        if self._sampler is None or self._sampler.epoch != 0:
            yield
            return
        self._sampler.set_epoch(epoch)
        try:
            yield
        finally:
            # Back to 0, which is how the next pass knows that the user has not set it.
            self._sampler.set_epoch(0)

    def start(self) -> Iterator[Any]:
        self._start = {"random": random_state.capture(), "sources": carried.read(self.sources) | self.loaded}
        if self._sampler is not None:
            self._start["sampler_epoch"] = self._sampler.epoch
        self._attributes_at_start = self.changes.latest
        return self._iterator()

    def note_first_fetch(self) -> None:
        """Most samplers shuffle only when they are asked for a batch, which may be well after the pass began."""
        if not self.batches:
            sources = carried.read(self._plain_sources())
            self._start["first_fetch"] = {"random": random_state.capture(), "sources": sources}

    def watch(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """Yield the batches, keeping what a resume needs of them and reporting what would spoil one."""
        if not isinstance(self.loader, DataLoader | Sequence):
            iterator = self._noticing_loaders(iterator)
        elif self.workers and not self.batches:
            iterator = self._noticing_draws(iterator)
        return self._keeping_the_last(iterator) if self._replay_may_differ() else iterator

    def resume(self, state: Mapping[str, Any]) -> Iterator[Any]:
        """Return an iterator at the saved batch. The caller repairs the global random state afterwards."""
        if state["method"] != self.method:
            raise MismatchError(
                f"The checkpoint was saved within a pass over a {state['loader']}, whose position a "
                f"{type(self.loader).__name__} cannot take over. {WAY_OUT}"
            )
        self._start, self.batches = state["start"], state["batches"]
        self.rewind()
        self._attributes_at_start = self.changes.read()
        return self._seek(state)

    def catch_up(
        self, iterator: Iterator[Any], sources: Mapping[str, Any], attributes: Mapping[str, Any]
    ) -> Iterator[Any]:
        """Set the pipeline's state as it was at the save, which the user's own code may have had a part in."""
        carried.write(self.sources, sources)
        self.changes.write(attributes)
        return iterator

    def resume_resharded(self, state: Mapping[str, Any]) -> Iterator[Any]:
        logger.warning(
            "The number of ranks has changed, so the pass over this %s starts again, and the data of its first %d "
            "batches is seen twice. %s to carry on instead.",
            type(self.loader).__name__,
            state["batches"],
            _USE_OURS,
        )
        self.changes.write(state["start"].get("attributes", {}))
        self.changes.read()
        return self.start()

    def state_dict(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "loader": type(self.loader).__name__,
            "batches": self.batches,
            "lasting": self.is_lasting,
            "length": length_of(self.loader),
            "workers": self.workers,
            "start": {**self._start, "attributes": self.changes.stored(self._attributes_at_start)},
            "fetches": [replay.stored(fetch) for fetch in self._fetches],
        }

    def _find_sources(self) -> dict[str, carried.Source]:
        return carried.generators(self.parts) | carried.counters(self.loader)

    def rewind(self) -> None:
        """Set everything as it was when the pass began."""
        random_state.restore(self._start["random"])
        carried.write(self.sources, self._start["sources"])
        self.changes.write(self._start.get("attributes", {}))
        carried.write_if_dropped(self.sources, self._start["sources"])
        if self._sampler is not None and "sampler_epoch" in self._start:
            self._sampler.set_epoch(self._start["sampler_epoch"])

    def _replay_may_differ(self) -> bool:
        is_stream = isinstance(getattr(self.loader, "dataset", self.loader), IterableDataset)
        return is_stream or self.changes.replaces_data

    def _keeping_the_last(self, iterator: Iterator[Any]) -> Iterator[Any]:
        for batch, fetch in replay.fetches(iterator, workers=self.workers):
            self._fetches = [fetch]
            yield batch

    def _noticing_loaders(self, iterator: Iterator[Any]) -> Iterator[Any]:
        with loader_starts.counted() as counter:
            for batch in iterator:
                if counter.starts and self.batches:
                    self.report(_RESTARTS)
                yield batch
                counter.starts = 0

    def _noticing_draws(self, iterator: Iterator[Any]) -> Iterator[Any]:
        """See whether the sampler still draws from the global random state after the first batch."""
        yield from islice(iterator, 1)
        before = carried.fingerprint(random_state.capture())
        for batch in islice(iterator, 1):
            if carried.fingerprint(random_state.capture()) != before:
                self.report(_SAMPLER_DRAWS)
            yield batch
        yield from iterator

    def _gives(self, iterator: Iterator[Any], fetches: Sequence[Mapping[str, Any]]) -> bool:
        """Tell whether the next batches are those of the stored fetches."""
        return sum(takewhile(bool, self._replay.matches(iterator, fetches))) == len(fetches)

    def _iterator(self) -> Iterator[Any]:
        stateful_loader.drop_early_iterator(self.loader)
        return iter(self.iterable)

    def _iterator_to_replay(self) -> Iterator[Any]:
        iterator = self._iterator()
        if "first_fetch" in self._start:
            random_state.restore(self._start["first_fetch"]["random"])
            carried.write(self.sources, self._start["first_fetch"]["sources"])
        return iterator

    def _plain_sources(self) -> dict[str, carried.Source]:
        return {name: source for name, source in self.sources.items() if not source.is_state_dict}

    def _seek(self, state: Mapping[str, Any]) -> Iterator[Any]:
        length = length_of(self.loader)
        # An iterable data set's length is only an estimate, so the skipping has the last word.
        iterator = self._iterator_to_replay()
        if self.batches and (found := self._skip(iterator, state)) < self.batches:
            raise MismatchError(
                f"The checkpoint was saved after batch {self.batches}, but this {type(self.loader).__name__} ends "
                f"after {found}: the data or the batch size has changed. {WAY_OUT}"
            )
        if length != state["length"]:
            logger.warning(
                "The loader had %s batches at the save and has %s now, so the rest of this pass may skip or repeat "
                "samples. %s",
                state["length"],
                length,
                WAY_OUT,
            )
        return iterator

    def _skip(self, iterator: Iterator[Any], state: Mapping[str, Any]) -> int:
        last = state.get("fetches", [])
        found = self._replay.skip(iterator, self.batches - len(last))
        for is_same in self._replay.matches(iterator, last):
            found += 1
            if not is_same:
                self.report(_DIFFERS)
        self._fetches = list(last)
        return found
