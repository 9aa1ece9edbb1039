"""Open whatever a tool is pointed at: its weights, and the trainer state where there is one."""

from __future__ import annotations

import logging
import os
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainhooks import storage
from trainhooks.errors import FormatError, MismatchError, UsageError
from trainhooks.folder.catalogue import TRAINER_STATE_MARK, Checkpoint
from trainhooks.folder.locate import locate_with_outputs
from trainhooks.folder.outputs import output_source
from trainhooks.formats import detect, huggingface
from trainhooks.formats.foreign_state import model_file
from trainhooks.formats.nesting import AmbiguousWeightsError, find_weights
from trainhooks.hooks.arguments import flag, several
from trainhooks.state import stored
from trainhooks.tensors.health import model_sample
from trainhooks.tools.entries import Entry, entries_of
from trainhooks.tools.reporting import OnProgress, counter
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
    checkpoint: Checkpoint | None


def selected(names: Sequence[str], include: Patterns, exclude: Patterns) -> list[str]:
    """The names that the patterns leave. Each pattern must match something."""
    excluded = set(matching_names(exclude, names, argument=argument("exclude")))
    included = names if include is None else matching_names(include, names, argument=argument("include"))
    if names and not included:
        raise UsageError(f"{argument('include')} is empty, which selects nothing. Leave it out to select everything.")
    if names and excluded.issuperset(included):
        raise UsageError(f"{argument('exclude')} leaves nothing. Narrow its patterns.")
    return [name for name in included if name not in excluded]


def open_source(source: str | os.PathLike[str], *, trusted: bool, key: Key = None, progress: OnProgress) -> Source:
    """Verify and open the weights. Tensors are mapped, or read on demand, where the format allows."""
    trusted, keys = flag(trusted, argument("trusted")), [str(item) for item in several(key)]
    path = _past_empty_output(storage.resolve(source))
    counter(progress, f"Checking {storage.basename(path)}")
    try:
        found = sources.read(path, sources.Request(trusted, whole=bool(keys), lazy=True, partial=True))
        if keys:
            found = sources.Found(find_weights({"model": _descend(found, keys, path)}, path))
    except AmbiguousWeightsError as error:
        raise FormatError(f"{error.problem} Choose one with {argument('key')}.") from error
    weights, checkpoint = weights_of(found, path), found.checkpoint
    if checkpoint is None:
        skipped = {} if found.ours or keys else _skipped_by_copy(path, weights)
        return Source(path, entries_of(weights, skipped), None)
    trainer = sources.trainer_state(checkpoint) if checkpoint._manifest.skipped else None
    entries = entries_of(weights, stored.parse(trainer, checkpoint.path).skipped if trainer else {})
    return Source(checkpoint.path, entries, checkpoint)


def trainer_state_beside(path: str) -> Any:
    """The other file of a pair without a manifest, ModelScope's or a copy of ours; None if there is none."""
    model = model_file(path)
    other = model.rpartition(".")[0] + "_trainer_state.pth"
    if not model.endswith((".pth", ".safetensors")) or storage.kind(other) != "file":
        return None
    with storage.open_file(other) as file:
        return detect.read_file(file, other)


def _skipped_by_copy(path: str, weights: Mapping[str, Any]) -> Mapping[str, str]:
    try:
        trainer = trainer_state_beside(path)
    except FormatError as error:
        log.warning("Only the weights are read. %s", error)
        return {}
    if not stored.is_ours(trainer) or not (state := stored.parse(trainer, path)).skipped:
        return {}
    if state.model_sample != model_sample(weights):
        raise MismatchError(f"{path} and the trainer state beside it come from different saves. Copy the pair again.")
    return state.skipped


def _past_empty_output(path: str) -> str:
    """Until a partial or sharded run finishes, its outputs have no weights, and stand for their checkpoints."""
    if storage.kind(path) == "folder" and output_source(path) and huggingface.weights_file(path) is None:
        return next((checkpoint.path for checkpoint in locate_with_outputs(path)), path)
    return path


def _descend(found: sources.Found, keys: Sequence[str], path: str) -> Any:
    content, hint = found.content, ""
    if found.checkpoint and TRAINER_STATE_MARK not in storage.basename(path):
        other = found.checkpoint.path + sources.trainer_state_file(found.checkpoint).suffix
        hint = f" Those are the model's weights. Components and the rest are in {other}: give that path."
    for key in keys:
        choices = {str(name): value for name, value in content.items()} if isinstance(content, Mapping) else {}
        if key not in choices:
            raise UsageError(f"{argument('key')} {key!r} is not in {path}, which has {list(choices)[:12]} there.{hint}")
        content = choices[key]
    return content
