"""Open whatever a tool is pointed at: its weights, and the trainer state where there is one."""

from __future__ import annotations

import contextlib
import logging
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainhooks import storage
from trainhooks.errors import FormatError, UsageError
from trainhooks.folder.catalogue import TRAINER_STATE_MARK, Record
from trainhooks.folder.locate import locate_with_outputs
from trainhooks.folder.outputs import derived_names, output_source, refuse_component
from trainhooks.formats.nesting import AmbiguousWeightsError, find_weights
from trainhooks.hooks.arguments import flag, several
from trainhooks.layouts.codec import Codec, codec_to_read_with
from trainhooks.layouts.loose import CopiedPair
from trainhooks.layouts.reader import Reader, trainer_state_suffix
from trainhooks.tools.entries import Entry, entries_of
from trainhooks.tools.reporting import OnProgress, counter
from trainhooks.tools.run_folder import is_weights_name
from trainhooks.weights import sources
from trainhooks.weights.patterns import Patterns, matching_names
from trainhooks.weights.reading import weights_of
from trainhooks.wording import argument

log = logging.getLogger(__name__)

# One key, or the keys that lead down through nested mappings.
Key = str | Sequence[str] | None


@dataclass(frozen=True)
class Source:
    """``path`` is what was really read: for a run folder, one of its checkpoints."""

    path: str
    entries: OrderedDict[str, Entry]
    record: Record | None
    codec: Codec | None


def selected(names: Sequence[str], include: Patterns, exclude: Patterns) -> list[str]:
    """The names that the patterns leave. Each pattern must match something."""
    excluded = set(matching_names(exclude, names, argument=argument("exclude")))
    included = names if include is None else matching_names(include, names, argument=argument("include"))
    if names and not included:
        raise UsageError(f"{argument('include')} is empty, which selects nothing. Leave it out to select everything.")
    if names and excluded.issuperset(included):
        raise UsageError(f"{argument('exclude')} leaves nothing. Narrow its patterns.")
    return [name for name in included if name not in excluded]


def open_source(
    source: str | os.PathLike[str],
    *,
    trusted: bool,
    processor: Codec | None = None,
    key: Key = None,
    progress: OnProgress,
) -> Source:
    """Verify and open the weights. Tensors are mapped, or read on demand, where the format allows."""
    trusted, keys = flag(trusted, argument("trusted")), [str(item) for item in several(key)]
    path, codec = _past_empty_output(storage.resolve(source)), codec_to_read_with(processor)
    counter(progress, f"Checking {storage.basename(path)}")
    try:
        found = sources.read(path, sources.Request(trusted, whole=bool(keys), lazy=True, partial=True, codec=codec))
        if keys:
            found = sources.Found(find_weights({"model": _descend(found, keys, path)}, path))
    except AmbiguousWeightsError as error:
        raise FormatError(f"{error.problem} Choose one with {argument('key')}.") from error
    weights, record = weights_of(found, path), found.record
    if record is None:
        skipped = {} if keys or (found.ours and codec is None) else _skipped_by_copy(path, weights, codec)
        return Source(path, entries_of(weights, skipped), None, codec)
    with contextlib.ExitStack() as stack:
        return Source(record.path, entries_of(weights, Reader(record, stack, codec).skipped()), record, codec)


def _skipped_by_copy(path: str, weights: Mapping[str, Any], codec: Codec | None) -> Mapping[str, str]:
    pair = CopiedPair.at(path, codec)
    try:
        stored = pair.trainer_state()
    except FormatError as error:
        log.warning("Only the weights are read. %s", error)
        return {}
    if stored is None or not stored.skipped:
        return {}
    pair.check_same_save(weights, stored)
    return stored.skipped


def _past_empty_output(path: str) -> str:
    """An output without whole weights stands for its checkpoint: an adapter, or that of an unfinished partial run."""
    is_output = storage.kind(path) == "folder" and output_source(path)
    if is_output and (derived_names(path) or not any(map(is_weights_name, storage.names(path)))):
        refuse_component(path)
        return next((record.path for record in locate_with_outputs(path)), path)
    return path


def _descend(found: sources.Found, keys: Sequence[str], path: str) -> Any:
    content, hint = found.content, ""
    if found.record and TRAINER_STATE_MARK not in storage.basename(path):
        other = found.record.path + trainer_state_suffix(found.record)
        hint = f" Those are the model's weights. Components and the rest are in {other}: give that path."
    for key in keys:
        choices = {str(name): value for name, value in content.items()} if isinstance(content, Mapping) else {}
        if key not in choices:
            raise UsageError(f"{argument('key')} {key!r} is not in {path}, which has {list(choices)[:12]} there.{hint}")
        content = choices[key]
    return content
