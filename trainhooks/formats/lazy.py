"""A state dict whose tensors stay in their files until they are asked for."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch

from trainhooks.compat.torch_modules import metadata_of, set_metadata


class LazyWeights(Mapping[str, Any]):
    """Reads a tensor each time that it is asked for. `outline` has a meta tensor in the place of each."""

    def __init__(self, outline: Mapping[str, Any], fetch: Callable[[Any], Any]) -> None:
        self.outline = outline
        self.fetch = fetch

    def __getitem__(self, key: str) -> Any:
        return self.fetch(self.outline[key])

    def __contains__(self, key: object) -> bool:
        return key in self.outline

    def __iter__(self) -> Iterator[str]:
        return iter(self.outline)

    def __len__(self) -> int:
        return len(self.outline)

    def unread(self) -> list[str]:
        """The keys whose tensors are not in memory."""
        return [key for key, value in self.outline.items() if isinstance(value, torch.Tensor) and value.is_meta]

    def whole(self) -> OrderedDict[str, Any]:
        """Everything at once, with its ties."""
        read = {key: self.fetch(value) for key, value in {id(value): value for value in self.outline.values()}.items()}
        return set_metadata(
            OrderedDict((key, read[id(value)]) for key, value in self.outline.items()), metadata_of(self)
        )

    def with_blanks(self) -> OrderedDict[str, Any]:
        """The outline for a writer that fetches each tensor in its turn."""
        return with_blanks(set_metadata(OrderedDict(self.outline), metadata_of(self)), self.unread())


def with_blanks(outline: OrderedDict[str, Any], keys: Collection[str]) -> OrderedDict[str, Any]:
    """A copy with CPU tensors at `keys` that have the shapes, dtypes and ties, and take address space but no memory."""
    state, blanks = copy.copy(outline), dict[int, torch.Tensor]()
    for key in keys:
        if id(tensor := outline[key]) not in blanks:
            # Not torch.empty, which touches every page under use_deterministic_algorithms.
            memory = torch.UntypedStorage(tensor.numel() * tensor.itemsize, device="cpu")
            blanks[id(tensor)] = torch.empty(0, dtype=tensor.dtype, device="cpu").set_(memory).view(tensor.shape)
        state[key] = blanks[id(tensor)]
    return state


class Deferred:
    """Makes the outline of `LazyWeights` from tensors that come from several places."""

    def __init__(self) -> None:
        self._makers: dict[int, tuple[torch.Tensor, Callable[[], Any]]] = {}

    def add(self, form: torch.Tensor, make: Callable[[], Any]) -> torch.Tensor:
        """A meta tensor like `form`, for which `fetch` will call `make`."""
        stand_in = torch.empty(form.shape, dtype=form.dtype, device="meta")
        self._makers[id(stand_in)] = stand_in, make
        return stand_in

    def fetch(self, value: Any) -> Any:
        return self._makers[id(value)][1]() if id(value) in self._makers else value
