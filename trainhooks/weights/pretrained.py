"""Get a state dict from a path: choose the file, pick the nested entry, run the kernels."""

import copy
import logging
import os
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import torch

from trainhooks import storage
from trainhooks.errors import DamageError, FormatError, MismatchError, MissingFileError, UsageError
from trainhooks.tensors.names import unwrapped_state_dict
from trainhooks.weights.kernels import Kernel, apply_kernels, as_kernels
from trainhooks.weights.mismatches import summarise
from trainhooks.weights.reading import load_weights, read_checkpoint
from trainhooks.weights.transforms import as_device, converter

logger = logging.getLogger(__name__)

PathLike = str | os.PathLike[str]
Keys = str | int | Iterable[str | int] | None


def load_checkpoint(
    path_list: PathLike | Iterable[PathLike],
    pick_recursive_keys: Keys = None,
    map_location: torch.device | str | None = "cpu",
    *,
    trusted: bool = False,
) -> Any:
    """The content of the first path that exists, or its entry under `pick_recursive_keys`.

    A path that exists but cannot be read is an error, and never a reason to try the next.
    """
    move = _mover(map_location)
    listed = (
        [path_list] if isinstance(path_list, str | os.PathLike) or not isinstance(path_list, Iterable) else path_list
    )
    paths = [storage.resolve(path) for path in listed]
    if not paths:
        raise UsageError("path_list is empty. Give at least one path.")
    path = next((path for path in paths if storage.kind(path) is not None), None)
    if path is None:
        raise MissingFileError(f"None of the paths in path_list exists: {', '.join(paths)}.")
    content = _pick(read_checkpoint(path, trusted=trusted), pick_recursive_keys, path, "pick_recursive_keys")
    logger.info("Read the checkpoint %s.", path)
    return move(content)


def get_state_dict(checkpoint: Any, ckpt_state_dict_keys: Keys) -> Any:
    """`checkpoint[key][next_key]...`; a wrong key lists those present. A module gives its own state dict."""
    if isinstance(checkpoint, torch.nn.Module):
        return unwrapped_state_dict(checkpoint)
    return _pick(checkpoint, ckpt_state_dict_keys, "checkpoint", "ckpt_state_dict_keys")


def load_checkpoint_and_apply_kernels(
    checkpoint_path: PathLike,
    checkpoint_kernels: Iterable[Kernel] | None = None,
    ckpt_state_dict_keys: Keys = None,
    map_location: torch.device | str | None = "cpu",
    *,
    trusted: bool = False,
) -> Mapping[str, Any]:
    """Read a state dict and run the kernels on it. Without keys, take "state_dict" or whatever `load_weights` finds."""
    move, kernels = _mover(map_location), as_kernels(checkpoint_kernels)
    path = storage.resolve(checkpoint_path)
    if ckpt_state_dict_keys is None:
        state_dict = _default_weights(path, trusted)
    else:
        state_dict = _pick(read_checkpoint(path, trusted=trusted), ckpt_state_dict_keys, path, "ckpt_state_dict_keys")
        if not isinstance(state_dict, Mapping):
            raise MismatchError(
                f"ckpt_state_dict_keys leads to a {type(state_dict).__name__} in {path}, not to a state dict. "
                "Correct it, or leave it out to have the weights found."
            )
    logger.info("Read weights from %s.", path)
    return apply_kernels(kernels, move(state_dict))


def load_checkpoint_from_pytorch_model(input_dir: PathLike) -> Mapping[str, Any]:
    """The weights in a Hugging Face folder, single or sharded, `.bin` or safetensors."""
    return load_weights(input_dir)


def get_default_model_resource_dir(model_file_path: PathLike) -> Path:
    """The `params` folder beside a model's file. Pass `__file__`, from a checkout or an installed package."""
    # Links are not followed: in a tree of links, the resources are beside the link and not beside its target.
    return Path(model_file_path).absolute().parent / "params"


def _default_weights(path: str, trusted: bool) -> Mapping[str, Any]:
    try:
        return load_weights(path, trusted=trusted)
    except DamageError:
        raise
    except FormatError as error:
        failure = error
    # Configs written for SAM 2 count on its default key, also where the file holds an averaged model beside it.
    content = read_checkpoint(path, trusted=trusted)
    weights = content.get("state_dict") if isinstance(content, Mapping) else None
    if isinstance(weights, Mapping) and any(isinstance(value, torch.Tensor) for value in weights.values()):
        logger.info("Of the sets of weights in %s, taking the one under the default key 'state_dict'.", path)
        return weights
    raise failure


def _pick(content: Any, keys: Keys, where: str, argument: str) -> Any:
    if keys is None:
        return content
    for key in [keys] if isinstance(keys, str | int) else keys:
        if isinstance(content, Mapping):
            found = key in content
            present = f"Its keys are {summarise([str(name) for name in content], 20)}." if content else "It is empty."
            if not found and content and all(isinstance(value, torch.Tensor) for value in content.values()):
                present += f" That is a state dict already, so take {key!r} out of {argument}."
        elif isinstance(content, Sequence) and not isinstance(content, str | bytes):
            found = isinstance(key, int) and -len(content) <= key < len(content)
            present = f"It is a list of {len(content)} items."
        else:
            found, present = False, f"It is a {type(content).__name__}."
        if not found:
            raise MismatchError(f"{argument} asks for {key!r}, which {where} lacks. {present}")
        content, where = content[key], f"{where}[{key!r}]"
    return content


def _mover(map_location: torch.device | str | None) -> Callable[[Any], Any]:
    """A function that puts every tensor of a nested value on the device. Files are always read to the CPU."""
    device = as_device("cpu" if map_location is None else map_location, argument="map_location")
    if device.type == "cpu":
        return lambda content: content
    convert = converter(device, None)

    def move(content: Any) -> Any:
        if isinstance(content, MutableMapping):
            moved = copy.copy(content)  # keeps `_metadata`
            moved.update({key: move(value) for key, value in content.items()})
            return moved
        return type(content)(map(move, content)) if type(content) in (list, tuple) else convert(content)

    return move
