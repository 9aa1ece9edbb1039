"""Any supported checkpoint as a flat state dict, or as all that it holds."""

import copy
import logging
import os
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from trainhooks import storage
from trainhooks.errors import FormatError
from trainhooks.formats.lazy import LazyWeights
from trainhooks.layouts.codec import Codec, codec_to_read_with
from trainhooks.tensors.names import metadata_of, rename_owner, set_metadata
from trainhooks.weights import sources
from trainhooks.weights.sources import Found, Request

log = logging.getLogger(__name__)

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


def load_weights(
    path: str | os.PathLike[str], *, trusted: bool = False, processor: Codec | None = None
) -> OrderedDict[str, Any]:
    """Read the model's weights from a file, a folder or a checkpoint's prefix, as a flat state dict on the CPU.

    The format is found from the content, and a run folder means its newest good checkpoint. The tensors own their
    memory. No code from the file runs unless it is `trusted`, which TorchScript archives and pickled models need.
    Files that a `processor` of your own wrote in a format of its own need that processor.
    """
    resolved, codec = storage.resolve(path), codec_to_read_with(processor)
    weights = weights_of(sources.read(resolved, Request(trusted, codec=codec)), resolved)
    result = set_metadata(OrderedDict(weights), metadata_of(weights))
    # A processor may hand out views of its file.
    return result if codec is None else copy.deepcopy(result)


def read_checkpoint(path: str | os.PathLike[str], *, trusted: bool = False) -> Any:
    """Read all that a file or folder holds, nested and named as stored. The tensors own their memory."""
    return sources.read(storage.resolve(path), Request(trusted, whole=True)).content


def weights_of(found: Found, path: str) -> Mapping[str, Any]:
    """The state dict that `sources.read` found at `path`, under unwrapped names."""
    weights = found.content
    if not isinstance(weights, Mapping):
        raise FormatError(f"{path} holds a {type(weights).__name__}, not a state dict. Load it with its processor.")
    if found.ours:
        return weights
    if isinstance(weights, LazyWeights):
        return LazyWeights(_unwrapped(weights.outline, path), weights.fetch)
    return _unwrapped(weights, path)


def _unwrapped(weights: Mapping[str, Any], path: str) -> Mapping[str, Any]:
    """Drop the names that wrappers added, as far as that can be known without the receiving model."""

    def without_reserved(owner: str) -> list[str]:
        return [part for part in owner.split(".") if part not in _WRAPPERS] if owner else []

    metadata = metadata_of(weights) or {}
    owners = {str(key).rpartition(".")[0] for key in weights} | set(filter(without_reserved, map(str, metadata)))
    # DDP holds the whole model, so any sibling, even one without weights, shows `module` to be a real child.
    is_ddp = all(without_reserved(owner)[:1] == ["module"] for owner in owners)

    def rename(owner: str) -> str:
        return ".".join(without_reserved(owner)[int(is_ddp) :])

    if all(rename(owner) == owner for owner in owners):
        return weights
    renamed = OrderedDict((rename_owner(str(key), rename), value) for key, value in weights.items())
    if len(renamed) < len(weights):
        log.warning("The names in %s keep their wrappers, because two would be the same without them.", path)
        return weights
    log.info("Removed the names of DDP, compile or checkpointing wrappers from the keys of %s.", path)
    return set_metadata(renamed, {rename(str(owner)): entry for owner, entry in metadata.items()} or None)
