"""Where the audit's walk begins, and a flat list of what it reaches, for ``check-resume``."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.nn import Module

from trainhooks.state.audit.coverage import Coverage
from trainhooks.state.audit.survey import Kind, Node, Path, Survey, describe
from trainhooks.state.audit.usage import usage_of
from trainhooks.state.live import LiveState, label, stateful_objects
from trainhooks.tensors.names import unwrap

_COMPARED = (Kind.VALUE, Kind.TENSOR, Kind.GENERATOR, Kind.SCALER)


def roots_of(live: LiveState) -> dict[str, Any]:
    optimizers = {label("optimizer", name): item for name, item in live.optimizers.items()}
    return {"model": live.model, **optimizers, **stateful_objects(live)}


def unsaved_attributes(live: LiveState, states: Mapping[str, Any]) -> dict[str, str]:
    """The mark of each plain value outside the tensors of ``states``, by path. Some differ from process to process."""
    found: dict[str, str] = {}

    def visit(node: Node, path: Path) -> None:
        if node.kind in _COMPARED:
            found[describe(path)] = repr(node.mark)
        for step, child in node.children.items():
            if not _is_output(node, step, child):
                visit(child, (*path, step))

    for name, root in Survey(roots_of(live), Coverage(states)).root.children.items():
        visit(root, (name,))
    return found


def _is_output(owner: Node, step: Any, node: Node) -> bool:
    """Whether a layer only keeps this for others to see, so that it follows from a difference and causes none."""
    if node.kind is not Kind.TENSOR or not isinstance(owner.value, Module):
        return False
    kind: type = type(unwrap(owner.value))
    usage = usage_of(kind, step)
    return "forward" in usage.writers and not usage.readers
