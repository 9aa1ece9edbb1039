"""``output/`` and ``output_best/``: folders of ready weights."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import BinaryIO

from trainhooks import storage
from trainhooks.errors import DamageError, MissingFileError, UsageError
from trainhooks.folder.catalogue import Record
from trainhooks.folder.commit import copy_aside
from trainhooks.folder.output_record import (
    DAMAGED,
    RECORD_NAME,
    Contents,
    present_in,
    read_contents,
    stays_inside,
    write_contents,
)
from trainhooks.folder.retention import best_records
from trainhooks.folder.verify import check
from trainhooks.formats.manifest import MAX_BYTES, MODEL, Ranking, Retention, StoredFile, json_metrics

log = logging.getLogger(__name__)

RESULT_NAME = "eval_result.json"


@dataclass(frozen=True)
class OutputWeights:
    """The name of an output's weights file, and the processor that gave it a format of its own, if one did."""

    name: str
    reader: str | None


def output_names(rules: Retention) -> dict[str, Ranking | None]:
    """Each output folder, with the ranking whose winner it holds; None stands for the newest."""
    names: dict[str, Ranking | None] = {"output": None}
    for ranking in rules.best:
        name = "output_best"
        if name in names:
            name += "_" + re.sub(r"[^A-Za-z0-9]+", "_", ranking.metric_key)[:100]
        while name in names:
            name += "_"
        names[name] = ranking
    return names


def output_sources(records: Sequence[Record], rules: Retention) -> dict[str, Record]:
    """The checkpoint that each output folder should hold, for those that have one."""
    newest = next(([record] for record in reversed(records) if not record.is_inherited), [])
    finite = next(([record] for record in reversed(records) if record.manifest.finite and not record.is_inherited), [])
    choices = {
        name: (finite or newest) if ranking is None else best_records(records, ranking)
        for name, ranking in output_names(rules).items()
    }
    return {name: found[0] for name, found in choices.items() if found}


def weights_name(model_suffix: str) -> str:
    """What the weights are called in an output folder: the names that ``from_pretrained`` looks for."""
    return "pytorch_model.bin" if model_suffix == ".pth" else f"model{model_suffix}"


def linkable_weights(record: Record) -> StoredFile | None:
    """The checkpoint's model file, if that one file holds the complete weights."""
    files = record.files(MODEL)
    return files[0] if len(files) == 1 and not record.manifest.skipped else None


def refuse_foreign_files(folder: str, names: Collection[str]) -> None:
    held = read_contents(folder)
    if held is not DAMAGED and (foreign := sorted(present_in(folder, {*names, RESULT_NAME}) - set(held.files))):
        raise UsageError(
            f"{folder} holds {', '.join(foreign)}, which trainhooks did not write and will not replace. "
            "Move that away, or use another run folder."
        )


def reclaim(folder: str, names: Collection[str], sources: Sequence[Record]) -> None:
    """Write a lost record again, as after a copy that left out hidden files, if a file shows whose the folder is.

    ``sources`` are the checkpoints that were saved while the run had an output of this name.
    """
    present = present_in(folder, {RECORD_NAME, RESULT_NAME, *names})
    if RECORD_NAME in present or not present or not sources:
        return
    if RESULT_NAME in present:
        is_ours = storage.read_bytes(storage.join(folder, RESULT_NAME), MAX_BYTES) in map(_result, sources)
    else:
        # The first publication was interrupted, and the weights come first.
        digests = {file.digest for record in sources for file in record.files(MODEL)}
        is_ours = any(storage.digest_at(storage.join(folder, name)) in digests for name in present)
    if is_ours:
        write_contents(folder, Contents(tuple(sorted(present))))


def clear_temporaries(folder: str) -> None:
    storage.clear_temporaries(folder)
    for name in read_contents(folder).files:
        if "/" in name and stays_inside(folder, name):
            storage.clear_temporaries(storage.parent(storage.join(folder, name)))


def publish(
    folder: str,
    record: Record,
    extras: Mapping[str, bytes],
    weights: str,
    place_weights: Callable[[str], storage.Digest | None] | None,
    reader: str | None = None,
    component: str | None = None,
) -> None:
    """Bring ``folder`` up to date with this checkpoint, file by whole file.

    ``place_weights`` puts the complete weights at the path that it is given. Without it the folder gets none,
    unless it already has this checkpoint's. ``reader`` names the processor that gave them a format of its own.
    """
    held, path = read_contents(folder), storage.join(folder, weights)
    wanted = Contents((weights,), record.name, record.manifest.created_ns, weights, None, reader, component=component)
    if has_weights(folder, record, weights, component):
        _update(folder, record, extras, replace(wanted, digest=held.digest, reader=held.reader), None)
        return

    def place() -> Contents:
        if place_weights is None:
            storage.remove(path)
        return replace(wanted, digest=place_weights(path) if place_weights else None)

    is_settled = place_weights is None and _is_of(held, record, weights, component)
    _update(folder, record, extras, wanted, None if is_settled and not present_in(folder, [weights]) else place)


def publish_derived(
    folder: str,
    record: Record,
    extras: Mapping[str, bytes],
    producers: Mapping[str, Callable[[BinaryIO], object]],
    component: str | None = None,
) -> None:
    """As ``publish``, for a folder that holds files made from the checkpoint's weights, in place of those."""
    held = read_contents(folder)
    wanted = Contents(tuple(producers), record.name, record.manifest.created_ns, component=component)
    is_whole = list(held.derived) == list(producers) and present_in(folder, producers) == set(producers)
    if is_whole and _is_of(held, record, None, component):
        _update(folder, record, extras, replace(wanted, derived=held.derived), None)
        return

    def place() -> Contents:
        digests = {}
        for name, produce in producers.items():
            path = storage.join(folder, name)
            storage.make_folder(storage.parent(path))
            digests[name] = storage.write(path, produce)
            storage.sync(storage.parent(path))
        return replace(wanted, derived=digests)

    _update(folder, record, extras, wanted, place)


