"""Where an export goes: its format, what it may replace, and the writing."""

from __future__ import annotations

import contextlib
import math
import os
import secrets
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from trainhooks import storage
from trainhooks.errors import DamageError, StorageError, UsageError
from trainhooks.folder.locate import locate
from trainhooks.folder.outputs import is_output_weights, output_source
from trainhooks.formats import detect, huggingface, mindspore, plain, safetensors_file, torch_streaming
from trainhooks.storage.backend import TEMPORARY_SUFFIX
from trainhooks.tensors.names import metadata_of, set_metadata
from trainhooks.tools.entries import Dense, Other
from trainhooks.tools.reporting import OnProgress, counter
from trainhooks.wording import argument

FORMATS = ("safetensors", "torch", "huggingface", "mindspore")
_BY_ENDING = {"safetensors": "safetensors", "pth": "torch", "pt": "torch", "bin": "torch", "ckpt": "mindspore"}


@dataclass(frozen=True)
class Destination:
    path: str
    format: str
    force: bool


def choose(typed: str | os.PathLike[str], chosen: str | None, *, force: bool) -> Destination:
    """Settle the format, and refuse now what could not be written later."""
    path = storage.resolve(typed)
    kind, (_, dot, ending) = storage.kind(path), storage.basename(path).rpartition(".")
    is_folder = os.fspath(typed).endswith("/") or not dot or (kind == "folder" and ending.lower() not in _BY_ENDING)
    form = chosen or ("huggingface" if is_folder else _BY_ENDING.get(ending.lower()))
    if form is None:
        raise UsageError(
            f"The ending of {path} names no format. Use .safetensors, .pth or .ckpt, end a folder with /, "
            f"or pass {argument('format')}."
        )
    if kind is not None and (kind == "folder") != (form == "huggingface"):
        raise UsageError(f"{path} is a {kind}, so a {form} export cannot go there. Choose another name.")
    if _belongs_to_a_run(path, kind):
        raise UsageError(f"{path} belongs to a run, and changing it would damage that. Export to another path.")
    if kind is not None and not force:
        _refuse_occupied(path, kind)
    return Destination(path, form, force)


def _refuse_occupied(path: str, kind: str) -> None:
    if kind == "file":
        raise UsageError(f"{path} exists. Pass {argument('force', True)} to replace it, or choose another name.")
    if replaced := huggingface.written_names(path):
        raise UsageError(
            f"{path} already holds {replaced[-1]}. "
            f"Pass {argument('force', True)} to replace it, or choose another name."
        )
    if rivals := huggingface.rival_names(path):
        raise UsageError(
            f"{path} already holds a model, {rivals[0]}, and a loader would take only one of the two. "
            f"Pass {argument('force', True)} to write beside it, or choose another name."
        )


def _belongs_to_a_run(path: str, kind: str | None) -> bool:
    try:
        if locate(path):
            return True
    except DamageError:
        return True
    return output_source(path) is not None if kind == "folder" else is_output_weights(path)


def write(
    destination: Destination,
    entries: Mapping[str, Dense | Other],
    extras: Mapping[str, bytes],
    max_shard_bytes: int,
    progress: OnProgress = None,
) -> list[str]:
    """Write the weights, and for a folder the ``extras`` too. Returns the paths written."""
    path, outline = destination.path, _outline(entries)
    # MindSpore has no ties, so there each name is written in full.
    counted = list(entries.values()) if destination.format == "mindspore" else set(entries.values())
    advance = counter(progress, f"Writing {storage.basename(path)}", sum(map(byte_size, counted)))

    def fetch(name: str) -> Any:
        advance(byte_size(entries[name]))
        return entries[name].read()

    if destination.format == "huggingface":
        return _write_folder(destination, outline, fetch, extras, max_shard_bytes)
    if destination.format == "torch":
        dense = [name for name, entry in entries.items() if isinstance(entry, Dense)]
        outline.update(plain.encode({name: outline[name] for name in outline.keys() - set(dense)}, "model"))
        produce = partial(torch_streaming.write, outline=outline, fetch=fetch, fetched=dense)
    else:
        writer = mindspore.write if destination.format == "mindspore" else safetensors_file.write
        produce = partial(writer, state_dict=outline, fetch=fetch)
    storage.make_folder(storage.parent(path))
    storage.write(path, produce)
    storage.sync(storage.parent(path))
    return [path]


def byte_size(entry: Dense | Other) -> int:
    return math.prod(entry.shape) * entry.dtype.itemsize if isinstance(entry, Dense) else 0


def _outline(entries: Mapping[str, Dense | Other]) -> OrderedDict[str, Any]:
    """A state dict with the right shapes, dtypes and ties, whose tensors take one element of memory each."""
    values = {
        entry: torch.empty((), dtype=entry.dtype).expand(entry.shape) if isinstance(entry, Dense) else entry.value
        for entry in entries.values()
    }
    return set_metadata(OrderedDict((name, values[entry]) for name, entry in entries.items()), metadata_of(entries))


def _write_folder(
    destination: Destination,
    outline: Mapping[str, Any],
    fetch: Callable[[str], Any],
    extras: Mapping[str, bytes],
    max_shard_bytes: int,
) -> list[str]:
    folder = destination.path
    if not destination.force and (taken := [name for name in extras if storage.kind(storage.join(folder, name))]):
        raise UsageError(
            f"{folder} already holds {taken[0]}. "
            f"Pass {argument('force', True)} to replace it, or choose another folder."
        )
    # Old weights stay until the new ones are whole.
    in_use = any(name.endswith(detect.WEIGHT_ENDINGS) for name in storage.names(folder))
    target = storage.join(folder, f".{secrets.token_hex(8)}{TEMPORARY_SUFFIX}") if in_use else folder
    try:
        names = [storage.basename(path) for path in huggingface.write_folder(target, outline, max_shard_bytes, fetch)]
    except BaseException:
        with contextlib.suppress(StorageError):
            _remove_weights(target)
            storage.remove_folder(target)
        raise
    if in_use:
        _remove_weights(folder)
        for name in names:
            storage.link(storage.join(target, name), storage.join(folder, name))
        storage.sync(folder)
        _remove_weights(target)
        storage.remove_folder(target)
    for name, data in extras.items():
        storage.make_folder(storage.parent(storage.join(folder, name)))
        storage.write_bytes(storage.join(folder, name), data)
    storage.sync(folder)
    return [storage.join(folder, name) for name in (*names, *extras)]


def _remove_weights(folder: str) -> None:
    # The index goes first, so that it never vouches for a mix of old and new shards.
    for name in reversed(huggingface.written_names(folder)):
        storage.remove(storage.join(folder, name))
