"""One pass over a loader: what to record of it, and how to get back to the same batch."""

import copy
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

from trainhooks.compat import stateful_loader
from trainhooks.data import carried, random_state
from trainhooks.data.resumable import ResumableLoader, WorkerStart, length_of
from trainhooks.errors import MismatchError

logger = logging.getLogger(__name__)

_USE_OURS = "Use trainhooks.ResumableLoader"
_WAY_OUT = "Undo the change, or resume from a checkpoint at an epoch's end."


class Pass:
    """A pass over any iterable. It gets back by making the same iterator again and discarding the finished batches."""

    method = "replay"

    def __init__(self, iterable: Iterable[Any], loader: Any) -> None:
        self.iterable = iterable
        self.loader = loader
        self.batches = 0
        self.workers: int = getattr(loader, "num_workers", 0)
        self.sources = self._find_sources()
        self._start: dict[str, Any] = {}
        self._sampler = carried.distributed_sampler(loader)

    def caveats(self) -> Iterator[str]:
        """Yield each reason why a resume would not be exact, with its remedy."""
        if self.workers and getattr(self.loader, "persistent_workers", False):
            yield f"persistent workers keep random state that cannot be saved. {_USE_OURS}, or persistent_workers=False"
        if self.workers and not getattr(self.loader, "in_order", True):
            yield "with in_order=False the order of its batches depends on timing. Leave that argument out"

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
        self._start = {"random": random_state.capture(), "sources": carried.read(self.sources)}
        if self._sampler is not None:
            self._start["sampler_epoch"] = self._sampler.epoch
        return self._iterator()

    def resume(self, state: Mapping[str, Any]) -> Iterator[Any]:
        """Return an iterator at the saved batch. The caller repairs the global random state afterwards."""
        if state["method"] != self.method:
            raise MismatchError(
                f"The checkpoint was saved within a pass over a {state['loader']}, whose position a "
                f"{type(self.loader).__name__} cannot take over. {_WAY_OUT}"
            )
        self._start, self.batches = state["start"], state["batches"]
        random_state.restore(self._start["random"])
        carried.write(self.sources, self._start["sources"])
        if self._sampler is not None and "sampler_epoch" in self._start:
            self._sampler.set_epoch(self._start["sampler_epoch"])
        return self._seek(state)

    def resume_resharded(self, state: Mapping[str, Any]) -> Iterator[Any]:
        logger.warning(
            "The number of ranks has changed, so the pass over this %s starts again, and the data of its first %d "
            "batches is seen twice. %s to carry on instead.",
            type(self.loader).__name__,
            state["batches"],
            _USE_OURS,
        )
        return self.start()

    def state_dict(self) -> dict[str, Any]:
        return {
            "method": self.method,
            "loader": type(self.loader).__name__,
            "batches": self.batches,
            "length": length_of(self.loader),
            "workers": self.workers,
            "start": self._start,
        }

    def _find_sources(self) -> dict[str, carried.Source]:
        return carried.generators(self.loader) | carried.counters(self.loader)

    def _iterator(self) -> Iterator[Any]:
        stateful_loader.drop_early_iterator(self.loader)
        return iter(self.iterable)

    def _seek(self, state: Mapping[str, Any]) -> Iterator[Any]:
        length = length_of(self.loader)
        # An iterable data set's length is only an estimate, so the skipping has the last word.
        iterator = self._iterator()
        if (found := self._skip(iterator, state)) < self.batches:
            raise MismatchError(
                f"The checkpoint was saved after batch {self.batches}, but this {type(self.loader).__name__} ends "
                f"after {found}: the data or the batch size has changed. {_WAY_OUT}"
            )
        if length != state["length"]:
            logger.warning(
                "The loader had %s batches at the save and has %s now, so the rest of this pass may skip or repeat "
                "samples. %s",
                state["length"],
                length,
                _WAY_OUT,
            )
        return iterator

    def _skip(self, iterator: Iterator[Any], state: Mapping[str, Any]) -> int:
        return sum(1 for _ in islice(iterator, self.batches))


