"""What ``trainhooks ls`` shows of a run, from its manifests alone. No torch."""

from __future__ import annotations

import itertools
import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field

from trainhooks import storage
from trainhooks.errors import FormatError, MissingFileError, StorageError
from trainhooks.folder import rollback
from trainhooks.folder.catalogue import Catalogue, Record, scan
from trainhooks.folder.outputs import outputs_in
from trainhooks.folder.ownership import latest_rules, without_other_runs
from trainhooks.folder.retention import reasons_to_keep
from trainhooks.formats.manifest import MANIFEST_SUFFIX, MODEL, RANK, TRAINER_STATE
from trainhooks.tools.run_folder import subfolders

_FOLDERS_SEARCHED = 200


@dataclass(frozen=True)
class Row:
    """Where the manifest itself is damaged, only the name, the path and the problem are known."""

    name: str
    path: str
    epoch: int | None = None
    step: int | None = None
    batch: int | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    size: int | None = None
    created: float | None = None
    saved_for: Sequence[str] = ()
    kept_for: Sequence[str] = ()
    outputs: Sequence[str] = ()
    skipped: int | None = None
    finite: bool | None = None
    resume: bool = False
    problem: str | None = None


def runs_below(folder: str) -> Iterator[str]:
    """The nearest first. This is only a hint, so the search is short and passes over what it cannot read."""
    queue = [folder]
    for path in itertools.islice(queue, _FOLDERS_SEARCHED):
        try:
            if scan(path).records:
                yield path
            elif len(queue) < _FOLDERS_SEARCHED:
                queue += subfolders(path)
        except (FormatError, StorageError):
            continue


def rows_of(folder: str, catalogue: Catalogue) -> list[Row]:
    entries = set(catalogue.entries)
    problems = {item.path: _visible_damage(item, entries) for item in catalogue.records}
    whole = [item for item in catalogue.records if not problems[item.path]]
    reasons = reasons_to_keep(whole, latest_rules(whole))
    outputs = outputs_in(folder)
    own = [item for item in without_other_runs(catalogue.records) if not item.is_inherited]
    if decision := rollback.pending(folder):
        own = [item for item in own if rollback.order_of(item) <= decision.order]
    resumed = next((item for item in reversed(own) if not problems[item.path]), None)
    return [Row(storage.basename(item.path), item.path, problem=item.problem) for item in catalogue.damaged] + [
        Row(
            item.name,
            item.path,
            **asdict(item.checkpoint.progress),
            metrics=dict(item.checkpoint.metrics),
            size=item.checkpoint.size,
            created=item.checkpoint.created,
            saved_for=item.checkpoint.reasons,
            kept_for=reasons.get(item.path, ()),
            outputs=[name for name, source in outputs.items() if source == item.name],
            skipped=item.manifest.skipped,
            finite=item.manifest.finite,
            resume=item is resumed,
            problem=problems[item.path],
        )
        for item in catalogue.records
        # A live job may have pruned it since the listing.
        if not problems[item.path] or storage.kind(item.path + MANIFEST_SUFFIX)
    ]


def _visible_damage(record: Record, entries: Collection[str]) -> str | None:
    """A file that the listing lacks or, on a local disk, has the wrong size."""
    for stored in record.files(MODEL, TRAINER_STATE, RANK):
        path = record.path + stored.suffix
        if record.name + stored.suffix.partition("/")[0] not in entries:
            return f"{path} is missing."
        if storage.is_local(path):
            try:
                with storage.open_file(path) as file:
                    size = file.seek(0, os.SEEK_END)
            except MissingFileError:
                return f"{path} is missing."
            if size != stored.digest.size:
                return f"{path} has {size} bytes, not the {stored.digest.size} written."
    return None


def metric_keys(records: Sequence[Record]) -> list[str]:
    """Those that rank come first."""
    ranking = [best.metric_key for best in latest_rules(records).best]
    return list(dict.fromkeys([*ranking, *(key for item in reversed(records) for key in item.checkpoint.metrics)]))
