"""Follow OmegaConf's interpolations node by node. Its public calls give a value, and not where that came from."""

import re
from collections.abc import Callable, Mapping
from typing import Any

IsSecret = Callable[[str, object], bool]

_ENVIRONMENT = re.compile(r"\$\{\s*(oc\.)?env\s*:")
_REFERENCE = re.compile(
    r"(?:\$\{|oc\.select\s*:|oc\.dict\.values\s*:|oc\.deprecated\s*:)\s*['\"]?([\w.\-/@\[\]]+)['\"]?\s*(?=[},]|\$\{)"
)


def as_typed(container: Any, key: Any) -> str:
    """An entry with its interpolations unresolved."""
    return str(container._get_node(key)._value())


def draws_on_secret(container: Any, key: Any, is_secret: IsSecret) -> bool:
    """Whether an entry takes its value from the environment or from a secret entry, by way of any others."""
    return _draws_on_secret(container._get_node(key), is_secret, set())


def _draws_on_secret(node: Any, is_secret: IsSecret, seen: set[int]) -> bool:
    if id(node) in seen or not node._is_interpolation():
        return False
    seen.add(id(node))
    text = str(node._value())
    if _ENVIRONMENT.search(text):
        return True
    for reference in _REFERENCE.findall(text):
        target = node._get_parent() if reference.startswith(".") else node._get_root()
        for _ in range(len(reference) - len(reference.lstrip(".")) - 1):
            target = target._get_parent() or target
        for part in re.findall(r"[^.\[\]]+", reference):
            try:
                holder = target._maybe_dereference_node()
                target = holder._get_node(part if isinstance(holder, Mapping) else int(part), validate_access=False)
            except Exception:
                break
            if target is None:
                break
            if is_secret(part, target._value()) or _draws_on_secret(target, is_secret, seen):
                return True
    return False
