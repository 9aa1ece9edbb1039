"""The start of a launch: bring into the run's folder whatever it lacks of the mirror's, and needs."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from trainhooks import storage
from trainhooks.errors import DamageError, UsageError
from trainhooks.folder import commit, rollback
from trainhooks.folder.catalogue import Record, age_order
from trainhooks.folder.locate import all_damaged
from trainhooks.folder.outputs import output_sources
from trainhooks.folder.ownership import latest_rules
from trainhooks.folder.retention import best_records
from trainhooks.folder.verify import verify
from trainhooks.formats.manifest import Retention
from trainhooks.journal.launches import is_news
from trainhooks.saving.mirror import sides
from trainhooks.saving.mirror.copying import copy_checkpoint, copy_journal, files_ahead
from trainhooks.saving.mirror.sides import Side, identity
from trainhooks.saving.store import Store

log = logging.getLogger(__name__)


def fetch(local: Store, mirror: Store, rules: Retention) -> None:
    """Each step can be done again after a crash: the journal, which tells what is new, is copied late."""
    here, there = Side.of(local), Side.of(mirror)
    if (number := sides.parting(here.launches, there.launches)) is not None:
        _give_up_a_branch(here, there, number)
        here, there = Side.of(local), Side.of(mirror)
    decision = _latest_decision(here, there)
    new_launches = sides.unknown_to(here.launches, there.launches)
    launches = [*here.launches, *new_launches]
    is_fresh = decision is not None and decision != here.decision and is_news(decision, launches)
    if stale := sides.undone(there.lacking(local.records), new_launches, decision if is_fresh else None):
        log.warning("The run has been rolled back elsewhere, so these go to set_aside/: %s.", _names(stale))
        sides.set_aside(local, stale)
    if decision is not None and decision != here.decision:
        rollback.write(local.directory, decision)
    copy_journal(files_ahead(there.launches, here.launches), local.directory)
    void = {record.path for record in sides.undone(here.lacking(mirror.records), launches, decision)}
    offered = [record for record in mirror.records if record.path not in void]
    if local.is_used:
        disowned = here.disowned(offered)
        offered = [record for record in offered if record not in disowned]
    elif not all(record.is_inherited for record in offered):
        sides.set_aside(local, there.disowned(local.records))
    is_pending = decision is not None and not decision.is_done and is_news(decision, launches)
    _Fetch(local, mirror, offered).run(rules, decision if is_pending else None)
    if not local.is_used and decision is not None and decision.to is not None and decision.skips:
        raise UsageError(
            f"The run has been rolled back, and neither {local.directory} nor {mirror.directory} has a checkpoint of "
            "it since. A fresh start would not leave out the same batches. Start it on its earlier disk, or delete "
            f"{rollback.NAME} in both."
        )


def _latest_decision(here: Side, there: Side) -> rollback.Decision | None:
    if sides.is_later(there.decision, here.decision):
        return there.decision
    if here.decision != there.decision and not sides.is_later(here.decision, there.decision):
        paths = [storage.join(side.store.directory, rollback.NAME) for side in (here, there)]
        raise UsageError(f"{paths[0]} and {paths[1]} ask for different rollbacks. Delete the one that is not to hold.")
    return here.decision


def _give_up_a_branch(here: Side, there: Side, number: int) -> None:
    """From launch ``number`` on, the run has two histories. One with a rollback stands, else the further one."""
    # One side may have only the journal of a run whose checkpoints were deleted.
    is_one_run = here.launches[-1].first.run == there.launches[-1].first.run

    def claim(side: Side) -> tuple[bool, tuple[int, ...]]:
        began_so = any(item.first.rollback is not None for item in side.launches if item.first.launch >= number)
        went_back = began_so or (side.decision is not None and side.decision.launch >= number)
        places = [age_order(record)[:3] for record in side.store.records if not record.is_inherited]
        return went_back and is_one_run, max(places, default=())

    loser, winner = (there, here) if claim(here) > claim(there) else (here, there)
    directory = loser.store.directory
    records = [record for record in winner.lacking(loser.store.records) if record.manifest.origin.launch >= number]
    sides.set_aside(loser.store, records)
    paths = [path for launch in loser.launches if launch.first.launch >= number for path in launch.paths]
    if loser.decision is not None and loser.decision.launch >= number:
        paths.append(storage.join(directory, rollback.NAME))
    for path in reversed(paths):
        kept = storage.join(directory, commit.SET_ASIDE_FOLDER, f"launch_{number}-{loser.launches[-1].first.time:.0f}")
        storage.make_folder(kept)
        storage.link(path, storage.join(kept, storage.basename(path)))
        storage.remove(path)
    if records:
        log.warning(
            "From launch %d on, %s and %s were trained apart. The run carries on from the first, and these went to "
            "set_aside/ in the second: %s.",
            *(number, winner.store.directory, directory, _names(records)),
        )


class _Fetch:
    """Sees that the run's folder has a whole copy of each checkpoint that the launch depends on."""

    def __init__(self, local: Store, mirror: Store, offered: Sequence[Record]) -> None:
        self._local, self._mirror = local, mirror
        self._copies: dict[object, list[Record]] = {}
        for record in (*local.records, *offered):
            self._copies.setdefault(identity(record), []).append(record)
        self._secured: set[object] = set()
        self._damaged: list[tuple[Record, DamageError]] = []

    def run(self, rules: Retention, going_back: rollback.Decision | None) -> None:
        while wanted := [item for item in self._needed(rules, going_back) if identity(item) not in self._secured]:
            self._secure(identity(wanted[0]))
        in_mirror = [(record, error) for record, error in self._damaged if record in self._mirror.records]
        if all(copies[0].is_inherited for copies in self._copies.values()):
            # The run's own folder reports its damage itself, unless it is empty and would start afresh.
            if not self._local.is_used and (problems := [*self._mirror.problems, *(error for _, error in in_mirror)]):
                raise all_damaged(self._mirror.directory, problems)
            return
        for record, error in in_mirror:
            self._mirror.set_aside(record.path, record, str(error))
        self._mirror.set_aside_unusable()

    def _needed(self, rules: Retention, going_back: rollback.Decision | None) -> list[Record]:
        by_name = {copies[0].name: copies[0] for copies in sorted(self._copies.values(), key=lambda c: age_order(c[0]))}
        records = sorted(by_name.values(), key=age_order)
        rankings = {item.metric_key: item for item in (*latest_rules(records).best, *rules.best)}.values()
        if going_back is not None:
            later = {record.path for record in going_back.later_ones(records)}
            records = [record for record in records if record.path not in later]
        own = [record for record in records if not record.is_inherited]
        finite = output_sources(records, replace(rules, best=())).values()
        return [*own[-1:], *finite, *(record for ranking in rankings for record in best_records(records, ranking))]

    def _secure(self, key: object) -> None:
        for record in self._copies[key]:
            try:
                if record in self._local.records:
                    verify(record)
                else:
                    self._download(record)
            except DamageError as error:
                self._damaged.append((record, DamageError(str(error))))
            else:
                self._secured.add(key)
                return
        del self._copies[key]

    def _download(self, record: Record) -> None:
        local, path = self._local, storage.join(self._local.directory, record.name)
        for damaged, error in self._damaged:
            if damaged.path == path and damaged in local.records:
                # Checked first: with nothing whole anywhere, nothing is moved.
                verify(record)
                local.set_aside(path, damaged, str(error))
        local.set_aside_unusable(path)
        local.records = local.with_added(copy_checkpoint(record, local.directory))
        log.info("Fetched %s from the mirror.", record.path)


def _names(records: Sequence[Record]) -> str:
    return ", ".join(record.name for record in records)
