"""The start of a fork: it takes over the best checkpoints that its parent had at the one that it starts from."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from trainhooks import storage
from trainhooks.errors import DamageError, FormatError, MismatchError, MissingFileError
from trainhooks.folder import commit, outputs
from trainhooks.folder.catalogue import Record
from trainhooks.folder.inheritance import inherit, past_of
from trainhooks.folder.retention import best_records, best_scores
from trainhooks.folder.verify import verify
from trainhooks.formats.manifest import COPY, MANIFEST_SUFFIX, Origin, StoredFile
from trainhooks.layouts.codec import own_readers
from trainhooks.layouts.reader import Reader, is_spread
from trainhooks.layouts.sharded import METADATA, TORCH_METADATA, is_sharded
from trainhooks.layouts.stages import merged
from trainhooks.ranks import Ranks
from trainhooks.saving.run_folder import RunFolder
from trainhooks.state.frozen_base import base_values
from trainhooks.state.live import LiveState
from trainhooks.tensors.names import unwrapped_buffers, unwrapped_state_dict
from trainhooks.weights.mismatches import summarise

log = logging.getLogger(__name__)


def inherit_best(to: RunFolder, live: LiveState, ranks: Ranks, origin: Origin, parent: str | None) -> None:
    """For a launch that has nothing of its own to resume. ``parent`` is the checkpoint whose whole state it loaded.

    The run saves nothing until this is done, so the next launch does it again after a crash. A collective.
    """
    store = to.store
    past = ranks.on_leader(lambda: past_of(parent) if parent else [])
    origin = replace(origin, inherited=past[-1].manifest.created_ns if past else None)
    for record in [item for item in store.records if item.manifest.origin.inherited != origin.inherited]:
        ranks.on_leader(partial(_give_up, record))
        store.records = [item for item in store.records if item is not record]
    store.check_all()
    held = {record.manifest.created_ns for record in store.records}
    offered = [record for record in past if record.manifest.created_ns not in held]
    while wanted := [item for item in _best(to, [*store.records, *offered]) if item in offered]:
        offered.remove(record := wanted[0])
        try:
            _check(to, live, ranks, record)
            store.records = store.with_added(ranks.on_leader(partial(_take, to, record, origin)))
        except (DamageError, FormatError, MismatchError, MissingFileError) as error:
            if ranks.is_leader:
                log.warning("The score of %s does not count towards this run's best. %s", record.path, error)
    if past and ranks.is_leader:
        _warn_of_lost(to, past[-1])
    if store.records:
        store.records = to.tidy(store.records, ranks)
        # A partial checkpoint can be made whole only while the model still has the parent's frozen tensors.
        to.publisher.complete(store.records, ranks)


def _best(to: RunFolder, records: Sequence[Record]) -> list[Record]:
    in_order = sorted(records, key=lambda record: record.manifest.created_ns)
    return [record for ranking in to.rules.best for record in best_records(in_order, ranking)]


def _check(to: RunFolder, live: LiveState, ranks: Ranks, record: Record) -> None:
    """Raise unless the checkpoint is whole and can give this model all its weights."""
    # The stages of a pipeline have the model between them.
    parts = ranks.gather(
        (
            {name: getattr(value, "shape", True) for name, value in unwrapped_state_dict(live.model).items()},
            set(unwrapped_buffers(live.model)),
        )
    )
    held, buffers = merged(shapes for shapes, _ in parts), {name for _, names in parts for name in names}

    def forms(weights: Mapping[str, Any]) -> dict[str, object]:
        # A job may resize a buffer as it goes.
        return {name: name in buffers or getattr(value, "shape", True) for name, value in weights.items()}

    def read() -> dict[str, str]:
        verify(record)
        with contextlib.ExitStack() as stack:
            reader = Reader(record, stack, to.processor)
            skipped = dict(reader.skipped())
            stored = forms(reader.lazy_weights().outline if is_spread(record) else reader.weights())
        own = {name: name in buffers or shape for name, shape in held.items() if name not in skipped}
        if odd := [name for name in own | stored if own.get(name) != stored.get(name)]:
            raise MismatchError(f"Its model differs from this one in {summarise(odd)}.")
        return skipped

    skipped = ranks.on_leader(read)
    ranks.together(lambda: base_values(live.model, skipped, live.base, record.path))


def _take(to: RunFolder, record: Record, origin: Origin) -> Record:
    files: dict[StoredFile, str] = {}
    for file in record.manifest.files:
        # The new manifest is in today's format, which has a second name for a sharded folder's index.
        if record.manifest.version == 1 and file.suffix.endswith(f"/{TORCH_METADATA}"):
            files[replace(file, suffix=file.suffix.removesuffix(TORCH_METADATA) + METADATA)] = file.suffix
            files[replace(file, role=COPY)] = file.suffix
        else:
            files[file] = file.suffix
    if record.manifest.version == 1 and not is_sharded(record):
        record = replace(record, manifest=replace(record.manifest, readers=own_readers(to.processor)))
    return inherit(record, to.store.directory, origin, to.rules, files)


def _give_up(record: Record) -> None:
    """An earlier launch started from another checkpoint. Its parent may be gone by now, so nothing is deleted."""
    directory = storage.parent(record.path)
    suffixes = [*(file.suffix for file in record.manifest.files), MANIFEST_SUFFIX]
    place = commit.copy_aside(record.path, suffixes, commit.SET_ASIDE_FOLDER)
    for name in outputs.output_names(record.manifest.retention):
        if outputs.output_source(folder := storage.join(directory, name)) == record.name:
            outputs.withdraw(folder)
    commit.remove(record)
    log.warning("%s came from a checkpoint that this run no longer starts from. It is now in %s.", record.name, place)


def _warn_of_lost(to: RunFolder, parent: Record) -> None:
    now, pick = best_scores(to.store.records, to.rules), {"min": min, "max": max}
    for ranking in to.rules.best:
        key = ranking.metric_key
        was_ranked = any((item.metric_key, item.rule) == (key, ranking.rule) for item in parent.manifest.retention.best)
        then = parent.manifest.best_before.get(key) if was_ranked else None
        if then is not None and (key not in now or pick[ranking.rule](now[key], then) != now[key]):
            log.warning(
                "At %s the best %s was %g, and that checkpoint is gone or cannot be used. This run's best %s.",
                parent.path,
                key,
                then,
                f"carries on from {now[key]:g}" if key in now else "starts afresh",
            )
