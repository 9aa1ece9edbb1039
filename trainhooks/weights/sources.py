"""From a path to what is stored there: our own checkpoints, and the files and folders of other tools."""

import contextlib
import logging
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import torch

from trainhooks import storage
from trainhooks.errors import DamageError, MissingFileError
from trainhooks.folder.catalogue import TRAINER_STATE_MARK, Record
from trainhooks.folder.locate import locate, read_newest_whole
from trainhooks.folder.outputs import is_output_weights, output_source, weights_name
from trainhooks.formats import detect, huggingface, long_lists, mindspore, plain, torch_file, zero_folder
from trainhooks.formats.foreign_state import model_file
from trainhooks.formats.lazy import LazyWeights
from trainhooks.formats.manifest import MODEL, TRAINER_STATE
from trainhooks.formats.nesting import find_weights
from trainhooks.formats.window import size_of
from trainhooks.layouts.codec import Codec, has_own_format
from trainhooks.layouts.loose import CopiedPair, read_output
from trainhooks.layouts.reader import Reader, is_spread
from trainhooks.layouts.sharded import is_sharded
from trainhooks.weights.transforms import is_extra_state

log = logging.getLogger(__name__)

_DCP_METADATA = ".metadata"
_ACCELERATE_DCP = "pytorch_model_fsdp_0"


@dataclass(frozen=True)
class Request:
    trusted: bool
    whole: bool = False
    """Everything in the file, nested as stored, rather than only the weights, flat."""
    lazy: bool = False
    """Tensors may be mapped, or read when they are asked for."""
    partial: bool = False
    """The caller deals with skipped tensors, and needs no warning of them."""
    codec: Codec | None = None
    """The processor that wrote the files, where it has a format of its own."""


@dataclass(frozen=True)
class Found:
    content: Any
    ours: bool = False
    """Our own files hold unwrapped names already."""
    record: Record | None = None


def read(path: str, request: Request) -> Found:
    if records := locate(path):
        return _read_ours(path, records, request)
    if storage.kind(path) == "folder":
        return _read_folder(path, request)
    folder = storage.parent(path)
    if is_output_weights(path):
        return _read_folder(folder, request)
    if has_own_format(request.codec, MODEL) and (weights := _read_own_format(path, request)) is not None:
        return Found(weights, ours=True)
    if zero_folder.is_part(path) and not request.whole:
        return _read_zero(folder, request)
    if not (request.whole and storage.kind(path) == "file"):
        path = model_file(path)
    if storage.basename(path) == _DCP_METADATA:
        return _read_folder(folder, request)
    return Found(_read_file(path, request))


def _read_ours(path: str, records: list[Record], request: Request) -> Found:
    wants_trainer_state = request.whole and TRAINER_STATE_MARK in storage.basename(path)

    def read_one(record: Record) -> Any:
        with contextlib.ExitStack() as stack:
            reader = Reader(record, stack, request.codec, trusted=request.trusted, mapped=request.lazy)
            if wants_trainer_state and is_sharded(record):
                shards = reader.shards(TRAINER_STATE)
                return {key: shards.value(key) for key in shards.keys}
            if wants_trainer_state:
                return plain.decode(long_lists.unpacked(reader.trainer_tree))
            if request.whole or not (request.lazy and is_spread(record)):
                return reader.weights()
            weights = reader.lazy_weights()
            weakref.finalize(weights.fetch, stack.pop_all().close)
            return weights

    whole = read_newest_whole(path, records, read_one)
    if (skipped := whole.record.manifest.skipped) and not (wants_trainer_state or request.partial):
        log.warning(
            "%s is partial: it left out %d tensors that were frozen. `trainhooks export --base` puts them back.",
            whole.record.path,
            skipped,
        )
    return Found(whole.result, ours=True, record=whole.record)


def _read_own_format(path: str, request: Request) -> Any:
    """A file that the user's processor wrote, as its suffix or the trainer state beside it shows. Else None."""
    pair = CopiedPair.at(path, request.codec)
    if pair.model_path is None:
        return None
    stored = pair.trainer_state()
    return pair.weights(stored) if stored or not pair.model_path.endswith(detect.WEIGHT_ENDINGS) else None


