"""What a run's folder and its mirror each say of the run's past, and where they disagree."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from trainhooks.errors import UsageError
from trainhooks.folder import rollback
from trainhooks.folder.catalogue import Record
from trainhooks.folder.ownership import latest_origin
from trainhooks.folder.rollback import Decision
from trainhooks.journal.history import place_of
from trainhooks.journal.launches import LaunchLog, is_news, read_launches
from trainhooks.saving.store import Store


@dataclass(frozen=True)
class Side:
    """One of the two folders. ``launches`` and ``decision`` are as they were read."""

    store: Store
    launches: Sequence[LaunchLog]
    decision: Decision | None

    @classmethod
    def of(cls, store: Store) -> Side:
        return cls(store, read_launches(store.directory), rollback.read(store.directory))

    def lacking(self, records: Sequence[Record]) -> list[Record]:
        """Those of ``records`` that this side does not hold."""
        held = {identity(record) for record in self.store.records}
        return [record for record in records if identity(record) not in held]

    def disowned(self, records: Sequence[Record]) -> list[Record]:
        """Until a fork has saved, it may start again from another parent. ``records`` may have the first one's best."""
        return self.lacking(records) if all(record.is_inherited for record in records) else []


def identity(record: Record) -> tuple[int, bool]:
    """The same for a checkpoint and its copy."""
    return record.manifest.created_ns, record.is_inherited


def refuse_another_run(here: Store, mirror: str, theirs: Sequence[Record]) -> None:
    def marks(records: Sequence[Record]) -> set[int | str | None]:
        # A checkpoint of format 1 names no run, and is known by its time.
        origin = latest_origin(records)
        return {origin.run, *origin.adopted, *(record.manifest.created_ns for record in records)} - {None}

    own, other = ([record for record in records if not record.is_inherited] for records in (here.records, theirs))
    if own and other and marks(own).isdisjoint(marks(other)):
        raise UsageError(
            f"{here.directory} and its mirror {mirror} hold different runs. Nothing was changed in either. Give each "
            "run a mirror of its own; or, to carry on the mirror's run, use an empty folder."
        )


def parting(one: Sequence[LaunchLog], other: Sequence[LaunchLog]) -> int | None:
    """The first number that the sides gave to different launches, as happens if one ran while the mirror was down."""
    marks = {item.first.launch: (item.first.time, item.first.host) for item in one}
    begun = ((item.first.launch, (item.first.time, item.first.host)) for item in other)
    return next((number for number, mark in begun if marks.get(number, mark) != mark), None)


def unknown_to(known: Sequence[LaunchLog], launches: Sequence[LaunchLog]) -> list[LaunchLog]:
    numbers = {item.first.launch for item in known}
    return [item for item in launches if item.first.launch not in numbers]


def is_later(decision: Decision | None, other: Decision | None) -> bool:
    if decision is None or other is None:
        return decision is not None
    return (decision.launch, decision.is_done) > (other.launch, other.is_done)


def undone(records: Sequence[Record], launches: Sequence[LaunchLog], decision: Decision | None) -> list[Record]:
    """Those that a rollback has gone back on: one that began one of these launches, or else ``decision``."""
    rollbacks = [item.first for item in launches if item.first.rollback is not None]
    # A crash may come between carrying a decision out and the launch's first line.
    latest = decision if decision is not None and decision.is_done and is_news(decision, launches) else None

    def is_undone(record: Record) -> bool:
        made_in = record.manifest.origin.launch
        if latest is not None and made_in <= latest.launch and rollback.order_of(record) > latest.order:
            return True
        return any(made_in < item.launch and place_of(record) > (item.step, item.epoch) for item in rollbacks)

    return [record for record in records if not record.is_inherited and is_undone(record)]


def set_aside(store: Store, records: Sequence[Record]) -> None:
    rollback.set_aside(store.directory, records)
    store.forget(records)
