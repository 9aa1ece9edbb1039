"""Kernels: steps from one state dict to another, which a config can list."""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from trainhooks.errors import UsageError
from trainhooks.tensors.names import metadata_of
from trainhooks.weights import transforms
from trainhooks.weights.patterns import (
    Patterns,
    as_patterns,
    closest,
    matching_names,
    require_state_dict,
    select,
    subset,
)

# Anything that takes `state_dict=` and returns a state dict.
Kernel = Callable[..., Mapping[str, Any]]


def as_kernels(kernels: Iterable[Kernel] | Kernel | None) -> list[Kernel]:
    """Kernels as a list, from None, one kernel, or any list of them (Hydra's too)."""
    if kernels is None:
        return []
    listed: list[Any] = (
        [*kernels] if isinstance(kernels, Iterable) and not isinstance(kernels, str | Mapping) else [kernels]
    )
    for kernel in listed:
        if not callable(kernel) or isinstance(kernel, type):
            raise UsageError(
                f"checkpoint_kernels holds {kernel!r}, which is no kernel. Give instances, such as "
                "CkptExcludeKernel('head.*'); in a config, each needs a _target_ and must be instantiated."
            )
    return listed


def apply_kernels(kernels: Iterable[Kernel] | Kernel | None, state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    """Run the kernels in order. The state dict that was given keeps its keys, even if a kernel works in place."""
    require_state_dict(state_dict)
    for kernel in as_kernels(kernels):
        state_dict = kernel(state_dict=subset(state_dict, state_dict))
        if not isinstance(state_dict, Mapping):
            raise UsageError(
                f"The kernel {kernel!r} returned {type(state_dict).__name__}. It must return a state dict."
            )
        require_state_dict(state_dict)
    return state_dict


class CkptIncludeKernel:
    """Keep only the keys that match. A pattern that matches nothing is an error."""

    def __init__(self, key_pattern: Patterns) -> None:
        self.key_pattern = as_patterns(key_pattern, argument="key_pattern")

    def __call__(self, state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
        return select(self.key_pattern, state_dict, keep=True, argument="CkptIncludeKernel")


class CkptExcludeKernel:
    """Drop the keys that match. A pattern that matches nothing is an error."""

    def __init__(self, key_pattern: Patterns) -> None:
        self.key_pattern = as_patterns(key_pattern, argument="key_pattern")

    def __call__(self, state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
        return select(self.key_pattern, state_dict, keep=False, argument="CkptExcludeKernel")


class CkptRenameKernel:
    """Replace the prefix `old` by `new`, in whole components; either may be "". With `regex`, do as `re.sub` does.

    Matching no key, or merging two, is an error.
    """

    def __init__(self, old: str, new: str, regex: bool = False) -> None:
        transforms.as_prefix(old, argument="CkptRenameKernel's old")
        transforms.as_prefix(new, argument="CkptRenameKernel's new")
        self.old, self.new, self.regex = old, new, regex
        if regex:
            try:
                re.sub(old, new, "")
            except (re.error, IndexError) as error:
                raise UsageError(f"CkptRenameKernel({old!r}, {new!r}) is no valid substitution: {error}.") from error

    def __call__(self, state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
        return renamed(self, state_dict, argument="CkptRenameKernel")


def renamed(kernel: CkptRenameKernel, state_dict: Mapping[str, Any], *, argument: str) -> OrderedDict[str, Any]:
    """Apply a rename. Errors call it `argument`."""
    require_state_dict(state_dict)
    action = f"{argument}({kernel.old!r}, {kernel.new!r})"
    if not kernel.regex:
        transforms.names_under(kernel.old, state_dict, argument=f"{argument} prefix")
        old, new = (transforms.as_prefix(prefix, argument=action) for prefix in (kernel.old, kernel.new))
        return transforms.rename_prefix(state_dict, old, new, action=action)
    if not any(re.search(kernel.old, name) for name in state_dict):
        raise UsageError(f"{action} matches no key. {closest(kernel.old, state_dict)}")
    names = {name: re.sub(kernel.old, kernel.new, name) for name in state_dict}
    if (metadata := metadata_of(state_dict)) is not None:
        # An expression is written for keys, so each module's version follows the keys that it owns.
        owners = {name.rpartition(".")[0]: new.rpartition(".")[0] for name, new in names.items()}
        metadata = {**metadata, **{new: metadata[path] for path, new in owners.items() if path in metadata}}
    return transforms.rename_keys(state_dict, names.__getitem__, metadata, action=action)


class CkptCastKernel:
    """Cast the floating tensors that match. Integers, extra state and non-tensors stay as they are."""

    def __init__(self, dtype: torch.dtype | str, key_pattern: Patterns = "*") -> None:
        self.dtype = transforms.as_floating_dtype(dtype)
        self.key_pattern = as_patterns(key_pattern, argument="key_pattern")

    def __call__(self, state_dict: Mapping[str, Any]) -> OrderedDict[str, Any]:
        require_state_dict(state_dict)
        convert = transforms.converter(None, self.dtype)
        result = subset(state_dict, state_dict)
        for name in matching_names(self.key_pattern, state_dict, argument="CkptCastKernel"):
            if not transforms.is_extra_state(name):
                result[name] = convert(result[name])
        return result