def _read_folder(folder: str, request: Request) -> Found:
    names = storage.names(folder)
    if _DCP_METADATA in names:
        return Found(_read_dcp(folder, request))
    if (weights := read_output(folder, request.codec, trusted=request.trusted, mapped=request.lazy)) is not None:
        return Found(weights, ours=True)
    if (path := huggingface.weights_file(folder) or mindspore.newest_step(folder)) is not None:
        return Found(_read_file(path, request))
    if request.codec is not None and (name := weights_name(request.codec.model_suffix)) in names:
        return Found(CopiedPair.at(storage.join(folder, name), request.codec).weights(None), ours=True)
    if (save := zero_folder.find(folder, names)) is not None:
        return _read_zero(save, request)
    if _ACCELERATE_DCP in names and "pytorch_model_fsdp_1" not in names:
        return _read_folder(storage.join(folder, _ACCELERATE_DCP), request)
    if any(name.endswith(".distcp") and name.startswith("__") for name in names):
        raise DamageError(f"{folder} lacks {_DCP_METADATA}: the save did not finish, or a copy left out hidden files.")
    if (source := output_source(folder)) is not None:
        raise MissingFileError(f"{folder} has no weights yet: {source} is partial or sharded. Let the run finish.")
    files = [name for name in names if name.endswith(detect.WEIGHT_ENDINGS) or name.startswith("pytorch_model")]
    raise MissingFileError(
        f"{folder} holds no checkpoint of ours, model.safetensors, pytorch_model.bin, shard index, {_DCP_METADATA} or "
        "checkpoint_<step>.ckpt. "
        + (f"Give the path of one of its files: {', '.join(files[:12])}." if files else "Check the path.")
    )


def _read_zero(folder: str, request: Request) -> Found:
    weights = zero_folder.read(folder, trusted=request.trusted)
    return Found(weights if request.lazy and not request.whole else weights.whole())


def _read_file(path: str, request: Request) -> Any:
    with storage.open_file(path) as file:
        found = detect.identify(file, path)
        if found == "json":
            return huggingface.read_shards(file, path, trusted=request.trusted, mapped=request.lazy)
        if request.whole:
            return detect.read_file(file, path, trusted=request.trusted, mapped=request.lazy)
        if found == "torch" and not (request.lazy or request.trusted):
            weights = _read_only_weights(file, path)
        else:
            weights = find_weights(detect.read_file(file, path, trusted=request.trusted, mapped=request.lazy), path)
    # An export or a copy of one of our files has no manifest to say that its extra state is encoded.
    weights.update({key: plain.decode(value) for key, value in weights.items() if is_extra_state(key)})
    return weights


def _read_only_weights(file: BinaryIO, path: str) -> Any:
    """Private tensors from a zip file, without bringing the optimizer state beside them into memory."""
    weights = find_weights(torch_file.read(file, path), path)
    tensors = {key: value for key, value in weights.items() if isinstance(value, torch.Tensor)}
    if len(tensors) == len(weights) and all(_is_ordinary(tensor) for tensor in tensors.values()):
        stores = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors.values()}
        # Copying out of a mapping holds the weights twice for a moment, which pays only when the file is larger still.
        if 2 * sum(store.nbytes() for store in stores.values()) < size_of(file):
            copies = {address: store.clone() for address, store in stores.items()}
            for key, tensor in tensors.items():
                copy = copies[tensor.untyped_storage().data_ptr()]
                weights[key] = tensor.new_empty(0).set_(copy, tensor.storage_offset(), tensor.shape, tensor.stride())
            return weights
    return find_weights(torch_file.read(file, path, mapped=False, checked=True), path)


def _is_ordinary(tensor: torch.Tensor) -> bool:
    special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj() or tensor.is_neg()
    return type(tensor) is torch.Tensor and tensor.layout == torch.strided and not special


def _read_dcp(folder: str, request: Request) -> Any:
    # Importing torch.distributed.checkpoint takes a second, and few reads need it.
    from trainhooks.formats import dcp

    with contextlib.ExitStack() as stack:
        open_part = dcp.part_opener(folder, stack)
        metadata = dcp.read_metadata(open_part(_DCP_METADATA), storage.join(folder, _DCP_METADATA))
        value_of = partial(dcp.read_value, metadata, open_part, foreign=True, trusted=request.trusted)
        if request.whole:
            return dcp.nest(metadata, value_of)
        outline, fetch = dcp.outline(metadata, value_of)
        outline = find_weights(outline, folder)
        if not request.lazy:
            return fetch(outline)
        weakref.finalize(fetch, stack.pop_all().close)
    return LazyWeights(outline, fetch)
