"""Copy the state of the `random` module's generator straight from its memory.

`getstate` makes an object of each of its 625 words, which shows once for each batch of a light loader. This relies on
the layout of CPython's C struct, and checks that first.
"""

import ctypes
import random
import struct
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

_WORDS = struct.Struct("i624I")  # the position, then the words
_GENERATOR: Any = getattr(random.getstate, "__self__", None)


def _memory() -> memoryview | None:
    start = object.__basicsize__
    if sys.implementation.name != "cpython" or type(_GENERATOR) is not random.Random:
        return None
    if random.Random.__basicsize__ < start + _WORDS.size:
        return None
    memory = memoryview((ctypes.c_ubyte * _WORDS.size).from_address(id(_GENERATOR) + start)).cast("B")
    position, *words = _WORDS.unpack(memory)
    return memory if (*words, position) == random.getstate()[1] else None


_MEMORY = _memory()


def undo_point() -> Callable[[], None]:
    """Return a function that puts the `random` module's generator back to where it is now."""
    if (memory := _MEMORY) is None:
        return partial(random.setstate, random.getstate())
    words, normal = memory.tobytes(), _GENERATOR.gauss_next

    def undo() -> None:
        memory[:] = words
        _GENERATOR.gauss_next = normal

    return undo
