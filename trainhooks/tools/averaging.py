"""The mean of several checkpoints, and casts, as recipes that run one tensor at a time."""

from __future__ import annotations

import logging
import math
from collections import OrderedDict
from collections.abc import Mapping, Sequence

import torch

from trainhooks.errors import MismatchError
from trainhooks.tools.entries import Dense, Entry, wide_pieces
from trainhooks.weights.mismatches import summarise
from trainhooks.weights.patterns import subset
from trainhooks.weights.transforms import is_extra_state
from trainhooks.wording import argument

log = logging.getLogger(__name__)


def averaged(models: Mapping[str, Mapping[str, Entry]], dtype: torch.dtype | None) -> OrderedDict[str, Entry]:
    """Average state dicts, given by path and oldest first, and give floating tensors ``dtype``. Ties stay ties.

    Integers are counters or indices, and a mean of those means nothing: they and extra state come from the newest.
    """
    newest_path, newest = list(models.items())[-1]
    for path, model in models.items():
        if odd := [name for name in {**newest, **model} if _form(model.get(name)) != _form(newest.get(name))]:
            raise MismatchError(
                f"{path} and {newest_path} cannot be averaged: they differ in the presence, shape or dtype of "
                f"{summarise(odd)}. Leave those out with {argument('exclude')}."
            )
    result = subset(newest, newest)
    made: dict[tuple[Dense, ...], Dense] = {}
    for name in newest:
        parts = tuple(entry for model in models.values() if isinstance(entry := model[name], Dense))
        if parts and not is_extra_state(name):
            result[name] = made.setdefault(parts, _mean(name, parts, dtype))
    return result


def _form(entry: Entry | None) -> object:
    return (entry.dtype, entry.shape) if isinstance(entry, Dense) else type(entry)


def _mean(name: str, parts: Sequence[Dense], dtype: torch.dtype | None) -> Dense:
    newest = parts[-1]
    if not newest.is_number or not (newest.dtype.is_floating_point or newest.dtype.is_complex):
        return newest
    result = newest.cast(dtype) if dtype else newest

    def compute() -> torch.Tensor:
        values = newest.read() if len(set(parts)) == 1 else _wide_mean(parts)
        if result is not newest:
            _warn_of_overflow(name, values, result.dtype)
        return values.to(result.dtype)

    return Dense(result.dtype, result.shape, compute)


def _wide_mean(parts: Sequence[Dense]) -> torch.Tensor:
    """In double precision, so that the only rounding that shows is the last."""
    wide = torch.complex128 if parts[0].dtype.is_complex else torch.float64
    # The sum starts from minus zero, because 0.0 + -0.0 is 0.0 and would change the sign of a weight that is -0.0.
    total = torch.full(parts[0].shape, -0.0, dtype=wide)
    for part in parts:
        done = 0
        for piece in wide_pieces(part.read()):
            total.view(-1)[done : done + len(piece)] += piece
            done += len(piece)
    return total.div_(len(parts))


def _warn_of_overflow(name: str, values: torch.Tensor, dtype: torch.dtype) -> None:
    limit = torch.finfo(dtype).max
    # torch finds no extremes among 8-bit floats, and those have little room to overflow.
    if values.numel() and values.itemsize > 1:
        extremes = [abs(float(value)) for value in values.aminmax()]
        if any(limit < value < math.inf for value in extremes):
            log.warning("%r has values beyond %.5g, the most that %s holds.", name, limit, dtype)
