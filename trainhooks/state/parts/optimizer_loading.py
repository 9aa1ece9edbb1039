"""Load an optimizer without losing a bit. torch's ``load_state_dict`` casts and rebuilds all that it is given."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable, Collection, Iterable
from typing import Any

import torch

from trainhooks.compat.training import spare_the_search
from trainhooks.formats import plain
from trainhooks.formats.scope import Scope
from trainhooks.state.checks import places
from trainhooks.state.parts.optimizers import plain_optimizer, states_by_parameter, zero_redundancy
from trainhooks.tensors.identity import identity, is_dtensor
from trainhooks.tensors.names import unwrapped_buffers, unwrapped_parameters
from trainhooks.tensors.subclasses import map_inner

_SEQUENCES = (list, tuple, deque)


def restore(
    optimizer: Any, name: str, stored: Any, scope: Scope, recast: Collection[int], undo: contextlib.ExitStack
) -> Any:
    """Load, and return the encoded state from before. ``recast`` has the ids of the parameters with a new dtype."""
    zero = zero_redundancy(optimizer)
    # A ZeroRedundancyOptimizer has its own part in an inner optimizer, and its settings outside.
    holder = optimizer if zero is None else zero.optim
    # An optimizer replaces its tensors rather than writing into them, so the old ones need no copy.
    before = plain.encode(holder.state_dict(), name, scope)
    undo.callback(_load, holder, lambda: plain.decode(before, scope), ())
    if zero is None:
        _load(optimizer, lambda: plain.decode(stored, scope), recast)
        return before
    undo.callback(setattr, zero, "param_groups", zero.param_groups)
    zero.load_state_dict(plain.decode(stored, scope))
    # The load leaves a second copy of the state there, which no step updates.
    zero.state.clear()
    return None


def reuse_tensors(optimizer: Any, name: str, before: Any, scope: Scope) -> None:
    """Move the loaded values into the tensors that the optimizer had, whose addresses a captured graph may hold."""
    if not (old := dict(plain.tensors(before))):
        return
    model = {**unwrapped_parameters(scope.model), **unwrapped_buffers(scope.model)}
    taken = {identity(value) for value in model.values()}
    taken |= {identity(value.grad) for value in model.values() if value.is_leaf and value.grad is not None}
    pairs = {}
    for path, new in plain.tensors(plain.encode(optimizer.state_dict(), name, scope)):
        tensor = old.get(path)
        if tensor is None or identity(tensor) in taken or id(new) in pairs or not places.can_refill(tensor, new):
            continue
        taken.add(identity(tensor))
        forms = {(item.shape, item.dtype, item.stride(), item.device) for item in (tensor, new)}
        if len(forms) == 1 and tensor is not new:
            pairs[id(new)] = tensor, new
    for key in places.replace(plain_optimizer(optimizer), scope, {key: pair[0] for key, pair in pairs.items()}):
        places.refill(*pairs[key])


def _load(optimizer: Any, decoded: Callable[[], Any], recast: Collection[int]) -> None:
    """``decoded`` gives the state in new containers each time: the optimizer may change those that it is given."""
    inner = plain_optimizer(optimizer)
    holders = [inner, *(item for item in vars(inner).values() if isinstance(item, torch.optim.Optimizer))]
    tables = [(vars(holder), key, vars(holder).get(key)) for holder in holders for key in ("param_groups", "state")]
    groups = [dict(group) for group in getattr(optimizer, "param_groups", ())]
    given = decoded()
    for _, values in states_by_parameter(given, optimizer):
        _withhold(values)
    spare_the_search(optimizer, given)
    optimizer.load_state_dict(given)
    _keep_tables(tables)
    # torch's own optimizers need their state in the dtype of its parameter.
    follows = any(kind.__module__.startswith("torch.optim.") for kind in type(inner).__mro__[:-2])
    for parameter, values in states_by_parameter(decoded(), optimizer):
        if parameter in getattr(optimizer, "state", ()):
            casts = id(parameter) in recast and (follows or parameter.itemsize > 2)
            optimizer.state[parameter] = _as_stored(optimizer.state[parameter], values, keep_casts=casts)
    # A learning rate that is a tensor stays on its device.
    for old, group in zip(groups, getattr(optimizer, "param_groups", ()), strict=False):
        for key, value in group.items():
            if isinstance(value, torch.Tensor) and isinstance(old.get(key), torch.Tensor):
                group[key] = value.to(old[key].device)


def _keep_tables(tables: list[tuple[dict[str, Any], str, Any]]) -> None:
    """Keep ``param_groups`` and ``state`` the same objects: a wrapper such as SAM shares them with what it wraps."""
    filled = set()
    for attributes, key, old in tables:
        new: Any = attributes.get(key)
        if old is None or old is new or not places.can_refill(old, new):
            continue
        if id(old) not in filled:
            filled.add(id(old))
            if key == "param_groups" and len(old) == len(new):
                for group, loaded in zip(old, new, strict=True):
                    places.refill(group, dict(loaded))
            else:
                places.refill(old, new)
        attributes[key] = old


def _breaks_torch(value: Any) -> bool:
    """torch rebuilds every iterable as ``type(value)(items)``, which a NumPy array or a named tuple cannot take."""
    is_known = isinstance(value, (torch.Tensor, dict, str)) or type(value) in (*_SEQUENCES, set, torch.Size)
    return isinstance(value, Iterable) and not is_known


def _withhold(values: Any) -> Any:
    """Put None in the place of what torch cannot take. ``_as_stored`` brings it back."""
    if isinstance(values, dict):
        for key, value in values.items():
            values[key] = _withhold(value)
    elif type(values) in (list, tuple):
        return type(values)(map(_withhold, values))
    return None if _breaks_torch(values) else values


def _as_stored(loaded: Any, stored: Any, *, keep_casts: bool) -> Any:
    """``loaded`` without the harm that torch does: to dtypes, to strings, and to the types of containers."""
    if isinstance(loaded, torch.Tensor) and isinstance(stored, torch.Tensor):
        if loaded.dtype == stored.dtype or (keep_casts and stored.is_floating_point()):
            return loaded
        return stored if is_dtensor(stored) else map_inner(stored, lambda inner: inner.to(loaded.device))
    if isinstance(loaded, dict) and isinstance(stored, dict):
        items = {key: _as_stored(value, stored.get(key), keep_casts=keep_casts) for key, value in loaded.items()}
        result = stored if type(loaded) is dict and type(stored) is not dict else loaded
        result.clear()
        result.update(items)
        return result
    if type(loaded) in _SEQUENCES and type(loaded) is type(stored) and len(loaded) == len(stored):
        values = [_as_stored(*pair, keep_casts=keep_casts) for pair in zip(loaded, stored, strict=True)]
        return deque(values, stored.maxlen) if isinstance(stored, deque) else type(stored)(values)
    is_harmed = (isinstance(stored, str) and isinstance(loaded, str)) or (loaded is None and _breaks_torch(stored))
    return stored if is_harmed else loaded
