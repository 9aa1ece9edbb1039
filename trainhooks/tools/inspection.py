"""What one checkpoint holds."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

from trainhooks.layouts.codec import Codec
from trainhooks.tools.entries import Dense, Entry, Other, Skipped, dtype_name, wide_pieces
from trainhooks.tools.reporting import OnProgress, counter
from trainhooks.tools.source import Key, open_source, selected
from trainhooks.tools.trainer_summary import summarise
from trainhooks.weights.patterns import Patterns


@dataclass(frozen=True)
class TensorInfo:
    """One entry of a state dict.

    Attributes:
        name: Its key.
        shape: None for a skipped tensor, and for a value that is no tensor.
        dtype: Such as `"float32"`. For a value that is no tensor, the name of its type.
        values: How many values it has.
        size: The bytes that they take.
        nan: How many are NaN.
        inf: How many are infinite.
        tied_to: The earlier name that holds the same tensor, if there is one.
        skipped: The fingerprint of a frozen tensor that the checkpoint left out. Nothing else is known of it.
    """

    name: str
    shape: tuple[int, ...] | None = None
    dtype: str | None = None
    values: int = 0
    size: int = 0
    nan: int = 0
    inf: int = 0
    tied_to: str | None = None
    skipped: str | None = None


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. The totals count a tied tensor once.

    Attributes:
        path: The path that was read. For a run folder, that is one of its checkpoints.
        values: How many values the tensors have.
        size: The bytes that they take.
        nan: How many values are NaN.
        inf: How many are infinite.
        tensors: One record for each name.
        trainer_state: A read-only summary of what is stored besides the weights, or None. Large values are described
            rather than given.
        config: The run's config, read-only, or None.
    """

    path: str
    values: int
    size: int
    nan: int
    inf: int
    tensors: tuple[TensorInfo, ...]
    trainer_state: Mapping[str, Any] | None
    config: Mapping[str, Any] | None


def inspect(
    path: str | os.PathLike[str],
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    key: Key = None,
    trusted: bool = False,
    processor: Codec | None = None,
    progress: OnProgress = None,
) -> Inspection:
    """Describe a checkpoint's tensors, trainer state and config. Every tensor is read, to count NaN and Inf.

    Args:
        path: Anything that `load_weights` reads. A run folder means its newest good checkpoint.
        include: A glob pattern, or several. Only the names that match are taken.
        exclude: A glob pattern, or several. The names that match are left out.
        key: Where the weights are in a file that has several sets: a key, or a list of keys for a nested one.
        trusted: Unpickle in full, which runs the code that the file names.
        processor: Your own processor, for files that it wrote in a format of its own.
        progress: Called as `progress(label, done, total)` while the work goes on.

    Raises:
        DamageError: The checkpoint is cut off or fails its checksum.
        UsageError: An argument is wrong, or a pattern matches nothing.
    """
    source = open_source(path, trusted=trusted, processor=processor, key=key, progress=progress)
    rows = _rows({name: source.entries[name] for name in selected(list(source.entries), include, exclude)}, progress)
    summary = summarise(source, trusted=trusted)
    own = [row for row in rows if not row.tied_to]
    return Inspection(
        source.path,
        **{total: sum(getattr(row, total) for row in own) for total in ("values", "size", "nan", "inf")},
        tensors=tuple(rows),
        trainer_state=_read_only(summary.trainer_state),
        config=_read_only(summary.config),
    )


class _ReadOnlyDict(dict[str, Any]):
    """Unlike a MappingProxyType, it can be hashed, pickled and written as JSON."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("An Inspection cannot be changed.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)


def _read_only(value: Any) -> Any:
    if isinstance(value, Mapping):
        return _ReadOnlyDict({key: _read_only(item) for key, item in value.items()})
    return tuple(map(_read_only, value)) if isinstance(value, list | tuple) else value


def _rows(entries: Mapping[str, Entry], progress: OnProgress) -> list[TensorInfo]:
    rows: list[TensorInfo] = []
    first: dict[Entry, TensorInfo] = {}
    advance = counter(progress, "Looking for NaN and Inf", len(entries))
    for name, entry in entries.items():
        if isinstance(entry, Dense) and entry in first:
            rows.append(replace(first[entry], name=name, tied_to=first[entry].name))
        else:
            first[entry] = _row(name, entry)
            rows.append(first[entry])
        advance(1)
    return rows


def _row(name: str, entry: Entry) -> TensorInfo:
    if isinstance(entry, Skipped):
        return TensorInfo(name, skipped=entry.fingerprint)
    if isinstance(entry, Other):
        value = entry.value
        if not isinstance(value, torch.Tensor):
            return TensorInfo(name, dtype=type(value).__name__)
        kind = "meta" if value.is_meta else type(value).__name__ if value.layout == torch.strided else "sparse"
        return TensorInfo(name, tuple(value.shape), f"{dtype_name(value.dtype)} ({kind})", value.numel())
    nan = inf = 0
    if entry.is_number and (entry.dtype.is_floating_point or entry.dtype.is_complex):
        for piece in wide_pieces(entry.read()):
            if not piece.sum().isfinite():
                nan, inf = nan + int(piece.isnan().sum()), inf + int(piece.isinf().sum())
    values = math.prod(entry.shape)
    return TensorInfo(name, entry.shape, dtype_name(entry.dtype), values, values * entry.dtype.itemsize, nan, inf)
