"""Watch Hydra while it composes a config, so that a caller can set limits.

Hydra has no hook between reading a file and expanding its aliases, or between composing a config and resolving it.
OmegaConf has none within an interpolation. So these are patched, each only for as long as it is needed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, Protocol
from unittest.mock import patch

import yaml
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from omegaconf import Container

# Every run, sweep member and --cfg goes through the first, and --info through the second.
_COMPOSING = ("load_configuration", "compute_defaults_list")
# One call of these resolves one ${key} or one ${resolver:arguments}.
_RESOLVING = ("_resolve_node_interpolation", "_evaluate_custom_resolver")


class Watcher(Protocol):
    """Each ``call`` does the work that is watched, and its result is to be returned."""

    def compose(self, call: Callable[[], Any]) -> Any: ...

    def resolve(self, call: Callable[[], Any]) -> Any: ...

    def read(self, source: Any) -> None:
        """``source`` is YAML that is about to be loaded: a string, or an open file at its start."""


@contextlib.contextmanager
def watching(new_watcher: Callable[[], Watcher]) -> Iterator[None]:
    """Give each composition within the block a new watcher. YAML that is loaded at other times is not watched."""

    def compose(call: Callable[[], Any]) -> Any:
        watcher, load = new_watcher(), yaml.load

        def checked_load(source: Any, *args: Any, **kwargs: Any) -> Any:
            watcher.read(source)
            return load(source, *args, **kwargs)

        with patch.object(yaml, "load", checked_load), _wrapped(Container, _RESOLVING, watcher.resolve):
            return watcher.compose(call)

    with _wrapped(ConfigLoaderImpl, _COMPOSING, compose):
        yield


def _wrapped(owner: type, names: tuple[str, ...], around: Callable[[Callable[[], Any]], Any]) -> Any:
    def wrap(method: Callable[..., Any]) -> Any:
        return lambda *args, **kwargs: around(lambda: method(*args, **kwargs))

    return patch.multiple(owner, **{name: wrap(getattr(owner, name)) for name in names})
