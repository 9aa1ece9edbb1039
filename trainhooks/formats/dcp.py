"""Read `torch.distributed.checkpoint` folders, with no process group and without running code from them."""

import contextlib
import functools
import io
import math
import pickle
from collections.abc import Callable, Mapping
from typing import Any, BinaryIO

import torch
from torch.distributed.checkpoint import metadata as meta
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner

from trainhooks import storage
from trainhooks.compat.torch_dcp import StorageInfo
from trainhooks.compat.versions import DTYPE_NAME, newer_torch_needed, with_version
from trainhooks.errors import DamageError, FormatError, MismatchError, MissingFileError
from trainhooks.formats import pickle_sizes, plain, torch_file
from trainhooks.formats.inside import name_inside
from trainhooks.formats.window import size_of, window

METADATA = ".metadata"
MAX_METADATA_BYTES = 1 << 30

OpenPart = Callable[[str], Any]
"""Gives the open file for a part's name, such as `__0_0.distcp`. It may be asked again, and closes its own files.

For a part that a processor wrote in a format of its own, it gives the part's chunks by key instead.
"""


def part_opener(folder: str, stack: contextlib.ExitStack) -> OpenPart:
    """Opens the parts of another tool's folder, which stay open until `stack` closes."""
    # Parts are opened on demand, after the caller may have handed its stack on.
    opened = stack.enter_context(contextlib.ExitStack())

    @functools.cache
    def open_part(name: str) -> BinaryIO:
        try:
            return opened.enter_context(storage.open_file(storage.join(folder, name)))
        except MissingFileError as error:
            raise DamageError(f"{folder} lacks {name}, which its {METADATA} lists. Copy it again.") from error

    return open_part


