"""Marks: small values that are equal as long as what they stand for is unchanged, and keep none of it alive."""

from __future__ import annotations

import functools
import gc
import itertools
import marshal
import operator
import types
from collections.abc import Collection, Hashable, Iterator
from typing import Any

import numpy as np
import torch
import xxhash

from trainhooks.compat.training import write_count
from trainhooks.tensors.fingerprints import local_fingerprint
from trainhooks.tensors.identity import is_dense

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})

# Hashing more than this at every save would show in its stall, so a larger array is judged by a sample.
_MAX_HASHED_BYTES = 64 << 20
_SAMPLE = 4096
_MAX_ROWS, _MAX_COLUMNS = 100_000, 8


def of_tensor(tensor: torch.Tensor) -> Hashable:
    if tensor.grad_fn is not None:
        # It was computed in some step, so it is new without a look at it.
        return object()
    if is_dense(tensor) and not tensor.is_meta and tensor.is_contiguous() and tensor.numel() > _SAMPLE:
        # A frozen parameter that changes at all, as a teacher's does, changes throughout.
        frozen = isinstance(tensor, torch.nn.Parameter) and not tensor.requires_grad
        if frozen or tensor.nbytes > _MAX_HASHED_BYTES:
            sample = tensor.detach().view(-1)[:: tensor.numel() // _SAMPLE | 1]
            return tensor.shape, local_fingerprint(sample), frozen or tensor.is_inference() or write_count(tensor)
    try:
        # A move to an accelerator is a change too: a flag that says it was made would be restored.
        return local_fingerprint(tensor), tensor.is_cpu
    except Exception:  # A subclass may refuse any operation.
        return id(tensor)


def of_array(array: Any) -> Hashable:
    if type(array) is not np.ndarray or array.dtype.hasobject:
        # Reading a memory map would load a data set.
        return id(array)
    sample = array.flat[:: array.size // _SAMPLE | 1] if array.nbytes > _MAX_HASHED_BYTES else array
    return array.shape, local_fingerprint(sample)


def of_items(items: Collection[Any]) -> Hashable:
    """Scalars count by value and most else by identity, so that no sample in a long list is looked into."""
    kinds = set(map(type, items))
    if kinds <= SCALARS or (kinds <= {list, dict} and _is_table(items)):
        return xxhash.xxh3_128_intdigest(marshal.dumps(list(items), 2))
    if kinds == {torch.Tensor} and len(items) <= _MAX_ROWS:
        return hash(tuple((id(item), item.is_inference() or write_count(item)) for item in items))
    return hash(tuple(map(id, items)))


def _is_table(rows: Collection[Any]) -> bool:
    """Whether these are a few numbers each, such as a running loss for each sample."""
    if len(rows) > _MAX_ROWS or max(map(len, rows)) > _MAX_COLUMNS:
        return False
    values = map(dict.values, filter(dict.__instancecheck__, rows))
    return SCALARS.issuperset(map(type, itertools.chain.from_iterable(itertools.chain(rows, values))))


def of_opaque(value: Any) -> Hashable:
    """For what has no attributes to walk: a function, a class, an iterator or an extension's object."""
    kind = type(value)
    if kind is types.MethodType:
        return of_opaque(value.__func__)
    if kind is types.FunctionType:
        return value.__code__, id(value) if value.__closure__ or value.__defaults__ else None
    if kind is functools.partial:
        return of_opaque(value.func), of_items([*value.args, *value.keywords.values()])
    if kind is itertools.count:
        return repr(value)
    if issubclass(kind, (np.random.BitGenerator, np.random.SeedSequence)):
        return id(value), local_fingerprint(value.state)
    if issubclass(kind, Iterator):
        # An iterator shows no position, but what it refers to changes as it advances.
        parts = [len(part) if type(part) is list else id(part) for part in gc.get_referents(value)]
        left = operator.length_hint(value) if kind.__module__ == "builtins" else None
        frame = value.gi_frame if kind is types.GeneratorType else None
        return id(value), left, frame and frame.f_lasti, tuple(parts)
    return id(value)
