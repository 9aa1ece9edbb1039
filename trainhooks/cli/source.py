"""Open whatever a command is pointed at: its weights, and the trainer state where there is one."""

from __future__ import annotations

import argparse
import contextlib
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trainhooks import storage
from trainhooks.cli import console
from trainhooks.cli.entries import Entry, entries_of
from trainhooks.errors import DamageError, FormatError, MismatchError, UsageError
from trainhooks.folder.catalogue import TRAINER_STATE_MARK, Checkpoint
from trainhooks.folder.locate import locate_with_outputs
from trainhooks.folder.outputs import output_source
from trainhooks.formats import detect, huggingface
from trainhooks.formats.foreign_state import model_file
from trainhooks.formats.nesting import find_weights
from trainhooks.state import stored
from trainhooks.tensors.health import model_sample
from trainhooks.weights import sources
from trainhooks.weights.patterns import matching_names
from trainhooks.weights.reading import weights_of


@dataclass(frozen=True)
class Source:
    """``path`` is what was really read: for a run folder, one of its checkpoints."""

    path: str
    entries: OrderedDict[str, Entry]
    checkpoint: Checkpoint | None


def add_trust_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--trusted", action="store_true", help="unpickle a file in full, which runs code that it names")


def add_key_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--key", action="append", default=[], help="the key of the weights in a file with several; repeat to go deeper"
    )


def add_selection_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--include", action="append", metavar="GLOB", help="only the names that match; may be repeated")
    parser.add_argument("--exclude", action="append", metavar="GLOB", help="not the names that match; may be repeated")


def selected(names: Sequence[str], options: argparse.Namespace) -> list[str]:
    """The names that ``--include`` and ``--exclude`` leave. Each pattern must match something."""
    excluded = set(matching_names(options.exclude, names, argument="--exclude"))
    included = matching_names(options.include, names, argument="--include") if options.include else names
    if names and excluded.issuperset(included):
        raise UsageError("--exclude leaves nothing. Narrow its patterns.")
    return [name for name in included if name not in excluded]


def open_source(path: str, *, trusted: bool, keys: Sequence[str] = ()) -> Source:
    """Verify and open the weights. Tensors are mapped, or read on demand, where the format allows."""
    path = _past_empty_output(storage.resolve(path))
    with _in_shell_words(), console.progress(f"Checking {storage.basename(path)}"):
        found = sources.read(path, sources.Request(trusted, whole=bool(keys), lazy=True, partial=True))
        if keys:
            found = sources.Found(find_weights({"model": _descend(found, keys, path)}, path))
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
        console.note(f"warning: Only the weights are read. {error}", "yellow")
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
            raise UsageError(f"--key {key!r} is not in {path}, which has {list(choices)[:12]} there.{hint}")
        content = choices[key]
    return content


@contextlib.contextmanager
def _in_shell_words() -> Iterator[None]:
    """The readers' remedies name Python arguments."""
    try:
        yield
    except DamageError:
        raise
    except FormatError as error:
        text, choice, _ = str(error).replace("trusted=True", "--trusted").partition("Choose one with ")
        raise FormatError(f"{text}{choice}--key." if choice else text) from error
