"""Decide what becomes of each change: it is stored, left for the next launch to make again, or lost."""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from trainhooks.compat.torch_modules import buffer_table, unsaved_buffers
from trainhooks.state.audit.applying import CLOCKS
from trainhooks.state.audit.changes import Change
from trainhooks.state.audit.coverage import Coverage
from trainhooks.state.audit.forms import Form, NotPlainError, form_of, size_of
from trainhooks.state.audit.survey import Kind, Node, Path, Survey, find
from trainhooks.state.audit.tails import is_named_in_the_loop
from trainhooks.state.audit.usage import Usage, usage_of
from trainhooks.tensors.names import unwrap

# Below these sizes a value is stored whatever it is, which is never wrong.
_ACTIVATION_BYTES = 64 << 10
_CACHE_BYTES = 1 << 20

# Marks a function or an object that every launch is expected to put in its place.
CODE = "code"

_LOADERS = frozenset({"load_state_dict", "set_extra_state", "_load_from_state_dict", "on_load_checkpoint"})
_CLOCK_NAME = re.compile(r"time|clock|start|since|stamp|^_*t\d?$|^_*tic|_at$")
# What is built with these depends on the data, the weights or chance, and would come out differently next time.
_UNREPEATABLE = re.compile(r"rand|normal|uniform|bernoulli|multinomial|orthogonal|clone|detach|copy|mean|^data$")
# What a call of these brings about is gone with the process, and nothing that the audit reaches shows it.
_PER_PROCESS = re.compile(r"register_\w*hook|compile|open")


@dataclass
class Selection:
    """``rebuilt`` is what the job will make again: a cache's shape and fingerprint, ``CODE``, or None."""

    stored: list[tuple[Path, Form, bool]] = field(default_factory=list)
    rebuilt: dict[Path, tuple[list[int], str] | str | None] = field(default_factory=dict)
    lost: dict[Path, str] = field(default_factory=dict)


