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
    held, caveats = after.values(), []
    for first, second in shared:
        one, other = held.get(tuple(first)), held.get(tuple(second))
        if one is None or other is None or one is other or isinstance(one, torch.Tensor):
            continue
        if not places.replace(owners[str(second[0])], after, {id(other): one}):
            caveats.append(
                f"{describe(first)} and {describe(second)} were one object, and are two now; have load_state_dict "
                "fill it in place"
            )
    return caveats
