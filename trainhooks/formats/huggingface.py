"""Hugging Face weight folders: one file, or shards and an index."""

import json
import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, BinaryIO

from trainhooks import storage
from trainhooks.compat.torch_modules import metadata_of, set_metadata
from trainhooks.errors import DamageError, FormatError, MissingFileError, UsageError
from trainhooks.formats import bounded_json, detect, safetensors_file
from trainhooks.formats.inside import name_inside
from trainhooks.formats.window import size_of, window

MAX_INDEX_BYTES = 64 << 20
MAX_INDEX_DEPTH = 16

INDEX = ".index.json"
# In the order in which transformers prefers them; then diffusers, PEFT and Accelerate's FSDP.
_WEIGHT_FILES = [
    name + ending
    for name in (
        "model.safetensors",
        "pytorch_model.bin",
        "diffusion_pytorch_model.safetensors",
        "diffusion_pytorch_model.bin",
        "adapter_model.safetensors",
        "adapter_model.bin",
        "pytorch_model_fsdp.bin",
    )
    for ending in ("", INDEX)
]
_SHARD = re.compile(r"(.+)-\d+-of-\d+(\.safetensors|\.bin)")
_OUR_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_FURTHER_MODEL = re.compile(r"model_\d+\.safetensors|pytorch_model(_fsdp)?_\d+\.bin")


def weights_file(folder: str) -> str | None:
    """The path of the folder's weights file or shard index, if it has either."""
    names = storage.names(folder)
    chosen = next((name for name in _WEIGHT_FILES if name in names), None)
    if chosen is None:
        refuse_shards_without_index(folder, names)
        return None
    if others := list(filter(_FURTHER_MODEL.fullmatch, names)):
        raise FormatError(f"{folder} holds several models: {', '.join([chosen, *others])}. Give the path of one.")
    return storage.join(folder, chosen)


def refuse_shards_without_index(folder: str, names: Collection[str]) -> None:
    shard = next(filter(None, map(_SHARD.fullmatch, names)), None)
    if shard and not any(name.endswith(INDEX) for name in names):
        raise DamageError(f"{folder} has shards such as {shard[0]}, but no {shard[1]}{shard[2]}{INDEX}. Fetch it.")


def written_names(folder: str) -> list[str]:
    """The folder's files with names that `write_folder` gives. The one that makes them a model comes last."""
    names = storage.names(folder)
    shards = [name for name in names if _OUR_SHARD.fullmatch(name)]
    return shards + [name for name in _WEIGHT_FILES[1::-1] if name in names]


def rival_names(folder: str) -> list[str]:
    """The folder's files that make it a model already, and that `write_folder` would leave beside its own."""
    names, ours = storage.names(folder), written_names(folder)
    return [name for name in names if name not in ours and (name in _WEIGHT_FILES or _FURTHER_MODEL.fullmatch(name))]


def read_index(file: BinaryIO, name: str) -> dict[str, str]:
    """Map each tensor's name to its shard, a path inside the index's folder."""
    with window(file, name) as view:
        if size_of(view) > MAX_INDEX_BYTES:
            raise FormatError(f"{name} is over {MAX_INDEX_BYTES >> 20} MiB, the limit for a shard index. Check it.")
        index = bounded_json.parse(view.read(), name, MAX_INDEX_DEPTH)
    weight_map = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(weight_map, dict):
        raise FormatError(
            f"{name} is JSON with no 'weight_map' object, so it is not a shard index: "
            "a config, perhaps, or a server's error message. Check the path."
        )
    if not weight_map:
        raise FormatError(f"{name} is an empty index: its 'weight_map' lists no tensors. Download or copy it again.")
    return {key: name_inside(shard, name) for key, shard in weight_map.items()}


