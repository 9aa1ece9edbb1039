"""Which of a folder's checkpoints its run made. Only those are ever pruned."""

from __future__ import annotations

from collections.abc import Sequence

import xxhash

from trainhooks import storage
from trainhooks.folder.catalogue import SPARE_SUFFIX, Record
from trainhooks.folder.roster import Roster, tally
from trainhooks.formats.manifest import Origin, Progress, Retention

# Every manifest lists them, so there is a limit. Older ones are left alone, as a user's copies are.
_ADOPTED = 1000


def name_for(progress: Progress, *, epoch_end: bool) -> str:
    return f"epoch_{progress.epoch}" if epoch_end else f"iter_{progress.step}"


def folder_mark(directory: str) -> str:
    """Stands for a run folder's path in a manifest, which may be published."""
    return xxhash.xxh3_64_hexdigest(directory.encode(errors="surrogateescape"))


def latest_origin(records: Sequence[Record]) -> Origin:
    """The origin of the last checkpoint that the folder's run made. It is empty where that cannot be told."""
    here = folder_mark(storage.parent(records[0].path)) if records else None
    for record in reversed(records):
        if record.maker is not None and record.manifest.origin.folder == here:
            return record.manifest.origin
    named = [record.manifest for record in records if _has_its_given_name(record)]
    origins = [manifest.origin for manifest in named if manifest.origin.run is not None]
    # The folder has been moved, or checkpoints were copied into it. It is theirs only if no other run has a claim.
    format_1 = {manifest.created_ns for manifest in named if manifest.version == 1}
    if len({origin.run for origin in origins}) != 1 or (format_1 and format_1.isdisjoint(origins[-1].adopted)):
        return Origin()
    return origins[-1]


def is_made_by(record: Record, run: Origin) -> bool:
    """A copy has another name than its manifest records, a save by hand has none, and another run's has another id."""
    manifest = record.manifest
    if manifest.version == 1:
        return _has_its_given_name(record) and (run.run is None or manifest.created_ns in run.adopted)
    return _has_its_given_name(record) and manifest.origin.run == run.run


def made_by_the_run(records: Sequence[Record]) -> list[Record]:
    run = latest_origin(records)
    if isinstance(records, Roster) and run.run and tally(records, "maker").get(run.run) == len(records):
        return records
    return [record for record in records if (run.run and record.maker == run.run) or is_made_by(record, run)]


def adopted(records: Sequence[Record]) -> tuple[int, ...]:
    """What the run's next manifest says of its format-1 checkpoints, which cannot say themselves whose they are."""
    return tuple(item.manifest.created_ns for item in made_by_the_run(records) if item.manifest.version == 1)[
        -_ADOPTED:
    ]


def without_other_runs(records: Sequence[Record]) -> list[Record]:
    """Those that may be resumed, ranked or averaged. Another run's checkpoint only lies in the folder."""
    run = latest_origin(records).run
    if run is None and not made_by_the_run(records):
        return list(records)
    return [record for record in records if record.manifest.origin.run in (run, None)]


def latest_rules(records: Sequence[Record]) -> Retention:
    """The retention rules that the folder's run had last. A save by hand records none."""
    by_a_run = made_by_the_run(records) or [record for record in records if record.manifest.reasons]
    return by_a_run[-1].manifest.retention if by_a_run else Retention()


def _has_its_given_name(record: Record) -> bool:
    manifest, name = record.manifest, record.name.removesuffix(SPARE_SUFFIX)
    if manifest.version == 1:
        # Format 1 records no name, but a run chose it from the counters, and only a run gave reasons.
        return bool(manifest.reasons) and name == name_for(manifest.progress, epoch_end=manifest.epoch_end)
    return name == manifest.origin.name