class Selector:
    """It remembers in which look each change was first and last seen. Look 1 follows the launch's first step."""

    def __init__(self) -> None:
        self._look = 0
        self._first: dict[Path, int] = {}
        self._last: dict[Path, tuple[Hashable, int]] = {}
        self._activations: set[Path] = set()
        self._entered = {name: clock() for name, clock in CLOCKS.items()}

    def note_earlier(self, paths: Sequence[Path]) -> None:
        """These changed before the first step, so nothing says that a step would make them again."""
        self._first |= dict.fromkeys(paths, 0)

    def has_seen(self, path: Path) -> bool:
        return path in self._first

    def select(self, changes: Sequence[Change], survey: Survey, coverage: Coverage, *, has_stepped: bool) -> Selection:
        self._look += has_stepped
        self._note(changes)
        names = Counter(
            (change.path[0], change.name.strip("_")) for change in changes if change.path == change.attribute
        )
        owners: dict[Path, list[Change]] = {}
        for change in changes:
            # Where a wrapper and the object in it have an attribute of one name, the state's entry may be either's.
            is_sole = names[change.path[0], change.name.strip("_")] <= 1
            if not (is_sole and _is_in_state(change, coverage)):
                owners.setdefault(change.attribute[:-1], []).append(change)
        selection = Selection()
        for own in owners.values():
            self._select_for_owner(own, survey, coverage, selection)
        return selection

    def _note(self, changes: Sequence[Change]) -> None:
        last = {}
        for change in changes:
            self._first.setdefault(change.path, self._look)
            mark, earlier = hash(tuple(node.mark for node in _nodes(change.now))), self._last.get(change.path)
            last[change.path] = earlier if earlier and earlier[0] == mark else (mark, self._look)
        self._last = last

    def _select_for_owner(self, own: list[Change], survey: Survey, coverage: Coverage, into: Selection) -> None:
        forms: dict[Change, Form] = {}
        made_in: set[int] = set()
        for change in own:
            try:
                forms[change] = self._form(change, survey)
            except NotPlainError as error:
                made_in |= {self._first[change.path]} if _was_empty(change) else set()
                self._not_plain(change, error.node, coverage, into)
        sizes = Counter[Path]()
        for change, form in forms.items():
            sizes[change.attribute] += size_of(form)
        alone = sum(path[-1] != "training" for path in sizes) == 1
        large = [change for change in forms if sizes[change.attribute] > _ACTIVATION_BYTES]
        caches = [change for change in large if sizes[change.attribute] > _CACHE_BYTES and self._is_cache(change)]
        activations = {
            change for change in large if change not in caches and self._is_activation(change, alone, survey)
        }
        for change, form in forms.items():
            if change in caches:
                into.rebuilt[change.path] = None
                into.rebuilt |= {path: (list(now.value.shape), str(now.mark)) for path, now in _tensors(change)}
            elif self._is_guard(change, caches, made_in):
                into.rebuilt[change.path] = None
            elif change not in activations:
                into.stored.append((change.path, form, change.before is None))

    def _form(self, change: Change, survey: Survey) -> Form:
        if any(not isinstance(step, str) and step[0] == "unknown" for step in change.path):
            raise NotPlainError(change.now or change.owner)
        if clock := self._clock_of(change):
            return "clock", clock
        form, owner = form_of(change.now, change.before, survey), _owner(change)
        is_buffer = isinstance(owner, Module) and change.path == change.attribute and change.name in buffer_table(owner)
        return ("buffer", form) if is_buffer and change.name in unsaved_buffers(owner) else form

    def _clock_of(self, change: Change) -> str | None:
        """The clock that this is a reading of. Another process's reading means nothing to the next."""
        value = change.now and change.now.value
        if type(value) not in (int, float):
            return None
        for name, clock in CLOCKS.items():
            if type(value) is type(entered := self._entered[name]) and entered <= value <= clock():
                # A loss may by chance equal the seconds since the machine started, but hardly those since 1970.
                named = _CLOCK_NAME.search(str(change.path[-1])) or name in _usage(change).writers_use
                if named or name.startswith("time"):
                    return name
        return None

    def _not_plain(self, change: Change, part: Node, coverage: Coverage, into: Selection) -> None:
        usage, value = _usage(change), part.value
        is_loaded = usage.writers & _LOADERS or (
            change.path[0] != "model" and coverage.has_key(change.path[0], change.name)
        )
        # A layer with weights shows in the state dict, and is for the check of the model's structure to report.
        has_weights = isinstance(value, Module) and any(node.kind is Kind.SAVED for node in _nodes(part))
        is_cached = isinstance(
            inspect.getattr_static(type(_owner(change)), change.name, None), functools.cached_property
        )
        is_scratch = usage.writers and not usage.readers
        if part.kind is Kind.SERVICE or is_loaded or has_weights or is_cached or is_scratch:
            return
        is_stateless = all(node.kind not in (Kind.TENSOR, Kind.GENERATOR) for node in _nodes(part))
        is_code = callable(value) and is_stateless and (part.kind is Kind.OPAQUE or isinstance(value, Module))
        if is_code and self._first[change.path] <= 1:
            into.rebuilt[change.path] = CODE
        else:
            into.lost[change.path] = type(value).__name__

    def _is_cache(self, change: Change) -> bool:
        """Whether a layer made this for itself in the first step, and has only read it since."""
        usage, before, now = _usage(change), change.before, change.now
        if not isinstance(_owner(change), Module) or not usage.writers or now is None:
            return False
        in_place = before is not None and before.kind is Kind.TENSOR and before.identity == now.identity
        is_steady = self._first[change.path] == 1 and self._last[change.path][1] < self._look
        return is_steady and not in_place and not any(map(_UNREPEATABLE.search, usage.writers_use))

    def _is_activation(self, change: Change, alone: bool, survey: Survey) -> bool:
        """Whether each step writes this before it reads it."""
        usage = _usage(change)
        if usage.writers & usage.readers or _is_read_elsewhere(change, survey):
            return False
        if any(node.kind is Kind.TENSOR and node.value.grad_fn is not None for node in _nodes(change.now)):
            # It has no grad_fn after a validation, and is the same thing still.
            self._activations.add(change.path)
        # Another attribute may be a flag that says when to write this one again.
        is_overwritten = usage.writers and not usage.readers and (alone or "forward" in usage.writers)
        return change.path in self._activations or bool(is_overwritten)

    def _is_guard(self, change: Change, caches: list[Change], made_in: set[int]) -> bool:
        """Whether this tells its owner that something is made already which the next launch will not have."""
        if change.name in ("training", "requires_grad") or change.now is None:
            return False
        value = change.now.value
        if type(value) is bool and any(map(_PER_PROCESS.fullmatch, _usage(change).writers_use)):
            return True
        if self._first[change.path] in made_in and (
            type(value) is bool or (type(value) is int and value == os.getpid())
        ):
            return True
        return any(
            self._last[change.path][1] == self._last[cache.path][1] and _usage(change).writers & _usage(cache).writers
            for cache in caches
        )


def _is_in_state(change: Change, coverage: Coverage) -> bool:
    label, now = change.path[0], change.now
    if label == "model" or now is None or change.path != change.attribute or isinstance(now.value, torch.Tensor):
        return False
    return coverage.has_entry(label, change.name, now.value)


def _is_read_elsewhere(change: Change, survey: Survey) -> bool:
    """By a method that something calls, by a layer around the owner, or by the user's loop."""
    around = (find(survey.root, change.attribute[:depth]) for depth in range(1, len(change.attribute) - 1))
    values = [node.value for node in around if node is not None and node.kind is Kind.OBJECT]
    kinds: set[type] = {type(unwrap(value) if isinstance(value, Module) else value) for value in values}
    own: type = type(_owner(change))
    readers = _usage(change).readers
    if not readers.isdisjoint(("forward", "__call__")) or any(usage_of(own, name).readers for name in readers):
        return True
    names = {change.name, *readers}
    return any(is_named_in_the_loop(name) or any(usage_of(kind, name).readers for kind in kinds) for name in names)


def _tensors(change: Change) -> Iterator[tuple[Path, Node]]:
    pending = [] if change.now is None else [(change.path, change.now)]
    while pending:
        path, node = pending.pop()
        if node.kind is Kind.TENSOR:
            yield path, node
        pending.extend(((*path, step), child) for step, child in node.children.items())


def _was_empty(change: Change) -> bool:
    return change.before is None or change.before.mark == (type(None), None)


def _owner(change: Change) -> Any:
    owner = change.owner.value
    return unwrap(owner) if isinstance(owner, Module) else owner


def _usage(change: Change) -> Usage:
    kind: type = type(_owner(change))
    return usage_of(kind, change.name)


def _nodes(node: Node | None) -> Iterator[Node]:
    pending = [] if node is None else [node]
    while pending:
        yield (node := pending.pop())
        pending.extend(node.children.values())
