"""A metric's values, thinned to what a chart can show without losing a spike or a NaN."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from trainhooks.journal.lines import COUNTERS, Row

# The most are finer than a chart's pixels. A page of very many curves gives each fewer.
_MOST_STRETCHES = 1000
_FEWEST_STRETCHES = 40
_MEAN_POINTS = 250


@dataclass(frozen=True)
class Hole:
    """``count`` values from ``first`` to ``last`` are not finite, starting with ``value``."""

    first: int
    last: int
    count: int
    value: str


@dataclass(frozen=True)
class Curve:
    """Each point was really reported. ``y`` is None at a hole. Only a thinned curve has means."""

    x: list[int]
    y: list[float | None]
    mean_x: list[int]
    mean_y: list[float]
    holes: list[Hole]


def curves_of(rows: Sequence[Row], axis: str, stretches_in_all: int) -> dict[str, Curve]:
    columns: defaultdict[str, tuple[list[int], list[float]]] = defaultdict(lambda: ([], []))
    for row in rows:
        place = row[axis]
        for key, value in row.items():
            if key not in COUNTERS:
                x, y = columns[key]
                x.append(place)
                y.append(value)
    stretches = min(max(stretches_in_all // (len(columns) or 1), _FEWEST_STRETCHES), _MOST_STRETCHES)
    return {key: _thinned(x, np.array(y, dtype=np.float64), stretches) for key, (x, y) in columns.items()}


def _thinned(x: Sequence[int], y: NDArray[np.float64], stretches: int) -> Curve:
    """Keep both ends, and of each stretch its lowest and highest value and the first that is not finite."""
    is_finite, is_long = np.isfinite(y), len(y) > 2 * stretches
    kept, holes = {0, len(y) - 1}, []
    for start, end in _cut(len(y), stretches if is_long else len(y)):
        good, bad = (start + np.flatnonzero(mask) for mask in (is_finite[start:end], ~is_finite[start:end]))
        if len(good):
            kept |= {int(good[y[good].argmin()]), int(good[y[good].argmax()])}
        if len(bad):
            kept.add(int(bad[0]))
            value = "NaN" if np.isnan(y[bad[0]]) else "Inf" if y[bad[0]] > 0 else "-Inf"
            holes.append(Hole(x[bad[0]], x[bad[-1]], len(bad), value))
    means = []
    for start, end in _cut(len(y), min(stretches, _MEAN_POINTS)) if is_long else ():
        if len(values := y[start:end][is_finite[start:end]]):
            # Dividing first keeps the sum of huge values finite.
            means.append((x[(start + end) // 2], _rounded((values / len(values)).sum())))
    order = sorted(kept)
    return Curve(
        [x[index] for index in order],
        [_rounded(y[index]) if is_finite[index] else None for index in order],
        [place for place, _ in means],
        [mean for _, mean in means],
        holes,
    )


def _cut(length: int, pieces: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(length * number // pieces for number in range(pieces + 1)))


def _rounded(value: float) -> float:
    return float(f"{value:.7g}")
