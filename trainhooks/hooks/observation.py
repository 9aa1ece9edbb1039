"""What ``check-resume`` compares of a job's state: a fingerprint for each key of each object."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Any

from trainhooks.formats import plain
from trainhooks.state.audit.listing import unsaved_attributes
from trainhooks.state.live import LiveState, label, scope_of
from trainhooks.state.parts.engine import own_values
from trainhooks.tensors.fingerprints import local_fingerprint
from trainhooks.tensors.names import unwrapped_buffers, unwrapped_parameters, unwrapped_state_dict

_MAX_DEPTH = 12
_SCALARS = (type(None), bool, int, float, str)
_MAX_SCALAR_KEYS = 200


def learning_rates(live: LiveState) -> dict[str, str]:
    values = {}
    for name, optimizer in live.optimizers.items():
        rates = [group["lr"] for group in getattr(optimizer, "param_groups", ()) if group.get("lr") is not None]
        values[_dotted("learning_rate", name)] = ", ".join(repr(float(rate)) for rate in rates)
    return values


def state_by_key(live: LiveState) -> tuple[dict[str, dict[str, str]], dict[str, str]]:
    """The keys of each state dict, and the attributes that are in none of them."""
    sections: dict[str, Mapping[str, Any]] = {
        "lr_scheduler": live.schedulers,
        "components": live.components,
        "per_rank_components": live.per_rank_components,
        "hooks": live.run.hooks,
        "optimizer": live.optimizers,
    }
    tensors, buffers = unwrapped_state_dict(live.model), set(unwrapped_buffers(live.model))
    states: dict[str, Any] = {"model": dict(tensors)}
    keys = {}
    for section, objects in sections.items():
        for name, owner in objects.items():
            # In the form in which it is stored, so that a harmless change of type is no difference.
            states[label(section, name)] = state = plain.encode(owner.state_dict(), name, scope_of(live))
            own = by_key(_without_timings(state))
            keys[_dotted(section, name)] = _by_parameter(own, owner, live) if section == "optimizer" else own
    if live.engine is not None and live.run.ranks is not None:
        held = own_values(tensors, live.engine, live.run.ranks)
        tensors, keys["optimizer"] = held["weights"], keys.get("optimizer", {}) | by_key(held["state"])
    keys["weights"] = {name: fingerprint(value) for name, value in tensors.items() if name not in buffers}
    keys["buffers"] = {name: fingerprint(value) for name, value in tensors.items() if name in buffers}
    return keys, unsaved_attributes(live, states)


def by_key(tree: Any) -> dict[str, str]:
    """Under keys such as ``param_groups.0.lr``. What has no parts to name is under ""."""
    found: dict[str, str] = {}
    for path, value in _parts(tree, (), ()):
        key = ".".join(map(str, path))
        # Two paths may read alike, and neither may be lost.
        found[key] = found.get(key, "") + fingerprint(value)
    return found


def fingerprint(value: Any, within: tuple[int, ...] = ()) -> str:
    """Of any value at all. A part with no stable form, such as a lock or an open file, counts by its type alone."""
    if id(value) in within or len(within) > _MAX_DEPTH:
        return type(value).__name__
    try:
        return local_fingerprint(value)
    except Exception:  # An object's own __reduce__ may raise anything.
        if isinstance(value, list | tuple):
            parts: Mapping[Any, Any] = dict(enumerate(value))
        elif isinstance(value, Mapping):
            parts = value
        else:
            slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
            parts = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
        prints = {str(name): fingerprint(part, (*within, id(value))) for name, part in parts.items()}
        return local_fingerprint([type(value).__name__, prints])


def _parts(value: Any, path: plain.KeyPath, within: tuple[int, ...]) -> Iterator[tuple[plain.KeyPath, Any]]:
    parts: Mapping[Any, Any] = {}
    most_scalars = 0
    if isinstance(value, Mapping) and plain.TAG not in value and all(type(key) in _SCALARS for key in value):
        parts, most_scalars = value, _MAX_SCALAR_KEYS
    elif isinstance(value, list | tuple):
        parts = dict(enumerate(value))
    # A list of numbers, or a long table of them, is one value.
    is_whole = not parts or (len(parts) > most_scalars and all(type(part) in _SCALARS for part in parts.values()))
    if is_whole or id(value) in within or len(within) > _MAX_DEPTH:
        yield path, value
        return
    for key, part in parts.items():
        yield from _parts(part, (*path, key), (*within, id(value)))


def _by_parameter(keys: dict[str, str], optimizer: Any, live: LiveState) -> dict[str, str]:
    """``state.0.exp_avg`` becomes ``state[head.weight].exp_avg``."""
    names = {id(value): name for name, value in unwrapped_parameters(live.model).items()}
    held = [value for group in getattr(optimizer, "param_groups", ()) for value in group["params"]]
    known = {f"state.{number}": f"state[{names[id(value)]}]" for number, value in enumerate(held) if id(value) in names}
    renamed = {re.sub(r"^state\.\d+", lambda start: known.get(start[0], start[0]), key): keys[key] for key in keys}
    return renamed if len(renamed) == len(keys) else keys


def _without_timings(state: Any) -> Any:
    """A state dict keeps under this key what it has measured with a clock, which no two runs share."""
    if isinstance(state, Mapping) and "timings" in state:
        return {key: value for key, value in state.items() if key != "timings"}
    return state


def _dotted(section: str, name: str) -> str:
    return f"{section}.{name}" if name else section
