"""Step an optimizer's schedulers from their start to a stored position, as the job would have."""

from __future__ import annotations

import heapq
import warnings
from collections.abc import Callable, Iterator, Sequence

from trainhooks.data import random_state
from trainhooks.formats.manifest import Progress


def replay(steppers: Sequence[tuple[Callable[[], object], int]], progress: Progress) -> None:
    """Call each function its number of times. Several take turns, as each builds on the rate that the last one left."""

    def moments(index: int, count: int) -> Iterator[tuple[float, int, int]]:
        # One that steps once an epoch did so last at the start of the open one.
        by_epoch = count == progress.epoch and progress.batch < progress.step
        span = 1 - progress.batch / progress.step if by_epoch else 1
        return ((round(span * done / count, 12), -count, index) for done in range(1, count + 1))

    before = random_state.capture()
    # Schedulers warn when no optimizer step lies between two of theirs.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        for _, _, index in heapq.merge(*(moments(index, count) for index, (_, count) in enumerate(steppers))):
            steppers[index][0]()
    random_state.restore(before)
