"""Lightning comes as ``lightning`` and as ``pytorch_lightning``: the same code, but classes that are not the same."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

# The names of each package's two halves.
_PACKAGES = {
    "lightning": {"pytorch": "lightning.pytorch", "fabric": "lightning.fabric"},
    "pytorch_lightning": {"pytorch": "pytorch_lightning", "fabric": "lightning_fabric"},
}


def module_for(thing: object, name: str) -> Any:
    """A module of the package that ``thing`` is from, named as within ``lightning``: ``"pytorch.callbacks"``."""
    tops = (base.__module__.partition(".")[0] for base in type(thing).__mro__)
    half, dot, rest = name.partition(".")
    return import_module(_PACKAGES[next(top for top in tops if top in _PACKAGES)][half] + dot + rest)


def callback_classes() -> list[Any]:
    """``Callback`` of each package that is imported already, or else of the first that is installed.

    Either trainer takes the other's callbacks in a list, so a package that is imported later works too.
    """
    names = [halves["pytorch"] for halves in _PACKAGES.values()]
    if imported := [module for name in names if (module := sys.modules.get(name)) is not None]:
        return [module.Callback for module in imported]
    for top, name in zip(_PACKAGES, names, strict=True):
        try:
            return [import_module(name).Callback]
        except ModuleNotFoundError as error:
            if error.name not in (top, name):
                raise
    raise ModuleNotFoundError(
        "trainhooks.integrations.lightning needs Lightning. Install it with: pip install 'trainhooks[lightning]', "
        "or 'trainhooks[pytorch-lightning]'",
        name="lightning",
    )