def _update(
    folder: str, record: Record, extras: Mapping[str, bytes], wanted: Contents, place: Callable[[], Contents] | None
) -> None:
    fill(folder, {**extras, RESULT_NAME: _result(record)}, wanted, place)


def fill(folder: str, contents: Mapping[str, bytes], wanted: Contents, place: Callable[[], Contents] | None) -> None:
    """``wanted.files`` names the weights alone. ``place`` writes them and adds their digests, if they are not there."""
    old, present = read_contents(folder), present_in(folder, contents)
    changed = {
        name: data
        for name, data in contents.items()
        if name not in present or storage.read_bytes(storage.join(folder, name), len(data) + 1) != data
    }
    files = tuple(sorted({*contents, *wanted.files}))
    if place is None and not changed and old.files == files:
        return
    refuse_foreign_files(folder, files)
    if old is DAMAGED:
        log.warning("%s is damaged, so its folder is filled again.", storage.join(folder, RECORD_NAME))
    storage.make_folder(folder)
    # The record claims the files before they appear, and vouches for no weights while they change.
    write_contents(folder, Contents(tuple(sorted({*old.files, *files}))))
    storage.sync(folder)
    done = wanted if place is None else place()
    for name, data in changed.items():
        storage.make_folder(storage.parent(storage.join(folder, name)))
        storage.write_bytes(storage.join(folder, name), data)
    for name in set(old.files) - set(files):
        if stays_inside(folder, name):
            storage.remove(storage.join(folder, name))
    storage.sync(folder)
    # This needs no sync: if a power cut takes it, the next start does the work again.
    write_contents(folder, replace(done, files=files))


def has_weights(folder: str, record: Record, weights: str, component: str | None = None) -> bool:
    """Whether the folder already holds this checkpoint's complete weights."""
    held = read_contents(folder)
    return _is_of(held, record, weights, component) and held.digest is not None and weights in storage.names(folder)


def output_source(folder: str) -> str | None:
    """The name of the checkpoint that an output folder was made from."""
    return read_contents(folder).checkpoint


def output_component(folder: str) -> str | None:
    """The component whose weights an output folder gets in place of the model's own, if any."""
    return read_contents(folder).component


def refuse_component(folder: str) -> None:
    """For a reader that is about to take the weights of an output's checkpoint for those of the output."""
    if (held := read_contents(folder)).component is not None:
        raise UsageError(
            f"{folder} is for the weights of {held.component!r}, and does not hold them whole: it is an adapter, or "
            f"the run has not ended. For the model's own weights, name the checkpoint {held.checkpoint} beside it."
        )


def outputs_in(folder: str) -> dict[str, str]:
    """The name of each output in a run folder, with that of the checkpoint that it was made from."""
    paths = {name: storage.join(folder, name) for name in storage.names(folder) if name.startswith("output")}
    sources = {name: output_source(path) for name, path in paths.items() if storage.kind(path) == "folder"}
    return {name: source for name, source in sources.items() if source is not None}


def withdraw(folder: str) -> None:
    """Take out the weights and the scores. The record goes last, since it says what is left to do."""
    held = read_contents(folder)
    for name in {*held.digests, RESULT_NAME}:
        if stays_inside(folder, name):
            storage.remove(storage.join(folder, name))
    storage.sync(folder)
    write_contents(folder, Contents(held.files))
    storage.sync(folder)


def holds_weights(folder: str) -> bool:
    """Whether the folder has weights that its record vouches for."""
    return bool(present_in(folder, read_contents(folder).digests))


def derived_names(folder: str) -> list[str]:
    """The files that output kernels made. A folder that has any does not hold the model's state dict."""
    return list(read_contents(folder).derived)


def is_output_weights(path: str) -> bool:
    """Whether this is the weights file of an output folder."""
    folder, name = storage.parent(path), storage.basename(path)
    may_be = name.startswith(("model.", "model_", "pytorch_model.", "adapter_model."))
    return may_be and storage.kind(folder) == "folder" and read_contents(folder).main_weights == name


def verify_output(folder: str) -> OutputWeights | None:
    """Check an output folder's weights against our record. None if there is no record of any."""
    held = read_contents(folder)
    if held.main_weights is None or not held.digests:
        return None
    try:
        for name, digest in held.digests.items():
            with storage.open_file(path := storage.join(folder, name)) as file:
                check(file, path, digest)
    except (DamageError, MissingFileError) as error:
        # A live job may have replaced or removed the weights since the record was read.
        if read_contents(folder) != held:
            return None
        if isinstance(error, DamageError):
            raise DamageError(f"{error} Delete it and run the job again, or load a checkpoint itself.") from error
        raise
    return OutputWeights(held.main_weights, held.reader)


def set_weights_aside(folder: str, under: str) -> str:
    """Move an output's weights away, so that the next ``publish`` puts new ones there. Returns where they went."""
    suffixes = [
        f"/{name}" for name in sorted(present_in(folder, read_contents(folder).digests)) if stays_inside(folder, name)
    ]
    place = copy_aside(folder, suffixes, under)
    for suffix in suffixes:
        storage.remove(folder + suffix)
    return place


def _result(record: Record) -> bytes:
    return json.dumps(json_metrics(record.manifest.metrics), indent=2).encode() + b"\n"


def _is_of(held: Contents, record: Record, weights: str | None, component: str | None) -> bool:
    # The time tells apart two checkpoints that had the same name.
    wanted = record.name, record.manifest.created_ns, weights, component
    return (held.checkpoint, held.created_ns, held.weights, held.component) == wanted
