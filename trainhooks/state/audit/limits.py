"""Where the audit's walk ends, and how it reads an object without running any of that object's code."""

from __future__ import annotations

import argparse
import contextlib
import inspect
import io
import queue
import socket
import sys
import threading
import types
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch.nn import Module
from torch.utils.data import DataLoader, Dataset, Sampler

from trainhooks.compat import bookkeeping, deepspeed_objects

# A class lists under this name the attributes that the audit is to leave alone.
IGNORE = "trainhooks_ignore"

# The objects of these packages serve a job, by logging, loading or launching. Restoring their insides would break them.
_SERVICES = (
    *("trainhooks", "torch.distributed", "torch._dynamo", "torch.cuda", "torch.utils", "torch.profiler", "torch.fx"),
    *("lightning", "pytorch_lightning", "accelerate.state", "accelerate.accelerator", "accelerate.hooks", "deepspeed"),
    *("transformers.trainer", "ignite.engine", "omegaconf", "datasets", "tokenizers", "tqdm", "rich", "wandb"),
    *("logging", "threading", "multiprocessing", "concurrent", "asyncio", "subprocess", "tempfile", "contextlib"),
    *("datetime", "weakref", "_weakrefset", "_thread", "re"),
)
_RESOURCES = (io.IOBase, socket.socket, threading.Thread, queue.Queue, type(threading.Lock()), type(threading.RLock()))
_NEVER_STATE = (*_RESOURCES, types.ModuleType, torch.device, Dataset, DataLoader, Sampler)
_NAMESPACES = (types.SimpleNamespace, argparse.Namespace)


@dataclass(frozen=True)
class Reading:
    """How the instances of one class are read. An ``installed`` class comes from a package, and not from the script."""

    is_service: bool
    has_attributes: bool
    installed: bool
    skipped: frozenset[str]
    slots: Mapping[str, Any]


@lru_cache(maxsize=4096)
def reading_of(kind: type) -> Reading:
    home, skipped = str(kind.__module__), bookkeeping.own_attributes(kind)
    file = getattr(sys.modules.get(home), "__file__", None) or ""
    installed, package = "-packages" in file, home.partition(".")[0]
    # A script may have the name of a standard module, but not its place.
    standard = package in sys.stdlib_module_names and home != "__main__"
    standard = standard and (not file or file.startswith((sys.base_prefix, sys.base_exec_prefix)))
    # A project's own folder may be called datasets. A library that is run from its source tree has a version.
    is_library = installed or standard or package == "trainhooks" or hasattr(sys.modules.get(package), "__version__")
    serves = is_library and any(home == name or home.startswith(name + ".") for name in _SERVICES)
    # A data set need not derive from Dataset. Its methods alone would not tell it from a replay buffer, which is state.
    serves |= "dataset" in kind.__name__.lower() and (hasattr(kind, "__getitem__") or hasattr(kind, "__iter__"))
    is_service = skipped is None or (not issubclass(kind, Module) and (serves or issubclass(kind, _NEVER_STATE)))
    slots = {
        name: member
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    }
    readable = bool(kind.__dictoffset__ or slots) and not issubclass(kind, type)
    ignored = inspect.getattr_static(kind, IGNORE, ())
    return Reading(
        is_service=is_service,
        has_attributes=readable and (not standard or kind in _NAMESPACES),
        installed=installed,
        skipped=(skipped or frozenset()) | _names(ignored),
        slots=slots,
    )


def own_dict(value: object) -> dict[str, Any]:
    try:
        table: dict[str, Any] = object.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return table


def attributes(value: object) -> dict[str, Any]:
    """What the object itself holds. No property and no ``__getattr__`` is called."""
    kind: type = type(value)
    table = own_dict(value)
    names, slots = _places(kind, tuple(table), _names(table[IGNORE]) if IGNORE in table else None)
    found = {name: table[name] for name in names}
    if "step" in found and bookkeeping.is_schedulers_patch(found["step"]):
        del found["step"]
    for name, member in slots:
        with contextlib.suppress(AttributeError):
            found[name] = member.__get__(value)
    return found


def ignored(owner: object) -> frozenset[str]:
    """The attributes that the audit leaves alone."""
    kind: type = type(owner)
    skipped, table = reading_of(kind).skipped, own_dict(owner)
    return skipped | _names(table[IGNORE]) if IGNORE in table else skipped


def is_client(value: object) -> bool:
    """Whether this is a package's object around a file, a socket or a thread, as an experiment tracker's is."""
    kind: type = type(value)
    if not reading_of(kind).installed or issubclass(kind, Module) or hasattr(kind, "state_dict"):
        return False
    near = list(own_dict(value).values())
    further = (item for part in near if not issubclass(type(part), _NEVER_STATE) for item in own_dict(part).values())
    return any(issubclass(type(item), _RESOURCES) for item in (*near, *further))


@lru_cache(maxsize=1024)
def _places(
    kind: type, keys: tuple[Any, ...], listed: frozenset[str] | None
) -> tuple[list[str], list[tuple[str, Any]]]:
    """The keys and the slots that are read, which are the same for most objects of one class."""
    reading = reading_of(kind)
    skipped = reading.skipped.union(listed or (), deepspeed_objects.own_attributes(keys))
    names = [
        key for key in keys if type(key) is str and key not in skipped and not key.startswith(bookkeeping.PREFIXES)
    ]
    return names, [(name, member) for name, member in reading.slots.items() if name not in skipped]


def _names(given: object) -> frozenset[str]:
    if isinstance(given, str):
        return frozenset({given})
    return frozenset(given) if isinstance(given, (list, tuple, set, frozenset)) else frozenset()
