"""Which of a folder's checkpoints its run made. Only those are ever pruned."""

from __future__ import annotations

from collections.abc import Sequence

import xxhash

from trainhooks import storage
from trainhooks.folder.catalogue import SPARE_SUFFIX, Record
from trainhooks.formats.manifest import Origin, Progress, Retention


def name_for(progress: Progress, *, epoch_end: bool) -> str:
    return f"epoch_{progress.epoch}" if epoch_end else f"iter_{progress.step}"


def folder_mark(directory: str) -> str:
    """Stands for a run folder's path in a manifest, which may be published."""
    return xxhash.xxh3_64_hexdigest(directory.encode(errors="surrogateescape"))


def is_made_by(record: Record, run: str | None) -> bool:
    """A copy has another name than its manifest records, a save by hand has none, and another run's has another id."""
    return _has_its_given_name(record) and record.manifest.origin.run in (run, None)


def made_by_the_run(records: Sequence[Record]) -> list[Record]:
    run = latest_origin(records).run
    return [record for record in records if is_made_by(record, run)]


def latest_origin(records: Sequence[Record]) -> Origin:
    """The origin of the last checkpoint that the folder's run made. It is empty if there is none."""
    origins = [
        record.manifest.origin for record in records if record.manifest.origin.run and _has_its_given_name(record)
    ]
    if not origins:
        return Origin()
    # Where runs are mixed, the folder belongs to the one that wrote in it. A folder that was moved has no such run.
    here = folder_mark(storage.parent(records[0].path))
    return ([origin for origin in origins if origin.folder == here] or origins)[-1]


def latest_rules(records: Sequence[Record]) -> Retention:
    """The retention rules that the folder's run had last. A save by hand records none."""
    return next((record.manifest.retention for record in reversed(records) if record.manifest.reasons), Retention())


def _has_its_given_name(record: Record) -> bool:
    manifest, name = record.manifest, record.name.removesuffix(SPARE_SUFFIX)
    if manifest.version == 1:
        # Format 1 records no name, but a run chose it from the counters, and only a run gave reasons.
        return bool(manifest.reasons) and name == name_for(manifest.progress, epoch_end=manifest.epoch_end)
    return name == manifest.origin.name
