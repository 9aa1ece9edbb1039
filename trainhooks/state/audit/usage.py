"""How a class's own methods use one of its attributes, read from their bytecode.

No look at a value tells a cached activation from a memory bank. The code does: it reads a bank before it writes to it.
"""

from __future__ import annotations

import dis
import inspect
import types
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

_READS = ("LOAD_ATTR", "LOAD_METHOD")
JUMPS = frozenset((*dis.hasjrel, *dis.hasjabs))


@dataclass(frozen=True)
class Usage:
    """Methods by name, ``__init__`` aside. ``readers`` may read a value that an earlier call left there."""

    writers: frozenset[str]
    readers: frozenset[str]
    # Every global and attribute that the writers mention, such as `perf_counter` or `randn`.
    writers_use: frozenset[str]


@lru_cache(maxsize=4096)
def usage_of(kind: type, name: str) -> Usage:
    writers, readers, used = set(), set(), set[str]()
    for method, code in _methods(kind):
        if method == "__init__" or (name not in code.co_names and name not in code.co_consts):
            continue
        writes, reads = _scan(code, name)
        if writes:
            writers.add(method)
            used.update(code.co_names)
        if reads:
            readers.add(method)
    return Usage(frozenset(writers), frozenset(readers), frozenset(used))


@lru_cache(maxsize=4096)
def names_in(kind: type, method: str) -> frozenset[str]:
    """Every global and attribute that the method mentions, in this class or a base."""
    return frozenset(name for found, code in _methods(kind) if found == method for name in code.co_names)


def _methods(kind: type) -> Iterator[tuple[str, types.CodeType]]:
    for base in kind.__mro__:
        for name, member in vars(base).items():
            function = member.fget if type(member) is property else member
            if type(function) is types.FunctionType and type(inner := inspect.unwrap(function)) is types.FunctionType:
                pending = [inner.__code__]
                while pending:
                    yield name, (code := pending.pop())
                    pending.extend(item for item in code.co_consts if isinstance(item, types.CodeType))


def _scan(code: types.CodeType, name: str) -> tuple[bool, bool]:
    """Whether the code writes the attribute, and whether it may read it before it has."""
    writes = reads = False
    targets: list[int] = []
    # A write counts for the reads that follow, up to where a jump from before it lands.
    written_until = -1.0
    instructions = list(dis.get_instructions(code))
    for index, instruction in enumerate(instructions):
        if instruction.opcode in JUMPS:
            targets.append(instruction.argval)
        if type(instruction.argval) is not str or instruction.argval != name:
            continue
        is_constant = instruction.opname == "LOAD_CONST"
        sets = is_constant and any(
            item.argval in ("register_buffer", "setattr") for item in instructions[max(index - 3, 0) : index]
        )
        sets_item = instruction.opname in _READS and "STORE_SUBSCR" in [
            item.opname for item in instructions[index + 2 : index + 3]
        ]
        if instruction.opname == "STORE_ATTR" or sets:
            writes = True
            ahead = [target for target in targets if target > instruction.offset]
            written_until = max(written_until, min(ahead, default=float("inf")))
        elif sets_item:
            writes = True
        elif (instruction.opname in _READS or is_constant) and instruction.offset >= written_until:
            reads = True
    return writes, reads
