"""A fork's copies of its parent's best checkpoints. They rank like its own, and are never resumed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from trainhooks import storage
from trainhooks.folder import commit
from trainhooks.folder.catalogue import SPARE_SUFFIX, Record, age_order, read_record, scan
from trainhooks.folder.ownership import is_made_by
from trainhooks.formats.manifest import COPY, FORMAT_VERSION, MANIFEST_SUFFIX, Manifest, Origin, Retention, StoredFile

# The reason that such a checkpoint gives, and the start of its name.
INHERITED = "inherited"


def past_of(prefix: str) -> list[Record]:
    """The checkpoints that a run had when it saved this one, which comes last. Empty for a file without a manifest."""
    if storage.kind(prefix + MANIFEST_SUFFIX) != "file" or (last := read_record(prefix)) is None:
        return []
    earlier = [
        record
        for record in scan(storage.parent(prefix)).records
        if is_made_by(record, last.manifest.origin)
        and age_order(record) < age_order(last)
        and record.manifest.created_ns < last.manifest.created_ns
    ]
    return [*earlier, last]


def inherit(
    record: Record, directory: str, origin: Origin, rules: Retention, files: Mapping[StoredFile, str]
) -> Record:
    """Commit links to a checkpoint's files in ``directory``. ``files`` has each with its suffix in the original."""
    name = f"{INHERITED}_{record.name.removeprefix(f'{INHERITED}_').removesuffix(SPARE_SUFFIX)}"
    there = {file: old for file, old in files.items() if file.role != COPY or storage.kind(record.path + old)}
    origin = replace(origin, name=name, versions=record.manifest.origin.versions)

    def link_files(prefix: str) -> Manifest:
        for file, old in there.items():
            storage.link(record.path + old, prefix + file.suffix)
        return replace(
            record.manifest,
            reasons=(INHERITED,),
            pinned=False,
            retention=rules,
            origin=origin,
            files=tuple(there),
            version=FORMAT_VERSION,
        )

    return commit.commit(storage.join(directory, name), [file.suffix for file in there], link_files, origin)
