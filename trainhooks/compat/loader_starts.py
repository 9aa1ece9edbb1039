"""Count the passes that DataLoaders begin, wherever those loaders are hidden.

A generator or an `itertools.chain` does not show what it wraps, and torch has no hook for the start of a pass. So the
two methods of torch's iterator that begin one are wrapped, for as long as somebody counts.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter

# `_reset` is how a loader with persistent workers begins its later passes.
_METHODS = ("__init__", "_reset")


@dataclass(eq=False)
class Counter:
    """Grows by one or more with each pass that begins."""

    starts: int = 0


_counters: list[Counter] = []
_originals: dict[str, Callable[..., None]] = {}


@contextmanager
def counted() -> Iterator[Counter]:
    """Count within the block. Blocks may end in any order, as those of zipped loaders do."""
    if not _counters:
        for name in _METHODS:
            _originals[name] = getattr(_BaseDataLoaderIter, name)
            setattr(_BaseDataLoaderIter, name, _counting(_originals[name]))
    counter = Counter()
    _counters.append(counter)
    try:
        yield counter
    finally:
        _counters.remove(counter)
        if not _counters:
            for name, method in _originals.items():
                setattr(_BaseDataLoaderIter, name, method)


def note_start() -> None:
    """For a loader that begins a pass without torch's iterator."""
    for counter in _counters:
        counter.starts += 1


def _counting(method: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(method)
    def count_and_call(*args: Any, **kwargs: Any) -> None:
        note_start()
        method(*args, **kwargs)

    return count_and_call
