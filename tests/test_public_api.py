"""Every public name is a promise. To add one, add its lines to data/public_api.txt; never change or remove a line."""

import importlib
import inspect
import pkgutil
from pathlib import Path

import trainhooks.integrations
from tests.stacks.names import STACKS

PINNED = Path(__file__).parent / "data" / "public_api.txt"
INTEGRATIONS = [module.name for module in pkgutil.iter_modules(trainhooks.integrations.__path__)]
MODULES = [
    "trainhooks",
    "trainhooks.weights",
    "trainhooks.config",
    "trainhooks.tools",
    *(f"trainhooks.integrations.{name}" for name in INTEGRATIONS if name not in STACKS),
]


def signature(function):
    found = inspect.signature(function)
    parameters = [item.replace(annotation=item.empty) for item in found.parameters.values() if item.name != "self"]
    return str(found.replace(parameters=parameters, return_annotation=found.empty))


def describe(name, value):
    if not inspect.isclass(value):
        yield name + signature(value)
    elif issubclass(value, Exception):
        yield f"{name}({', '.join(base.__name__ for base in value.__bases__)})"
    else:
        # The library makes these, and users only read them.
        received = value.__name__ in ("Checkpoint", "HookContext", "LoadReport") or ".tools." in name
        yield name if received else name + signature(value)
        members = {**getattr(value, "__dataclass_fields__", {}), **vars(value)}
        for member in sorted(member for member in members if not member.startswith("_")):
            yield f"{name}.{member}" + (signature(members[member]) if inspect.isfunction(members[member]) else "")


def surface(modules=MODULES):
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            yield from describe(f"{module.__name__}.{name}", getattr(module, name))


def test_public_names_and_signatures_are_as_pinned():
    elsewhere = tuple(f"trainhooks.integrations.{name}." for name in STACKS if name in INTEGRATIONS)
    assert list(surface()) == [line for line in PINNED.read_text().splitlines() if not line.startswith(elsewhere)]
