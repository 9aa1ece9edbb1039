"""Load and discard the finished batches of a pass, showing progress and letting the run stop meanwhile."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainhooks.data import batch_sample, random_state

logger = logging.getLogger(__name__)

SECONDS_BETWEEN_REPORTS = 10.0


@dataclass(frozen=True)
class Fetch:
    """What is kept of one batch, to load it again under the same conditions and to recognise it."""

    # The global random state before it was loaded, as the libraries give it. Workers do not use that state.
    random: Mapping[str, Any]
    sample: list[Any]

    def state_dict(self) -> dict[str, Any]:
        return {"random": random_state.from_native(self.random), "digest": batch_sample.digest(self.sample)}


class Replay:
    """Discards batches. `after_batch` is called after each, and may raise to end the job."""

    def __init__(self, after_batch: Callable[[], None]) -> None:
        self._after_batch = after_batch

    def skip(self, iterator: Iterator[Any], count: int) -> int:
        """Discard up to `count` batches, and return how many there were."""
        began = reported = time.monotonic()
        for done in range(count):
            if next(iterator, _END) is _END:
                return done
            self._after_batch()
            if (now := time.monotonic()) - reported >= SECONDS_BETWEEN_REPORTS:
                reported, left = now, (now - began) / (done + 1) * (count - done - 1)
                logger.info(
                    "Resuming: loaded %d of %d finished batches again, about %.0f s left.", done + 1, count, left
                )
        return count

    def matches(self, iterator: Iterator[Any], fetches: Sequence[Mapping[str, Any]]) -> Iterator[bool]:
        """Discard a batch for each stored fetch, and yield whether it is the same. Ends early if the iterator does."""
        for fetch in fetches:
            random_state.restore(fetch["random"])
            if (batch := next(iterator, _END)) is _END:
                return
            self._after_batch()
            yield batch_sample.digest(batch_sample.take(batch)) == fetch["digest"]


def fetches(iterator: Iterator[Any], *, workers: int) -> Iterator[tuple[Any, Fetch]]:
    """Yield each batch with what is kept of it."""
    while True:
        random = {} if workers else random_state.capture_native()
        if (batch := next(iterator, _END)) is _END:
            return
        yield batch, Fetch(random, batch_sample.take(batch))


def stored(fetch: Fetch | Mapping[str, Any]) -> Mapping[str, Any]:
    return fetch.state_dict() if isinstance(fetch, Fetch) else fetch


_END = object()
