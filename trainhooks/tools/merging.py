"""Put the frozen base back into a checkpoint that left it out. Each tensor must have the stored fingerprint."""

from __future__ import annotations

import itertools
from collections import OrderedDict, defaultdict
from collections.abc import Iterable, Mapping

import torch

from trainhooks.errors import MismatchError
from trainhooks.tensors.fingerprints import fingerprint
from trainhooks.tools.entries import Dense, Entry, Other, Skipped
from trainhooks.tools.reporting import OnProgress, counter
from trainhooks.tools.source import Source
from trainhooks.weights.mismatches import summarise
from trainhooks.weights.patterns import subset
from trainhooks.wording import argument

# Training may have loaded the base in another precision than its file has.
_PRECISIONS = (None, torch.float32, torch.bfloat16, torch.float16)


class Base:
    """A base model, whose tensors are found by content: its file may lack a prefix, or the second name of a tie."""

    def __init__(self, source: Source, progress: OnProgress) -> None:
        self._progress = progress
        self._path = source.path
        self._entries = {name: entry for name, entry in source.entries.items() if not isinstance(entry, Skipped)}
        self._seen: dict[tuple[Entry, torch.dtype | None], tuple[str, Dense | Other]] = {}
        self._found: dict[tuple[str, str], Dense | Other] = {}

    def merged(self, entries: Mapping[str, Entry], source: str) -> OrderedDict[str, Entry]:
        wanted = [(name, entry.fingerprint) for name, entry in entries.items() if isinstance(entry, Skipped)]
        # Tensors of the same name are tried first, which usually spares hashing the rest of the base.
        for names in ([name for name, _ in wanted if name in self._entries], list(self._entries)):
            for dtype in _PRECISIONS:
                if missing := [item for item in wanted if item not in self._found]:
                    self._search(missing, names, dtype)
        if lost := [item[0] for item in wanted if item not in self._found]:
            raise MismatchError(
                f"{self._path} is not the base that {source} was trained on: no tensor in it has the fingerprint of "
                f"{summarise(lost)}. Give {argument('base')} the weights that the run started from."
            )
        result = subset(entries, entries)
        result.update({item[0]: self._found[item] for item in wanted})
        return result

    def _search(self, wanted: Iterable[tuple[str, str]], names: list[str], dtype: torch.dtype | None) -> None:
        holders: defaultdict[str, dict[str, Dense | Other]] = defaultdict(dict)
        advance = counter(self._progress, "Checking the base", len(names))
        for name in names:
            digest, entry = self._hashed(self._entries[name], dtype)
            holders[digest][name] = entry
            advance(1)
        for name, digest in wanted:
            if candidates := holders.get(digest):
                self._found[name, digest] = _choose(name, candidates)

    def _hashed(self, entry: Dense | Other, dtype: torch.dtype | None) -> tuple[str, Dense | Other]:
        cast = entry.cast(dtype) if dtype and isinstance(entry, Dense) else entry
        key = entry, None if cast is entry else dtype
        if key not in self._seen:
            self._seen[key] = fingerprint(cast.read()), cast
        return self._seen[key]


def _choose(name: str, candidates: Mapping[str, Dense | Other]) -> Dense | Other:
    """All hold the right values. What is left to decide is which names end up tied."""
    if name in candidates:
        return candidates[name]
    nearest = max(candidates, key=lambda other: _shared_ending(name, other))
    entry = candidates[nearest]
    renamed = name.endswith(f".{nearest}") or nearest.endswith(f".{name}")
    if isinstance(entry, Other) or renamed or (len(entry.shape) > 1 and len(set(candidates.values())) == 1):
        return entry
    # Vectors of zeros or ones are equal without being tied.
    return Dense(entry.dtype, entry.shape, entry.read)


def _shared_ending(name: str, other: str) -> int:
    pairs = zip(reversed(name.split(".")), reversed(other.split(".")), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
