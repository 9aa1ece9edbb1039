"""Build the object that a ``_target_`` names. A wrong config is a short error; a bug keeps its traceback."""

from __future__ import annotations

import difflib
import inspect
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import MISSING, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainhooks.errors import TrainhooksError, UsageError

_HYDRA_KEYS = {"_target_", "_args_", "_partial_", "_convert_", "_recursive_"}
# An error that passed through no other code than this can only have come from a value in the config.
_LIBRARIES = {"hydra", "omegaconf", "torch", "trainhooks", *sys.stdlib_module_names}


def plain(node: Any) -> Any:
    """The node as dicts and lists, with its interpolations resolved."""
    try:
        return OmegaConf.to_container(node, resolve=True) if OmegaConf.is_config(node) else node
    except OmegaConfBaseException as error:
        raise UsageError(describe(error)) from None


def describe(error: OmegaConfBaseException) -> str:
    cause = str(error).splitlines()[0]
    return f"{error.full_key}: {cause}" if error.full_key else cause


def closest(name: object, known: Iterable[object]) -> str:
    """A sentence with the known name that was probably meant, or else with all of them."""
    names = [str(item) for item in known]
    if found := difflib.get_close_matches(str(name).lower(), names, 1):
        return f"Did you mean {found[0]!r}?"
    return f"Choose from: {', '.join(names)}." if names else ""


def build(node: Any, where: str, *args: Any, **objects: Any) -> Any:
    """Call the node's target with its arguments, and with ``args`` and ``objects`` as they are."""
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise UsageError(f"{where} needs a _target_, the dotted name of a class or a function.")
    if not (args or objects):
        check(node, where)
        return _instantiated(node, where)
    if taken := [name for name in objects if name in node]:
        raise UsageError(f"{where}.{taken[0]} cannot be set there: it comes from the top level of the config.")
    check({**node, "_partial_": False}, where, len(args), objects)
    # Hydra would copy the containers among the objects, and resolve a config's secrets.
    call = _instantiated({**node, "_partial_": True}, where)
    return _called(lambda: call(*args, **objects), where)


def check(node: Any, where: str, positional: int = 0, given: Iterable[str] = ()) -> None:
    """Import each target under ``node`` and compare its signature with its arguments. Nothing is called."""
    if isinstance(node, list):
        node = dict(enumerate(node))
    if not isinstance(node, Mapping):
        return
    if "_target_" in node:
        _check_arguments(node, where, positional, given)
    if node.get("_recursive_", True):
        for key, child in node.items():
            check(child, f"{where}.{key}")


def lacks_argument(node: Mapping[str, Any], key: str, where: str) -> bool:
    """Whether the node's target has no parameter of this name."""
    signature = _signature(node["_target_"], where) if "_target_" in node else None
    return signature is not None and key not in signature.parameters


def _signature(name: Any, where: str) -> inspect.Signature | None:
    target = _instantiated({"_target_": name, "_partial_": True}, f"{where}._target_").func
    try:
        return inspect.signature(target)
    except (TypeError, ValueError):
        return None


def _check_arguments(node: Mapping[str, Any], where: str, positional: int, given: Iterable[str]) -> None:
    name = node["_target_"]
    if (signature := _signature(name, where)) is None:
        return
    keys = [key for key in node if key not in _HYDRA_KEYS]
    parameters = list(signature.parameters.values())[positional:]
    known = [item.name for item in parameters if item.kind is not item.VAR_POSITIONAL and item.name not in given]
    if not any(item.kind is item.VAR_KEYWORD for item in parameters):
        for key in keys:
            if key not in known:
                raise UsageError(f"{where}.{key}: {name} takes no such argument. {closest(key, known)}".strip())
    for key in keys:
        value, parameter = node[key], signature.parameters.get(key)
        if isinstance(value, str) and value == MISSING:
            if not node.get("_partial_"):
                raise UsageError(f"{where}.{key} has no value yet. Give it one, as in {where}.{key}=...")
        # torch's schedulers take any value, and fail only at their first step, an epoch later.
        elif str(name).startswith("torch.") and _wants_number(parameter) and isinstance(value, str):
            raise UsageError(f"{where}.{key} must be a number, not {value!r}.")
    if not node.get("_partial_"):
        try:
            signature.bind(*range(positional or len(node.get("_args_", ()))), **dict.fromkeys([*keys, *given]))
        except TypeError as error:
            raise UsageError(f"{where}: cannot call {name}: {error}.") from None


def _wants_number(parameter: inspect.Parameter | None) -> bool:
    if parameter is None:
        return False
    return type(parameter.default) is float or parameter.annotation in (int, float, "int", "float")


def _instantiated(node: Mapping[str, Any], where: str) -> Any:
    return _called(lambda: instantiate({"_convert_": "all", **node}), where)


def _called(call: Callable[[], Any], where: str) -> Any:
    try:
        return call()
    except Exception as error:
        failure = _explained(error, where)
        if all(failure is not item for item in _causes(error)):
            failure.__cause__ = error
    # Raised out here, so that a bug's traceback is not buried under Hydra's.
    raise failure


def _explained(error: BaseException, where: str) -> BaseException:
    chain = list(_causes(error))
    if own := next((item for item in chain if isinstance(item, TrainhooksError)), None):
        return UsageError(f"{where}: {own}") if isinstance(own, UsageError) else own
    if bug := next((item for item in chain if isinstance(item, SyntaxError) or _passed_user_code(item)), None):
        return bug
    if isinstance(error, InstantiationException) and str(error).startswith("Error locating target"):
        target = str(error).split("'")[1]
        return UsageError(
            f"{where}: cannot import {target!r} ({chain[-1]}). Name a class or a function in a module that is "
            "installed or in the working folder."
        )
    if isinstance(chain[-1], MemoryError):
        return chain[-1]
    cause = describe(chain[-1]) if isinstance(chain[-1], OmegaConfBaseException) else str(chain[-1])
    return UsageError(f"{where}: {cause.strip().partition(chr(10))[0] or type(chain[-1]).__name__}")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _passed_user_code(error: BaseException) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] not in _LIBRARIES for module in modules)
