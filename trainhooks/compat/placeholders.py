"""Inert stand-ins for the classes and functions that a foreign pickle names.

torch's weights-only loader refuses a whole file for one unknown object. To offer it a stand-in, this must spell the
object's name as the loader does, which takes torch's private tables, and must know how NumPy pickles its arrays.
"""

import pickletools
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, BinaryIO, ClassVar, SupportsIndex

import numpy as np
import torch
from torch._utils import IMPORT_MAPPING, NAME_MAPPING

_REGISTRY_LOCK = threading.Lock()
_BLOCKED_MODULES = ("os", "posix", "nt", "sys")


class Placeholder:
    """Takes the place of a pickled object whose class was not imported. It holds nothing and does nothing."""

    origin: ClassVar[str] = "object"

    def __init__(self, *args: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass

    def __repr__(self) -> str:
        return f"<placeholder for {self.origin}>"


class _Dtype(Placeholder):
    """NumPy trusts the flags in a pickled dtype, so the real one is made anew from its code and byte order."""

    origin = "numpy.dtype"

    def __init__(self, code: str, *flags: object) -> None:
        if not re.fullmatch(r"[a-zA-Z]\d+", code):
            raise ValueError(f"unknown NumPy dtype {code!r}")
        # Records and dates stay raw bytes.
        self.real = np.dtype(code if code[0] in "biufcSUO" else f"V{code[1:]}")

    def __setstate__(self, state: Any) -> None:
        self.real = self.real.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __new__(cls, *args: object) -> Any:
        # NumPy's own pickles only name the class. A call would give any amount of uninitialised memory.
        raise ValueError("an array is made without its values")

    def __setstate__(self, state: Any) -> None:
        version, shape, dtype, fortran, data = state
        if dtype.real.hasobject and len(data) != np.prod(shape):
            raise ValueError("an object array does not match its shape")
        super().__setstate__((version, shape, dtype.real, fortran, data))

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        return np.asarray(self).__reduce_ex__(protocol)

    def __repr__(self) -> str:
        return repr(np.asarray(self))


def _empty_array(*args: object) -> _Array:
    return np.empty(0, np.uint8).view(_Array)


def _scalar(dtype: _Dtype, data: bytes) -> Any:
    return np.frombuffer(data, dtype.real, count=1)[0] if dtype.real.itemsize else dtype.real.type()


def _empty_bytes(*args: object) -> bytes | Placeholder:
    # b"" is pickled as a call with no arguments.
    return Placeholder() if args else b""


def _attribute(*args: object) -> type[Placeholder]:
    # Nested classes and methods are pickled as getattr calls, and the result may be called in turn.
    return Placeholder


_NUMPY: dict[str, Any] = {
    "numpy.dtype": _Dtype,
    "numpy.ndarray": _Array,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy._core.multiarray._reconstruct": _empty_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy._core.multiarray.scalar": _scalar,
}
_FILLED_LIKE = {"SETITEM": OrderedDict, "SETITEMS": OrderedDict, "APPEND": list, "APPENDS": list}


@dataclass(frozen=True)
class Globals:
    """What a pickle names."""

    containers: dict[str, type | None] = field(default_factory=dict)
    """Each name, with the built-in container that its objects are filled like, if any."""
    disguises: dict[int, int] = field(default_factory=dict)
    """Bytes to show torch instead, by position. It refuses even a stand-in for `os.x`, but takes one for `Os.x`."""


def scan(pickled: BinaryIO) -> Globals:
    """Find the globals of one pickle without running it."""
    found = Globals()
    # Each entry is the global that the value came from.
    stack: list[str | None] = []
    marks: list[int] = []
    memo: dict[object, str | None] = {}
    for op, argument, position in pickletools.genops(pickled):
        if op.name == "GLOBAL":
            module, name = str(argument).split(" ", 1)
            if module in _BLOCKED_MODULES and position is not None:
                module = module.capitalize()
                found.disguises[position + 1] = ord(module[0])
            stack.append(_modern_name(module, name))
            found.containers.setdefault(_modern_name(module, name), None)
        elif op.name == "MARK":
            marks.append(len(stack))
        elif op.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif op.name.endswith("GET"):
            stack.append(memo.get(argument))
        else:
            taken = len(op.stack_before)
            if pickletools.markobject in op.stack_before:
                del stack[marks.pop() :]
                taken = op.stack_before.index(pickletools.markobject)
            origin = stack[-taken] if taken else None
            del stack[len(stack) - taken :]
            if origin is not None and op.name in _FILLED_LIKE:
                found.containers[origin] = _FILLED_LIKE[op.name]
            keeps_origin = op.name in ("REDUCE", "NEWOBJ", "BUILD", *_FILLED_LIKE)
            stack.extend([origin if keeps_origin else None] * len(op.stack_after))
    return found


def _modern_name(module: str, name: str) -> str:
    """Pickles spell some names as Python 2 did. This is the name that torch looks up."""
    return ".".join(NAME_MAPPING.get((module, name), (IMPORT_MAPPING.get(module, module), name)))


def _stand_in(name: str, container: type | None) -> Any:
    if name == "builtins.getattr":
        return _attribute
    if name == "builtins.bytes":
        return _empty_bytes
    members: dict[str, object] = {"origin": name}
    if container is not None:
        # torch fills only the built-in containers, so a subclass of dict or list comes back as one of those.
        members["__new__"] = lambda *args: container()
    return type("Placeholder", (Placeholder,), members)


@contextmanager
def standing_in(names: dict[str, type | None]) -> Iterator[None]:
    """Let torch's weights-only loader resolve `names`. Its own globals win, and then those that the user registered."""
    with _REGISTRY_LOCK:
        before = torch.serialization.get_safe_globals()
        users = dict(_registered(entry) for entry in before)
        allowed = {name: _stand_in(name, container) for name, container in names.items()} | users | _NUMPY
        torch.serialization.clear_safe_globals()
        try:
            torch.serialization.add_safe_globals([Placeholder, *((value, name) for name, value in allowed.items())])
            yield
        finally:
            torch.serialization.clear_safe_globals()
            torch.serialization.add_safe_globals(before)


def _registered(entry: Any) -> tuple[str, Any]:
    if isinstance(entry, tuple):
        return entry[1], entry[0]
    return f"{entry.__module__}.{entry.__qualname__}", entry
