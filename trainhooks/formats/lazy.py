"""A state dict whose tensors stay in their files until they are asked for."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any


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
