"""A run's checkpoints in a list that remembers what each save asks of them all, since there may be thousands."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from itertools import islice
from operator import attrgetter
from typing import Any, TypeVar

from trainhooks.folder.catalogue import Checkpoint, Record, age_order
from trainhooks.formats.manifest import Ranking

T = TypeVar("T")


class Standings(tuple[Checkpoint, ...]):
    """Checkpoints, oldest first."""

    @cached_property
    def contenders(self) -> dict[Ranking, list[int]]:
        """For a ranking that has been worked out, places in rising order outside of which nothing ranks."""
        return {}


class Roster(list[Record]):
    """Records, oldest first. It is never changed in place: the functions below make the next from it.

    The training thread and the writer may both add to what it remembers, so they go over copies of that.
    """

    @cached_property
    def checkpoints(self) -> Standings:
        return Standings(map(attrgetter("checkpoint"), self))

    @cached_property
    def columns(self) -> dict[str, list[Any]]:
        return {}

    @cached_property
    def tallies(self) -> dict[str, dict[Any, int]]:
        return {}


def checkpoints_of(records: Sequence[Record]) -> Standings:
    return _roster(records).checkpoints


def column(records: Sequence[Record], attribute: str) -> Sequence[Any]:
    """This attribute of each record. Its name may have dots."""
    columns = _roster(records).columns
    if attribute not in columns:
        columns[attribute] = list(map(attrgetter(attribute), records))
    return columns[attribute]


def tally(records: Sequence[Record], attribute: str) -> Mapping[Any, int]:
    """How many records have each value of this attribute."""
    tallies = _roster(records).tallies
    if attribute not in tallies:
        tallies[attribute] = dict(Counter(map(attrgetter(attribute), records)))
    return tallies[attribute]


def with_added(records: Sequence[Record], record: Record) -> Roster:
    """The new record takes the place of any with its path."""
    old = _roster(records)
    if record.stem in tally(old, "stem"):
        old = without(old, [record.path])
    if old and age_order(record) <= age_order(old[-1]):
        return Roster(sorted([*old, record], key=age_order))
    new = Roster(old)
    new.append(record)
    new.columns = {name: [*values, attrgetter(name)(record)] for name, values in old.columns.copy().items()}
    new.tallies = _recounted(old, [record], 1)
    new.checkpoints = Standings((*old.checkpoints, record.checkpoint))
    new.checkpoints.contenders = {key: [*places, len(old)] for key, places in old.checkpoints.contenders.copy().items()}
    return new


def without(records: Sequence[Record], paths: Collection[str]) -> Roster:
    old = _roster(records)
    # The search ends with the last of them, and those that go are mostly the oldest.
    if not (gone := list(islice((at for at, record in enumerate(old) if record.path in paths), len(paths)))):
        return old
    new = Roster(_without_places(old, gone))
    new.columns = {name: _without_places(values, gone) for name, values in old.columns.copy().items()}
    new.tallies = _recounted(old, [old[at] for at in gone], -1)
    new.checkpoints = Standings(_without_places(old.checkpoints, gone))
    new.checkpoints.contenders = {
        key: [at - bisect.bisect(gone, at) for at in places]
        for key, places in old.checkpoints.contenders.copy().items()
        if set(places).isdisjoint(gone)
    }
    return new


def _roster(records: Sequence[Record]) -> Roster:
    return records if isinstance(records, Roster) else Roster(records)


def _recounted(old: Roster, records: Sequence[Record], change: int) -> dict[str, dict[Any, int]]:
    tallies = {name: counts.copy() for name, counts in old.tallies.copy().items()}
    for name, counts in tallies.items():
        for value in map(attrgetter(name), records):
            if count := counts.pop(value, 0) + change:
                counts[value] = count
    return tallies


def _without_places(items: Sequence[T], places: Sequence[int]) -> list[T]:
    left = list(items)
    for at in reversed(places):
        del left[at]
    return left