def read_shards(file: BinaryIO, path: str, *, trusted: bool = False, mapped: bool = True) -> OrderedDict[str, Any]:
    """Read the shards that the open index at `path` lists, one at a time, and return their tensors in its order."""
    weight_map = read_index(file, path)
    listed: dict[str, list[str]] = {}
    for key, shard in weight_map.items():
        listed.setdefault(storage.join(storage.parent(path), shard), []).append(key)
    for shard in listed:
        if storage.kind(shard) != "file":
            raise _missing_shard(shard, path)
    state: OrderedDict[str, Any] = OrderedDict.fromkeys(weight_map)
    for shard, keys in listed.items():
        try:
            with storage.open_file(shard) as opened:
                content = detect.read_file(opened, shard, trusted=trusted, mapped=mapped)
        except MissingFileError as error:
            raise _missing_shard(shard, path) from error
        for key in keys:
            if not isinstance(content, Mapping) or key not in content:
                raise DamageError(f"{shard} lacks {key!r}, which {path} puts there. Download both from one revision.")
            state[key] = content[key]
        # Like transformers, keep what the index leaves out: the other names of tied tensors, for one.
        state.update({key: value for key, value in content.items() if key not in state})
        if metadata := metadata_of(content):
            set_metadata(state, {**(metadata_of(state) or {}), **metadata})
    return state


def _missing_shard(shard: str, index: str) -> DamageError:
    return DamageError(f"The shard {shard} is missing, though {index} lists it. Download or copy it again.")


def write_folder(
    folder: str,
    state_dict: Mapping[str, Any],
    max_shard_bytes: int | None = None,
    fetch: Callable[[str], Any] | None = None,
) -> list[str]:
    """Write `model.safetensors`, or shards and then their index, and return the paths.

    A tensor over `max_shard_bytes` gets a shard to itself. A folder that already has weights is refused: they could
    not be replaced all at once. `fetch` is as for `safetensors_file.write`.
    """
    if max_shard_bytes is not None and max_shard_bytes < 1:
        raise UsageError(f"max_shard_bytes must be at least 1, not {max_shard_bytes}.")
    safetensors_file.check(state_dict)
    if present := [name for name in storage.names(folder) if name in _WEIGHT_FILES]:
        raise UsageError(f"{folder} already holds {present[0]}. Remove the old weights, or choose another folder.")
    ties = safetensors_file.find_ties(state_dict)
    shards = _split(state_dict, ties, max_shard_bytes)
    count = len(shards)
    names = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else _WEIGHT_FILES[:1]
    set_metadata(shards[0], metadata_of(state_dict))
    storage.make_folder(folder)
    for name, shard in zip(names, shards, strict=True):
        storage.write(storage.join(folder, name), partial(safetensors_file.write, state_dict=shard, fetch=fetch))
    storage.sync(folder)
    if count > 1:
        weight_map = {key: name for name, shard in zip(names, shards, strict=True) for key in shard if key not in ties}
        index = {
            "metadata": {"total_size": sum(state_dict[key].nbytes for key in weight_map)},
            "weight_map": weight_map,
        }
        names.append(_WEIGHT_FILES[0] + INDEX)
        storage.write_bytes(storage.join(folder, names[-1]), json.dumps(index, indent=2).encode() + b"\n")
        storage.sync(folder)
    return [storage.join(folder, name) for name in names]


def _split(state_dict: Mapping[str, Any], ties: Mapping[str, str], limit: int | None) -> list[OrderedDict[str, Any]]:
    shards: list[OrderedDict[str, Any]] = [OrderedDict()]
    homes: dict[str, OrderedDict[str, Any]] = {}
    filled = 0
    for key, tensor in state_dict.items():
        if key in ties:
            homes[ties[key]][key] = tensor
            continue
        if limit is not None and shards[-1] and filled + tensor.nbytes > limit:
            shards.append(OrderedDict())
            filled = 0
        homes[key] = shards[-1]
        shards[-1][key] = tensor
        filled += tensor.nbytes
    return shards
