"""Compare a survey with an earlier one."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from trainhooks.state.audit.survey import Kind, Node, Path

_VALUE = Kind.VALUE  # An enum is slow to look up a member.
_SAVED = Kind.SAVED
# Their nodes hold nothing of the job's, and never change.
_SHARED = (bool, int, float)
_CONTAINERS = (Kind.DICT, Kind.LIST)
_HOLDERS = (Kind.OBJECT, Kind.DICT, Kind.LIST)
_TENSORS = (Kind.TENSOR, Kind.SAVED)
_DATA = (Kind.VALUE, Kind.TENSOR, Kind.DICT, Kind.LIST, Kind.GENERATOR)


@dataclass(frozen=True)
class Change:
    """What is at ``path`` now and what was there, either of which may be nothing.

    ``owner`` is the nearest object on the way there, and ``attribute`` the path as far as that object's attribute.
    """

    path: Path
    before: Node | None
    now: Node | None
    owner: Node
    attribute: Path

    @property
    def name(self) -> str:
        return str(self.attribute[-1])


def outline(node: Node) -> Node:
    """The tree to compare with later, which keeps none of the job's objects alive but its numbers."""
    children = {
        step: child if type(child.value) in _SHARED else outline(child) for step, child in node.children.items()
    }
    return Node(node.kind, None, node.mark, children, node.identity)


def changes(before: Node, now: Node, known: Collection[Path] = ()) -> Iterator[Change]:
    """The smallest parts that differ. A ``known`` path has changed at some time, and counts even if it is back."""
    for label, root in now.children.items():
        earlier = before.children.get(label)
        if earlier is not None and (root.kind is Kind.OBJECT or is_alike(earlier, root)):
            yield from _within(earlier, root, (label,), root, (label,), known)


def differs(before: Node, now: Node) -> bool:
    if not is_alike(before, now):
        return _is_replaced(before, now)
    return any(_within(before, now, (), now, (), ()))


def is_alike(before: Node, now: Node) -> bool:
    """Whether the two can be compared part by part."""
    if before.kind is not now.kind or now.kind not in _HOLDERS:
        return False
    if now.kind is Kind.OBJECT:
        # A lazy or a parametrized module changes its class.
        return before.mark is now.mark or before.identity == now.identity
    if now.kind is Kind.DICT:
        kept = [step for step in before.children if step in now.children]
        return before.mark is now.mark and kept == list(now.children)[: len(kept)]
    if before.mark != now.mark:
        return False
    # No part of a tuple can be set alone.
    return not isinstance(now.value, tuple) or not any(
        _is_replaced(before.children[step], child)
        for step, child in now.children.items()
        if not is_alike(before.children[step], child)
    )


def _is_replaced(before: Node | None, now: Node) -> bool:
    if now.kind is Kind.SAVED:
        return False
    if before is None or now.kind in _HOLDERS:
        return True
    if now.mark is None:
        return before.kind is not now.kind and not (before.kind in _TENSORS and now.kind in _TENSORS)
    return before.kind is not now.kind or before.mark != now.mark


def _has_same_carrier(before: Node, now: Node) -> bool:
    """A parameter or a function is no container, and may still have parts that change."""
    if before.kind is now.kind is Kind.OPAQUE:
        return bool(before.mark == now.mark)
    return before.kind in _TENSORS and now.kind in _TENSORS


def _within(
    before: Node, now: Node, path: Path, owner: Node, attribute: Path, known: Collection[Path]
) -> Iterator[Change]:
    is_owner = now.kind not in _CONTAINERS
    owner = now if is_owner else owner
    for step, child in now.children.items():
        earlier = before.children.get(step)
        # Nearly all are numbers and flags that are as they were.
        if child is earlier or (earlier and child.kind is earlier.kind is _VALUE and child.mark == earlier.mark):
            if not (known and (*path, step) in known):
                continue
        elif child.kind is _SAVED and not known and earlier and child.children == earlier.children:
            continue
        here = (*path, step)
        named = here if is_owner else attribute
        is_known = here in known and child.kind not in (Kind.SAVED, Kind.OBJECT)
        if earlier is not None and not is_known and is_alike(earlier, child):
            yield from _within(earlier, child, here, owner, named, known)
        elif is_known or _is_replaced(earlier, child):
            yield Change(here, earlier, child, owner, named)
        if earlier is not None and child.children and _has_same_carrier(earlier, child):
            yield from _within(earlier, child, here, owner, named, known)
    for step, earlier in () if before.children.keys() <= now.children.keys() else before.children.items():
        if step not in now.children and earlier.kind in _DATA and now.kind in _HOLDERS:
            yield Change((*path, step), earlier, None, owner, (*path, step) if is_owner else attribute)
