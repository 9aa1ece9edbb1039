"""Cut, rename and cast state dicts. Each function returns a new one and shares the tensors that it does not change."""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable, Collection, Hashable, Mapping
from typing import Any

import torch

from trainhooks.errors import UsageError
from trainhooks.tensors.identity import identity
from trainhooks.tensors.names import metadata_of, set_metadata
from trainhooks.weights.patterns import closest, require_state_dict, subset

logger = logging.getLogger(__name__)


def as_floating_dtype(dtype: torch.dtype | str, *, argument: str = "dtype") -> torch.dtype:
    """A floating dtype from itself or from its name, which is all that YAML can give."""
    short = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
    found = getattr(torch, short.get(dtype, dtype.removeprefix("torch.")), None) if isinstance(dtype, str) else dtype
    if not isinstance(found, torch.dtype) or not found.is_floating_point:
        raise UsageError(f"{argument} must be a floating dtype or its name, such as 'bfloat16', not {dtype!r}.")
    return found


def as_device(device: object, *, argument: str) -> torch.device:
    """A device from itself, its name or its index."""
    if isinstance(device, str | int | torch.device):
        try:
            parsed = torch.device(device)
        except RuntimeError as error:
            raise UsageError(f"{argument}={device!r} names no device: {error}") from error
        # Accelerate says 'cpu:0', to which `Tensor.to` would copy what is on the CPU already.
        return torch.device("cpu") if parsed.type == "cpu" else parsed
    raise UsageError(f"{argument} must be a device or its name, such as 'cpu' or 'cuda:0', not {device!r}.")


def as_prefix(prefix: str, *, argument: str) -> str:
    """A module path that ends in a dot, so that it takes whole components; or "", which takes everything."""
    if not isinstance(prefix, str):
        raise UsageError(f"{argument} must be a string, such as 'backbone', not {prefix!r}.")
    return f"{prefix.removesuffix('.')}." if prefix else ""


def names_under(prefix: str, names: Collection[str], *, argument: str) -> list[str]:
    """The names that are `prefix` or lie under it. There must be some."""
    start = as_prefix(prefix, argument=argument)
    found = [name for name in names if f"{name}.".startswith(start)]
    if not found:
        raise UsageError(f"{argument} {prefix!r} matches no key. {closest(f'{start}*', names)}")
    return found


def replace_prefix(name: str, old: str, new: str) -> str:
    """A key or module path with one prefix from `as_prefix` replaced by another, if it has that prefix."""
    dotted = f"{name}." if name else ""
    return (new + dotted[len(old) :])[:-1] if dotted.startswith(old) else name


def rename_keys(
    state_dict: Mapping[str, Any], rename: Callable[[str], str], metadata: Mapping[str, Any] | None, *, action: str
) -> OrderedDict[str, Any]:
    """Rename every key, and refuse to merge two."""
    origins: dict[str, str] = {}
    for name in state_dict:
        new = rename(name)
        if not new:
            raise UsageError(f"{action} leaves nothing of the key {name!r}. Give the path of a module.")
        if origins.setdefault(new, name) != name:
            raise UsageError(
                f"{action} would merge {origins[new]!r} and {name!r} into {new!r}. Exclude one of them first."
            )
    return set_metadata(OrderedDict((new, state_dict[name]) for new, name in origins.items()), metadata)


def rename_prefix(state_dict: Mapping[str, Any], old: str, new: str, *, action: str) -> OrderedDict[str, Any]:
    """Move the keys and module versions under one prefix from `as_prefix` to another."""
    if (metadata := metadata_of(state_dict)) is not None:
        # Those that move come last, so that they win over the entry of the module whose place they take.
        paths = sorted(metadata, key=lambda path: f"{path}.".startswith(old))
        metadata = {replace_prefix(path, old, new): metadata[path] for path in paths}
    return rename_keys(state_dict, lambda name: replace_prefix(name, old, new), metadata, action=action)


def converter(device: torch.device | None, dtype: torch.dtype | None) -> Callable[[Any], Any]:
    """A function that moves tensors and casts the floating ones. Tensors that were tied come out tied."""
    done: dict[Hashable, tuple[torch.Tensor, torch.Tensor]] = {}

    def convert(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        key = identity(value)
        if key not in done:
            done[key] = value, value.to(device=device, dtype=dtype if value.is_floating_point() else None)
        return done[key][1]

    return convert


def is_extra_state(name: str) -> bool:
    """Whether this key holds a module's `get_extra_state()`."""
    return name.rpartition(".")[2] == "_extra_state"


def get_partial_state_dict(state_dict: Mapping[str, Any], prefix: str) -> OrderedDict[str, Any]:
    """The entries under `prefix`, with their names unchanged. `layer1` does not take `layer10`."""
    require_state_dict(state_dict)
    return subset(state_dict, names_under(prefix, state_dict, argument="prefix"))


def process_state_dict(
    state_dict: Mapping[str, Any],
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    prefix_to_remove: str | None = None,
) -> OrderedDict[str, Any]:
    """Drop `_extra_state` entries, take a prefix off the keys that have it, move tensors and cast the floating ones."""
    require_state_dict(state_dict)
    convert = converter(
        None if device is None else as_device(device, argument="device"),
        None if dtype is None else as_floating_dtype(dtype),
    )
    result = subset(state_dict, (name for name in state_dict if not is_extra_state(name)))
    if prefix_to_remove is not None:
        prefix = as_prefix(prefix_to_remove, argument="prefix_to_remove")
        result = rename_prefix(result, prefix, "", action=f"Removing the prefix {prefix_to_remove!r}")
    result.update({name: convert(value) for name, value in result.items()})
    return result


def get_checkpoint_dtype(checkpoint: Mapping[str, Any]) -> torch.dtype | None:
    """The floating dtype that holds the most elements, or None if there is no floating tensor."""
    require_state_dict(checkpoint)
    elements: Counter[torch.dtype] = Counter()
    for value in {identity(value): value for value in checkpoint.values()}.values():
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            elements[value.dtype] += value.numel()
    ranked = elements.most_common()
    if len(ranked) > 1:
        logger.info("Mixed dtypes: %s.", ", ".join(f"{count:,} elements of {dtype}" for dtype, count in ranked))
    return ranked[0][0] if ranked else None
