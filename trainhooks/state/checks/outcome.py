"""The check itself, which runs once everything has been loaded."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from trainhooks.formats import plain
from trainhooks.formats.plain import KeyPath
from trainhooks.formats.scope import Scope
from trainhooks.formats.trainer_state import RankState
from trainhooks.state.checks import identities, places, views
from trainhooks.state.checks.differences import ABSENT, Difference, differences
from trainhooks.state.live import LiveState, scope_of
from trainhooks.tensors.cloning import quick_clone
from trainhooks.tensors.identity import is_dense
from trainhooks.tensors.names import unwrapped_state_dict

_MAX_NAMED = 4


@dataclass(frozen=True)
class Loaded:
    """One object after its load. ``stored`` is None where the library copied the values in, and so knows them."""

    target: Any
    stored: Any
    # Whether this launch may have given the object other dtypes or layouts on purpose.
    is_recast: bool = False


def check(live: LiveState, loaded: Mapping[str, Loaded], before: Mapping[KeyPath, Any], own: RankState) -> list[str]:
    """Put right what can be, and return a caveat for the rest. ``before`` has the values that must stay themselves."""
    owners = {name: item.target for name, item in loaded.items()}

    def look(names: Collection[object]) -> tuple[dict[str, Any], Scope]:
        scope, wanted = scope_of(live), [name for name in owners if name in names]
        return {name: plain.encode(owners[name].state_dict(), name, scope) for name in wanted}, scope

    def compare(names: Collection[str]) -> tuple[dict[str, list[Difference]], Scope]:
        held, scope = look(names)
        return {name: _that_matter(loaded[name], held[name], name) for name in held}, scope

    identities.keep(owners, before, look({path[0] for path in before})[1])
    found, scope = compare([name for name, item in loaded.items() if item.stored is not None])
    if repaired := [name for name in found if found[name] and _repair(owners[name], found[name], scope)]:
        found |= compare(repaired)[0]
    caveats = [text for name in found for text in describe(found[name], "its load_state_dict")]
    if own.same_objects:
        names = {path[0] for pair in own.same_objects for path in pair}
        caveats += identities.share(owners, own.same_objects, look(names)[1])
    if own.views:
        held, scope = look(names := {path[0] for group in own.views for path, _, _ in group})
        held |= {views.MODEL: unwrapped_state_dict(live.model)} if views.MODEL in names else {}
        caveats += views.restore(own.views, held, owners, scope)
    return caveats


def describe(found: list[Difference], culprit: str) -> list[str]:
    if not found:
        return []
    named = [f"{plain.describe(item.path)} {item.problem}" for item in found[:_MAX_NAMED]]
    named += [f"{len(found) - _MAX_NAMED} more differ"] if len(found) > _MAX_NAMED else []
    return [f"after the load {', '.join(named)}: {culprit} does not restore all that is saved"]


def _that_matter(loaded: Loaded, held: Any, name: str) -> list[Difference]:
    return [
        item
        for item in differences(loaded.stored, held, (name,))
        # A newer torch gives an optimizer's groups, or a scheduler, a setting that the stored ones lack.
        if not (item.stored is ABSENT and _is_setting(item.path, loaded.target))
        and not (loaded.is_recast and item.is_cast and not _is_truncated(item))
    ]


def _is_setting(path: KeyPath, target: Any) -> bool:
    return path[-3:-2] == ("param_groups",) or type(target).__module__.startswith("torch.optim.")


def _is_truncated(item: Difference) -> bool:
    """Nobody means a running mean to become an integer."""
    return bool(item.stored.is_floating_point() and not item.held.is_floating_point())


def _repair(owner: Any, found: list[Difference], scope: Scope) -> bool:
    """Undo casts, and put the live objects in the place of copies of them. Other differences may be meant."""
    casts = [item for item in found if item.is_cast and is_dense(item.stored) and is_dense(item.held)]
    places.repoint(owner, scope, [(item.held, _on_device_of(item.held, item.stored)) for item in casts])
    values = scope.values()
    copies = {
        id(values[item.path]): scope.resolve(item.stored["name"])
        for item in found
        if isinstance(item.stored, dict) and item.stored.get(plain.TAG) == "live" and item.path in values
    }
    return bool(places.replace(owner, scope, copies) or casts)


def _on_device_of(held: torch.Tensor, stored: torch.Tensor) -> torch.Tensor:
    return quick_clone(stored) if stored.device == held.device else stored.to(held.device)