class PreparedPass(Pass):
    """A pass over a loader from `accelerator.prepare`, which loads each batch one step before it yields it."""

    _before_fetch: dict[str, Any] | None = None

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        if isinstance(getattr(self.loader, "worker_init_fn", None), WorkerStart):
            logger.warning(
                "accelerator.prepare has replaced a ResumableLoader with an ordinary loader, which ignores its seed "
                "and cannot seek. Leave it out of prepare: it shards by itself."
            )

    def start(self) -> Iterator[Any]:
        return self._watched(super().start())

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._before_fetch is not None:
            state["before_fetch"] = random_state.from_native(self._before_fetch)
        return state

    def _seek(self, state: Mapping[str, Any]) -> Iterator[Any]:
        return self._watched(super()._seek(state))

    def _skip(self, iterator: Iterator[Any], state: Mapping[str, Any]) -> int:
        found = sum(1 for _ in islice(iterator, self.batches - 1))
        # Taking the last finished batch loads the first new one, which must be augmented as it was.
        random_state.restore(state.get("before_fetch", {}))
        return found + sum(1 for _ in islice(iterator, 1))

    def _watched(self, iterator: Iterator[Any]) -> Iterator[Any]:
        if self.workers:
            yield from iterator
            return
        self._before_fetch = random_state.capture_native()
        for batch in iterator:
            yield batch
            self._before_fetch = random_state.capture_native()


class StatefulPass(Pass):
    """A pass over a loader that seeks by its own `state_dict`, such as torchdata's StatefulDataLoader."""

    method = "state_dict"
    _ended: frozenset[int] = frozenset()

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        if self.workers:
            yield (
                "its workers' global random state is not saved, which matters if the data set draws from it. "
                "Draw from a generator that the data set keeps in its state_dict, or use num_workers=0"
            )

    def state_dict(self) -> dict[str, Any]:
        position = copy.deepcopy(self.loader.state_dict())
        ended = stateful_loader.ended_in(position) if carried.comes_from(self.loader, "torchdata") else set()
        return {**super().state_dict(), "position": position, "ended_workers": sorted(ended | self._ended)}

    def _find_sources(self) -> dict[str, carried.Source]:
        found = super()._find_sources()
        if not carried.comes_from(self.loader, "torchdata"):
            return {**found, "state": carried.stateful(self.loader)}
        # Between passes only its parts are restored: given a finished state, the loader makes two iterators, and
        # so draws twice from the global generator.
        links = carried.SAMPLER_LINKS if self.workers else (*carried.SAMPLER_LINKS, "dataset")
        for prefix, part in carried.parts(self.loader, links):
            if prefix and carried.is_stateful(part):
                found[f"{prefix}state"] = carried.stateful(part)
        return found

    def _seek(self, state: Mapping[str, Any]) -> Iterator[Any]:
        length = length_of(self.loader)
        if length is not None and length != state["length"] and length < self.batches:
            raise MismatchError(
                f"The checkpoint was saved after batch {self.batches}, but this loader has only {length}. {_WAY_OUT}"
            )
        if state["workers"] != self.workers:
            raise MismatchError(
                f"The loader's position was saved with num_workers={state['workers']} and does not fit "
                f"num_workers={self.workers}. {_WAY_OUT}"
            )
        self.loader.load_state_dict(copy.deepcopy(state["position"]))
        self._ended = frozenset(state["ended_workers"])
        with stateful_loader.kept_ended(self.loader, self._ended):
            return iter(self.iterable)


class ResumablePass(Pass):
    """A pass over a ResumableLoader."""

    method = "resumable"

    def caveats(self) -> Iterator[str]:
        return iter(())

    @contextmanager
    def at_epoch(self, epoch: int) -> Iterator[None]:
        self.loader.set_epoch(epoch)
        yield

    def start(self) -> Iterator[Any]:
        self._start = {"random": {}, "sources": {}}
        return iter(self.iterable)

    def resume_resharded(self, state: Mapping[str, Any]) -> Iterator[Any]:
        # With shard=False the user cuts the shards, and rank 0's position says nothing about the new ones.
        if state["method"] == self.method and (self.loader.shard or self._sampler is not None):
            return self.resume(state)
        return super().resume_resharded(state)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "position": self.loader.state_dict()}

    def _find_sources(self) -> dict[str, carried.Source]:
        seed = carried.attribute(self.loader, "seed", automatic=self.loader.seed_is_automatic)
        return {**carried.generators(self.loader), "seed": seed}

    def _seek(self, state: Mapping[str, Any]) -> Iterator[Any]:
        self.loader.load_state_dict(state["position"])
        return iter(self.iterable)


def pass_over(iterable: Iterable[Any]) -> Pass:
    """Choose the kind of pass that suits a loader, looking through a progress bar."""
    loader = getattr(iterable, "iterable", iterable) if carried.comes_from(iterable, "tqdm") else iterable
    if carried.comes_from(loader, "accelerate"):
        return PreparedPass(iterable, loader)
    if isinstance(loader, ResumableLoader):
        return ResumablePass(iterable, loader)
    return (StatefulPass if carried.is_stateful(loader) else Pass)(iterable, loader)
