"""Which weights differ between two checkpoints, and by how much."""

from __future__ import annotations

import math
import os
from dataclasses import dataclass, replace
from numbers import Real

import torch

from trainhooks.errors import UsageError
from trainhooks.layouts.codec import Codec
from trainhooks.tensors.fingerprints import fingerprint
from trainhooks.tools.entries import Dense, Entry, Skipped, dtype_name, shape_text, wide_pieces
from trainhooks.tools.reporting import OnProgress, counter
from trainhooks.tools.source import Key, open_source, selected
from trainhooks.weights.patterns import Patterns
from trainhooks.wording import argument

_STRUCTURAL = ("only in A", "only in B", "shape")


@dataclass(frozen=True)
class Difference:
    """One name whose value differs. The four numbers are None where the two cannot be compared value by value.

    Attributes:
        name: The key in the state dict.
        kind: `"only in A"`, `"only in B"`, `"shape"`, `"dtype"`, `"values"`, or `"bits"` for equal values that are
            stored differently, such as 0.0 and -0.0.
        a: What the first checkpoint has, such as `"float32 2x6"`, or None if it lacks the name.
        b: The same for the second.
        changed: How many values differ by more than the tolerance. NaN equals NaN.
        values: How many values the tensor has.
        max_abs: The largest change of one value.
        relative: The norm of the change, divided by the norm of the tensor in `a`.
    """

    name: str
    kind: str
    a: str | None
    b: str | None
    changed: int | None = None
    values: int | None = None
    max_abs: float | None = None
    relative: float | None = None


@dataclass(frozen=True)
class _Tolerance:
    atol: float
    rtol: float


@dataclass(frozen=True)
class Comparison:
    """What `diff` found.

    Attributes:
        a: The path that was read. For a run folder, that is one of its checkpoints.
        b: The same for the second.
        same: How many names do not differ.
        differences: Missing names and other shapes first, then the largest relative change.
    """

    a: str
    b: str
    same: int
    differences: tuple[Difference, ...]

    @property
    def identical(self) -> bool:
        """Whether nothing differs: in any bit, or by more than the tolerance if one was given."""
        return not self.differences

    def __bool__(self) -> bool:
        """`if diff(a, b):` can be read either way, so it is refused."""
        raise TypeError("A Comparison is neither true nor false. Use its .identical or its .differences.")


def diff(
    a: str | os.PathLike[str],
    b: str | os.PathLike[str],
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    key: Key = None,
    key_a: Key = None,
    key_b: Key = None,
    atol: float | None = None,
    rtol: float | None = None,
    trusted: bool = False,
    processor: Codec | None = None,
    progress: OnProgress = None,
) -> Comparison:
    """Compare the weights of two checkpoints in any formats: bit for bit, unless a tolerance is given.

    Args:
        a: Anything that `load_weights` reads. A run folder means its newest good checkpoint.
        b: The checkpoint to compare it with.
        include: A glob pattern, or several. Only the names that match are taken.
        exclude: A glob pattern, or several. The names that match are left out.
        key: Where the weights are in a file that has several sets: a key, or a list of keys for a nested one.
        key_a: As `key`, for `a` alone.
        key_b: As `key`, for `b` alone.
        atol: With either tolerance, values within `atol + rtol * abs(a)` are the same, whatever their dtypes.
        rtol: The relative part of that tolerance.
        trusted: Unpickle in full, which runs the code that the file names.
        processor: Your own processor, for files that it wrote in a format of its own.
        progress: Called as `progress(label, done, total)` while the work goes on.

    Raises:
        DamageError: A checkpoint is cut off or fails its checksum.
        UsageError: An argument is wrong, or a pattern matches nothing.
    """
    tolerance = None if atol is None and rtol is None else _Tolerance(_margin(atol, "atol"), _margin(rtol, "rtol"))
    first = open_source(a, trusted=trusted, processor=processor, key=key if key_a is None else key_a, progress=progress)
    second = open_source(
        b, trusted=trusted, processor=processor, key=key if key_b is None else key_b, progress=progress
    )
    names = selected(list({**first.entries, **second.entries}), include, exclude)
    differences, advance = [], counter(progress, "Comparing", len(names))
    for name in names:
        if found := _compare(name, first.entries.get(name), second.entries.get(name), tolerance):
            differences.append(found)
        advance(1)
    differences.sort(key=_importance)
    return Comparison(first.path, second.path, len(names) - len(differences), tuple(differences))


def _margin(value: object, name: str) -> float:
    if value is None:
        return 0.0
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise UsageError(f"{argument(name)} takes a number from 0 up, not {value!r}.")
    return float(value)


def _compare(name: str, a: Entry | None, b: Entry | None, tolerance: _Tolerance | None) -> Difference | None:
    found = Difference(name, "values", _describe(a), _describe(b))
    if a is None or b is None:
        return replace(found, kind="only in B" if a is None else "only in A")
    if not (isinstance(a, Dense) and isinstance(b, Dense) and a.is_number and b.is_number):
        return None if _fingerprint(a) == _fingerprint(b) else found
    if a.shape != b.shape:
        return replace(found, kind="shape")
    first, second = a.read(), b.read()
    if a.dtype == b.dtype and fingerprint(first) == fingerprint(second):
        return None
    found = _measure(found, first, second, tolerance or _Tolerance(0.0, 0.0))
    if tolerance is not None:
        return found if found.changed else None
    # Equal values may still differ in their bits: a zero's sign, or a NaN's payload.
    return replace(found, kind="dtype" if a.dtype != b.dtype else "values" if found.changed else "bits")


def _measure(found: Difference, first: torch.Tensor, second: torch.Tensor, tolerance: _Tolerance) -> Difference:
    changed, largest, moved, norm = 0, torch.zeros((), dtype=torch.float64), 0.0, 0.0
    if first.numel():
        for a, b in zip(wide_pieces(first), wide_pieces(second), strict=True):
            equal = (a == b) | (a.isnan() & b.isnan())
            distance, magnitude = (b - a).abs().masked_fill_(equal, 0), a.abs().nan_to_num_(0, 0)
            changed += int((~(distance <= tolerance.atol + tolerance.rtol * magnitude)).sum())
            largest = torch.maximum(largest, distance.max())
            moved, norm = moved + float(distance.square().sum()), norm + float(magnitude.square().sum())
    if first.dtype == second.dtype == torch.int64 and not (tolerance.atol or tolerance.rtol):
        # Doubles cannot tell large integers apart.
        changed = int((first != second).sum())
    relative = math.sqrt(moved / norm) if norm else math.inf if moved else 0.0
    return replace(found, changed=changed, values=first.numel(), max_abs=float(largest), relative=relative)


def _fingerprint(entry: Entry) -> str:
    return entry.fingerprint if isinstance(entry, Skipped) else fingerprint(entry.read())


def _describe(entry: Entry | None) -> str | None:
    if entry is None:
        return None
    if isinstance(entry, Dense):
        return f"{dtype_name(entry.dtype)} {shape_text(entry.shape)}"
    return "skipped" if isinstance(entry, Skipped) else type(entry.value).__name__


def _importance(difference: Difference) -> tuple[bool, float]:
    """Keys and shapes first, then the largest change."""
    relative = difference.relative or 0.0
    return difference.kind not in _STRUCTURAL, -math.inf if math.isnan(relative) else -relative
