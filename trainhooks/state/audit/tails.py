"""What the user's loop is about to reset, in the code that follows ``step_end`` or ``epoch_end``.

A resume skips that code. A new launch's objects are reset anyway, so it is exact as long as nothing is restored there.
A constant other than the first value is stored in advance.
The save comes before the code has ever run, so only its text can tell. Plain statements such as ``model.train()``,
``meter.reset()`` and ``model.total = 0`` are understood.
"""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from torch.nn import Module

from trainhooks.compat.torch_modules import buffer_table, child_table
from trainhooks.state.audit import limits
from trainhooks.state.audit.changes import Change
from trainhooks.state.audit.survey import Path, Survey
from trainhooks.state.audit.usage import JUMPS, names_in
from trainhooks.tensors.names import unwrap

_VARIABLES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT", "BUILD_LIST", "BUILD_MAP")
_UNREAD = ("PUSH_NULL", "PRECALL", "EXTENDED_ARG", "NOP")


@dataclass(frozen=True)
class _Statement:
    """``names`` is a variable and a chain of attributes. The last is called with no argument, or set to a constant."""

    names: tuple[str, ...]
    is_call: bool
    # The constant, unless it is an empty container.
    value: tuple[Any, ...] = ()


def about_to_be_reset(changes: list[Change], survey: Survey) -> tuple[set[Change], dict[Path, Any]]:
    """The changes that are undone or overwritten, and the constant that each overwritten attribute gets."""
    found, constants = set[Change](), dict[Path, Any]()
    for frame in _frames_of_the_loop():
        statements, is_loop = _rest_of_the_turn(frame.f_code, frame.f_lasti)
        for statement in statements:
            if (path := survey.home_of(_resolve(statement.names[:-1], frame))) is not None:
                within = [change for change in changes if change.path[: len(path)] == path]
                found |= {change for change in within if _resets(statement, change, len(path))}
                constants |= {(*path, statement.names[-1]): value for value in statement.value}
        if is_loop:
            break
    return found, constants


def is_named_in_the_loop(attribute: str) -> bool:
    return any(attribute in frame.f_code.co_names for frame in _frames_of_the_loop())


def _resets(statement: _Statement, change: Change, depth: int) -> bool:
    last = statement.names[-1]
    if not statement.is_call:
        return change.path[depth : depth + 1] == (last,)
    if last == "train" or change.name in ("training", "requires_grad"):
        return last == "train" and change.name == "training"
    if last in ("clear", "zero_") and depth >= len(change.attribute):
        return True
    owner = change.owner.value
    kind: type = type(unwrap(owner) if isinstance(owner, Module) else owner)
    return last.startswith(("reset", "clear")) and not names_in(kind, last).isdisjoint((change.name, "setattr"))


def _frames_of_the_loop() -> Iterator[types.FrameType]:
    """The user's frames, from the one that has called ``step_end`` or ``epoch_end`` outwards."""
    frame, has_passed_the_call = inspect.currentframe(), False
    while frame is not None:
        is_ours = frame.f_globals.get("__name__", "").startswith("trainhooks.")
        if has_passed_the_call and is_ours:
            return
        if has_passed_the_call:
            yield frame
        has_passed_the_call |= is_ours and frame.f_code.co_name in ("step_end", "epoch_end")
        frame = frame.f_back


@lru_cache(maxsize=64)
def _rest_of_the_turn(code: types.CodeType, offset: int) -> tuple[tuple[_Statement, ...], bool]:
    """The statements from ``offset`` on that are sure to run, and whether they end with the turn of a loop."""
    statements, names, skipped_until = list[_Statement](), list[str](), 0
    is_constant = follows_constant = False
    value: tuple[Any, ...] = ()
    for item in dis.get_instructions(code):
        if item.offset <= offset or item.opname in _UNREAD:
            continue
        if item.opcode in JUMPS and item.argval <= offset and item.offset >= skipped_until:
            return tuple(statements), True
        if item.opcode in JUMPS:
            skipped_until = max(skipped_until, item.argval)
        elif item.opname.startswith("RETURN") and item.offset >= skipped_until:
            break
        if item.opname.startswith(_VARIABLES) and type(item.argval) is str:
            names, follows_constant = [item.argval], is_constant
        elif item.opname in ("LOAD_ATTR", "LOAD_METHOD") and names:
            names.append(item.argval)
        else:
            if item.offset >= skipped_until and item.opname == "STORE_ATTR" and names and follows_constant:
                statements.append(_Statement((*names, item.argval), is_call=False, value=value))
            elif item.offset >= skipped_until and item.opname.startswith("CALL") and item.arg == 0 and len(names) > 1:
                statements.append(_Statement(tuple(names), is_call=True))
            names = []
        is_constant = item.opname in _CONSTANTS and not (item.opname.startswith("BUILD") and item.arg)
        if is_constant:
            value = () if item.opname.startswith("BUILD") else (item.argval,)
    return tuple(statements), False


def _resolve(names: tuple[str, ...], frame: types.FrameType) -> Any:
    value = frame.f_locals.get(names[0], frame.f_globals.get(names[0]))
    for name in names[1:]:
        tables = [limits.own_dict(value)]
        if isinstance(value, Module):
            tables += [dict(table(part).items()) for part in (value, unwrap(value)) for table in _TABLES]
        value = next((table[name] for table in tables if name in table), None)
    return unwrap(value) if isinstance(value, Module) else value


_TABLES: tuple[Any, ...] = (child_table, buffer_table, limits.own_dict)