class _Pickled:
    """Records how an object was pickled, in place of making it."""

    origin = ""
    args: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *args: Any) -> None:
        self.args = args

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Recorder(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        # A class of its own each time: a pickle can set attributes on whatever it is handed.
        return type("Pickled", (_Pickled,), {"origin": name})


def read_metadata(file: BinaryIO, name: str) -> meta.Metadata:
    """Rebuild a folder's `.metadata`. torch would unpickle it; here nothing that it names is imported or called."""
    with window(file, name) as view:
        if size_of(view) > MAX_METADATA_BYTES:
            raise FormatError(
                f"{name} is over {MAX_METADATA_BYTES >> 20} MiB, the limit for a distributed checkpoint's metadata. "
                "Check the file."
            )
        try:
            pickle_sizes.check(pickled := view.read())
            state = _Recorder(io.BytesIO(pickled)).load().state
            items = {key: _item(item, name) for key, item in state["state_dict_metadata"].items()}
            places = {_index(key.state): _place(at.state, name) for key, at in state["storage_data"].items()}
        except FormatError:
            raise
        except Exception as error:
            raise DamageError(
                f"{name} is cut off, or is not the metadata of a distributed checkpoint ({error!r}). Copy it again."
            ) from error
    metadata = meta.Metadata(items, planner_data=_paths(state.get("planner_data")), storage_data=places)
    return with_version(metadata, state.get("version"))


def _size(pickled: _Pickled) -> torch.Size:
    size = torch.Size(pickled.args[0])
    if any(length < 0 for length in size):
        raise ValueError(f"negative size {size}")
    return size


def _item(pickled: _Pickled, name: str) -> meta.STORAGE_TYPES:
    if pickled.origin == "BytesStorageMetadata":
        return meta.BytesStorageMetadata()
    properties = pickled.state["properties"].state
    dtype_name = (properties["dtype"] if isinstance(properties, dict) else properties[0]).origin
    if (dtype := vars(torch).get(dtype_name)) is None and DTYPE_NAME.fullmatch(dtype_name):
        raise FormatError(f"A tensor in {name} {newer_torch_needed(dtype_name)}")
    if not isinstance(dtype, torch.dtype):
        raise ValueError("unknown dtype")
    chunks = [
        meta.ChunkStorageMetadata(_size(chunk.state["offsets"]), _size(chunk.state["sizes"]))
        for chunk in pickled.state["chunks"]
    ]
    size = _size(pickled.state["size"])
    # A gap would be left as uninitialised memory.
    if sum(math.prod(chunk.sizes) for chunk in chunks) < math.prod(size):
        raise ValueError(f"the chunks of a tensor of shape {tuple(size)} do not cover it")
    return meta.TensorStorageMetadata(meta.TensorProperties(dtype=dtype), size, chunks)


def _paths(planner_data: object) -> dict[str, tuple[str | int, ...]]:
    """Where each flat key was in the nested state, if the default planner flattened it."""
    if not isinstance(planner_data, dict):
        return {}
    return {
        key: path
        for key, path in planner_data.items()
        if isinstance(path, tuple) and path and all(isinstance(part, str | int) for part in path)
    }


def _index(state: dict[str, Any]) -> meta.MetadataIndex:
    offset = state.get("offset")
    return meta.MetadataIndex(state["fqn"], None if offset is None else _size(offset), state.get("index"))


def _place(state: dict[str, Any], name: str) -> StorageInfo:
    if state.get("transform_descriptors"):
        raise FormatError(f"{name} uses the extensions {state['transform_descriptors']}. Save it again without them.")
    offset, length = int(state["offset"]), int(state["length"])
    if min(offset, length) < 0:
        raise ValueError("negative offset")
    return StorageInfo(name_inside(state["relative_path"], name), offset, length)


def read_into(
    metadata: meta.Metadata, open_part: OpenPart, targets: Mapping[str, torch.Tensor], *, foreign: bool = False
) -> None:
    """Fill `targets` by flat key. A DTensor gets its local shard, however the checkpoint was sharded.

    Keys and shapes are checked before anything is written. A `foreign` checkpoint has its CRCs checked too.
    """
    for key, target in targets.items():
        item = metadata.state_dict_metadata.get(key)
        if not isinstance(item, meta.TensorStorageMetadata):
            raise MismatchError(f"The distributed checkpoint has no tensor {key!r}. Check that it is this model's.")
        if item.size != target.shape:
            raise MismatchError(
                f"{key!r} has shape {tuple(item.size)} in the distributed checkpoint, but {tuple(target.shape)} here."
            )
    planner = DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
    planner.set_up_planner(dict(targets), metadata)
    for request in planner.create_local_plan().items:
        if 0 in request.lengths:
            continue
        chunk = _read_item(metadata, open_part, request.storage_index, foreign, trusted=False)
        region = tuple(slice(at, at + n) for at, n in zip(request.storage_offsets, request.lengths, strict=True))
        if not isinstance(chunk, torch.Tensor) or chunk.dim() != len(region) or chunk[region].shape != request.lengths:
            raise DamageError(f"A chunk of {request.storage_index.fqn!r} does not fit {METADATA}. Copy it again.")
        planner.resolve_tensor(request).detach().copy_(chunk[region].detach())


def read_value(
    metadata: meta.Metadata, open_part: OpenPart, key: str, *, foreign: bool = False, trusted: bool = False
) -> Any:
    """Return one item: a plain value, or a whole tensor on the CPU."""
    item = metadata.state_dict_metadata.get(key)
    if item is None:
        raise MismatchError(f"The distributed checkpoint has no {key!r}. Check that it is this model's.")
    if isinstance(item, meta.BytesStorageMetadata):
        return _read_item(metadata, open_part, meta.MetadataIndex(key), foreign, trusted)
    tensor = torch.empty(item.size, dtype=item.properties.dtype, device="cpu")
    read_into(metadata, open_part, {key: tensor}, foreign=foreign)
    return tensor


def meta_tensor(metadata: meta.Metadata, key: str) -> torch.Tensor | None:
    """A tensor with the shape and dtype of this item and no values; None for an item that is not a tensor."""
    item = metadata.state_dict_metadata[key]
    if isinstance(item, meta.BytesStorageMetadata):
        return None
    return torch.empty(item.size, dtype=item.properties.dtype, device="meta")


def outline(metadata: meta.Metadata, value_of: Callable[[str], Any]) -> tuple[dict[Any, Any], Callable[[Any], Any]]:
    """The nested state with a meta tensor for each tensor, and a function that reads any part of it in full."""
    keys: dict[int, str] = {}

    def outline_of(key: str) -> Any:
        if (tensor := meta_tensor(metadata, key)) is None:
            return value_of(key)
        keys[id(tensor)] = key
        return tensor

    def fetch(part: Any) -> Any:
        return plain.map_tensors(part, lambda tensor: value_of(keys[id(tensor)]) if tensor.is_meta else tensor)

    return nest(metadata, outline_of), fetch


def check_crcs(metadata: meta.Metadata, open_part: OpenPart) -> bool:
    """Check every chunk as `torch_file.check_crcs` does a file."""
    checked = True
    for index, place in metadata.storage_data.items():
        name = f"{index.fqn!r} in {place.relative_path}"
        with window(open_part(place.relative_path), name, place.offset, place.length) as view:
            checked &= torch_file.check_crcs(view, name)
    return checked


def _read_item(
    metadata: meta.Metadata, open_part: OpenPart, index: meta.MetadataIndex, foreign: bool, trusted: bool
) -> Any:
    place = metadata.storage_data.get(index)
    if place is None:
        raise DamageError(f"{METADATA} does not say where {index.fqn!r} is stored. Copy the checkpoint again.")
    name, part = f"{index.fqn!r} in {place.relative_path}", open_part(place.relative_path)
    if isinstance(part, Mapping):
        return part[index.fqn]
    with window(part, name, place.offset, place.length) as view:
        return torch_file.read(view, name, foreign=foreign, trusted=trusted)


def nest(metadata: meta.Metadata, value_of: Callable[[str], Any]) -> dict[Any, Any]:
    """Rebuild the nested state that was saved, with `value_of(flat key)` at each leaf."""
    root: dict[Any, Any] = {}
    branches: dict[tuple[str | int, ...], dict[Any, Any]] = {(): root}
    for key in metadata.state_dict_metadata:
        path = (metadata.planner_data or {}).get(key, (key,))
        for depth in range(1, len(path)):
            if path[:depth] not in branches:
                branches[path[:depth]] = branches[path[: depth - 1]][path[depth - 1]] = {}
        branches[path[:-1]][path[-1]] = value_of(key)
    # The planner writes dict keys as strings, so integers are positions in a list. Children go before parents.
    for path, branch in reversed(branches.items()):
        if path and set(branch) == set(range(len(branch))):
            branches[path[:-1]][path[-1]] = [branch[position] for position in range(len(branch))]
    return root
