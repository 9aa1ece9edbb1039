"""Refuse a config that is too deep or too large, before expanding it takes all the time or memory there is."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, ListConfig
from omegaconf.errors import OmegaConfBaseException

from trainhooks.errors import UsageError

MAX_DEPTH = 32
MAX_VALUES = 100_000
MAX_CHARACTERS = 10_000_000
MAX_INTERPOLATIONS = 10_000
TOO_DEEP = f"is nested more than {MAX_DEPTH} deep, which is the limit. Flatten it."

_TOO_LARGE = "which is the limit. Keep large data in a file of its own, and put its path in the config."


class _Refusal(BaseException):
    """No ``Exception``, because OmegaConf would reword one, or replace it with an interpolation's default."""


@dataclass
class _Size:
    """How much of ``subject`` has been met so far."""

    subject: str
    values: int = 0
    characters: int = 0

    def add(self, depth: int, values: int, characters: int) -> None:
        self.values += values
        self.characters += characters
        if depth > MAX_DEPTH:
            raise _Refusal(f"{self.subject} {TOO_DEEP}")
        if self.values > MAX_VALUES:
            raise _Refusal(f"{self.subject} has more than {MAX_VALUES:,} keys and values, {_TOO_LARGE}")
        if self.characters > MAX_CHARACTERS:
            raise _Refusal(f"{self.subject} has more than {MAX_CHARACTERS:,} characters, {_TOO_LARGE}")


@dataclass
class _Node:
    """The size of a YAML node. While it is still open, ``values`` and ``characters`` are the totals at its start."""

    anchor: str | None
    values: int
    characters: int
    levels: int = 1


class Limits:
    """Watches one composition: each file as it is read, and then the whole with its interpolations resolved."""

    def __init__(self) -> None:
        self._whole = _Size("The config, with its overrides applied and its interpolations resolved,")
        self._interpolations = self._open_interpolations = 0

    def compose(self, call: Callable[[], Any]) -> Any:
        hydra_config = HydraConfig.instance().cfg
        try:
            if isinstance(composed := call(), DictConfig):
                # Resolvers such as ${now:...} remember their first answer in the config, so a copy is measured.
                trial: Any = copy.deepcopy(composed)
                # This is where ${hydra:...} looks. Hydra sets it only later.
                HydraConfig.instance().cfg = trial
                self._measure(trial, 0)
            return composed
        except _Refusal as refusal:
            raise UsageError(str(refusal)) from None
        except Exception as error:
            # Overrides, interpolations and defaults lists are parsed by recursion, before they can be measured.
            if not _ran_out_of_stack(error):
                raise
            raise UsageError(f"The config, or a defaults list, override or interpolation in it, {TOO_DEEP}") from None
        finally:
            HydraConfig.instance().cfg = hydra_config

    def resolve(self, call: Callable[[], Any]) -> Any:
        self._interpolations += 1
        if self._interpolations > MAX_INTERPOLATIONS:
            raise _Refusal(f"The config expands to more than {MAX_INTERPOLATIONS:,} interpolations, {_TOO_LARGE}")
        self._open_interpolations += 1
        try:
            self._whole.add(self._open_interpolations, 0, 0)
            result = call()
        finally:
            self._open_interpolations -= 1
        self._whole.add(0, 0, len(str(result)))
        return result

    def read(self, source: Any) -> None:
        text = source
        if not isinstance(source, str):
            text = source.read(MAX_CHARACTERS + 1)
            source.seek(0)
        name = getattr(source, "name", "YAML text in the config")
        _Size(name).add(0, 0, len(text))
        # The load that follows meets the same mistake, and its error names the file.
        with contextlib.suppress(yaml.YAMLError):
            _measure_yaml(text, _Size(f"{name}, with its aliases expanded,"))

    def _measure(self, value: Any, depth: int) -> None:
        if not isinstance(value, DictConfig | ListConfig):
            self._whole.add(depth, 1, len(str(value)))
            return
        self._whole.add(depth + 1, 1 + (len(value) if isinstance(value, DictConfig) else 0), 0)
        keys: Any = list(value) if isinstance(value, DictConfig) else range(len(value))
        for key in keys:
            try:
                self._measure(value[key], depth + 1)
            except OmegaConfBaseException as error:
                # A value that is missing or does not resolve is reported by whatever needs it.
                if _ran_out_of_stack(error):
                    raise


def _measure_yaml(text: str | bytes, size: _Size) -> None:
    """Count from the parser's events, which need no recursion and leave each alias unexpanded."""
    opened = [_Node(None, 0, 0)]
    anchors: dict[str | None, _Node] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append(_Node(event.anchor, size.values, size.characters))
            # Until the node ends, an alias of it lies within it, and so has no end.
            anchors[event.anchor] = _Node(None, 0, 0, MAX_DEPTH + 1)
            size.add(len(opened) - 1, 1, 0)
            continue
        if isinstance(event, yaml.CollectionEndEvent):
            start = opened.pop()
            node = _Node(None, size.values - start.values, size.characters - start.characters, start.levels)
            anchors[start.anchor] = node
        elif isinstance(event, yaml.ScalarEvent):
            node = anchors[event.anchor] = _Node(None, 1, len(event.value), 0)
            size.add(0, node.values, node.characters)
        elif isinstance(event, yaml.AliasEvent) and event.anchor in anchors:
            node = anchors[event.anchor]
            size.add(len(opened) - 1 + node.levels, node.values, node.characters)
        else:
            continue
        opened[-1].levels = max(opened[-1].levels, node.levels + 1)


def _ran_out_of_stack(error: BaseException | None) -> bool:
    seen = set()
    while error is not None and not isinstance(error, RecursionError) and id(error) not in seen:
        seen.add(id(error))
        error = error.__cause__ or error.__context__
    return isinstance(error, RecursionError)
