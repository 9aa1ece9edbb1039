"""Keep objects the same objects across a load.

``self.history = state["history"]`` gives a component a new list. Whoever else holds the old one, another component or
a variable of the script, would never see it change again.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from trainhooks.formats.plain import KeyPath, describe
from trainhooks.formats.scope import Scope
from trainhooks.state.checks import places

_MAX_NAMED = 4


def keep(owners: Mapping[str, Any], before: Mapping[KeyPath, Any], after: Scope) -> None:
    """Where the load has replaced one of the values ``before``, give that the new content and put it back."""
    held, taken = after.values(), set()
    pairs: dict[object, dict[int, tuple[Any, Any]]] = {}
    for path, old in before.items():
        new = held.get(path)
        # Two paths may have begun with one value, and only one of them can keep it.
        if id(old) not in taken and old is not new and places.can_refill(old, new):
            pairs.setdefault(path[0], {})[id(new)] = old, new
        taken.add(id(old))
    for name, found in pairs.items():
        for key in places.replace(owners[str(name)], after, {key: old for key, (old, _) in found.items()}):
            places.refill(*found[key])


def share(owners: Mapping[str, Any], shared: Iterable[tuple[KeyPath, KeyPath]], after: Scope) -> list[str]:
    """Make each two paths hold one value again. Returns a caveat for each two that cannot."""
    held = after.values()
    by_owner: dict[str, list[tuple[KeyPath, KeyPath, Any, Any]]] = {}
    for first, second in shared:
        one, other = held.get(tuple(first)), held.get(tuple(second))
        if not (one is None or other is None or one is other or isinstance(one, torch.Tensor)):
            by_owner.setdefault(str(second[0]), []).append((first, second, one, other))
    caveats = []
    for name, pairs in by_owner.items():
        # One search for all: a replay buffer may have such a pair for each transition.
        found = places.replace(owners[name], after, {id(other): one for _, _, one, other in pairs})
        apart = [
            f"{describe(first)} and {describe(second)}" for first, second, _, other in pairs if id(other) not in found
        ]
        apart[_MAX_NAMED:] = [f"{len(apart) - _MAX_NAMED} more such pairs"] if len(apart) > _MAX_NAMED else []
        caveats += [
            f"{names} were one object, and are two now; have load_state_dict fill it in place" for names in apart
        ]
    return caveats
