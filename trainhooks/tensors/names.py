"""A model's tensors under their unwrapped names, whatever DDP, compile or checkpointing wrappers it wears."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from torch import Tensor
from torch.nn import Module, ModuleList, Parameter

from trainhooks.compat import deepspeed_objects, fsdp1
from trainhooks.compat.torch_modules import HIDDEN_CHILDREN, WRAPPED_CHILD, buffer_table, child_table, parameter_table
from trainhooks.compat.torch_modules import metadata_of as metadata_of
from trainhooks.compat.torch_modules import set_metadata as set_metadata

TensorT = TypeVar("TensorT", bound=Tensor)

# Unlike "module", these are nobody's choice for the name of a layer.
_RESERVED = HIDDEN_CHILDREN | {"_orig_mod"}


class StageList(ModuleList):
    """The pipeline stages of one rank. Like a wrapper, it adds nothing to their names."""


def _wrapped_child(module: Module | None) -> str | None:
    kind: type = type(module)
    return _child_wrapped_by(kind)


@lru_cache(maxsize=4096)
def _child_wrapped_by(kind: type) -> str | None:
    for base in kind.__mro__:
        if base.__module__.startswith("torch.") and base.__name__ in WRAPPED_CHILD:
            return WRAPPED_CHILD[base.__name__]
    return None


def _inside(module: Module | None) -> tuple[str, Module] | None:
    """The name and the module that a wrapper holds; None for any other module."""
    if (name := _wrapped_child(module)) is None or (inner := _child(module, name)) is None:
        return None
    return name, inner


def _child(module: Module | None, name: str) -> Module | None:
    # A scripted module's table has no `get`.
    return child_table(module)[name] if module is not None and name in child_table(module) else None


def unwrap(model: Module) -> Module:
    """The model inside its outer wrappers. Wrapped submodules stay as they are."""
    while inside := _inside(model):
        model = inside[1]
    return model


def children(module: Module, prefix: str) -> list[tuple[str, Module]]:
    """The children of the module at `prefix`, each with its unwrapped prefix ("" or a name that ends in a dot)."""
    wrapped, are_stages = _wrapped_child(module), type(module) is StageList
    return [
        (prefix if name == wrapped or are_stages else f"{prefix}{name}.", child)
        for name, child in child_table(module).items()
        if child is not None
    ]


def walk(module: Module, prefix: str = "") -> list[tuple[str, Module]]:
    """Every module, wrappers too, with its unwrapped prefix. A shared module comes once for each of its names."""
    found, pending = [], [(prefix, module)]
    while pending:
        found.append(entry := pending.pop())
        if child_table(entry[1]):
            pending += reversed(children(entry[1], entry[0]))
    return found


class Anatomy:
    """A model's modules and registered tensors, from one walk. It holds until the model is next changed."""

    def __init__(self, model: Module) -> None:
        self.model, self.modules = model, walk(model)

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        return self._registered(parameter_table)

    @cached_property
    def buffers(self) -> dict[str, Tensor]:
        return self._registered(buffer_table)

    def of_kind(self, is_wanted: Callable[[type], bool]) -> list[Any]:
        """The modules of some classes. Each class is asked about once."""
        wanted = set(filter(is_wanted, self._kinds))
        return [module for _, module in self.modules if type(module) in wanted] if wanted else []

    @cached_property
    def _kinds(self) -> set[type]:
        return {type(module) for _, module in self.modules}

    def _registered(self, table: Callable[[Module], Mapping[str, TensorT | None]]) -> dict[str, TensorT]:
        return {
            prefix + name: value
            for prefix, module in self.modules
            for name, value in table(module).items()
            if value is not None
        }


def unwrapped_parameters(model: Module) -> dict[str, Parameter]:
    """Every parameter by its unwrapped name. A tied one is listed under each alias."""
    return Anatomy(model).parameters


def unwrapped_buffers(model: Module) -> dict[str, Tensor]:
    """Every buffer, persistent or not, by its unwrapped name. A tied one is listed under each alias."""
    return Anatomy(model).buffers


def unwrapped_state_dict(model: Module) -> OrderedDict[str, Any]:
    """`model.state_dict()` as the same model without wrappers would give it, `_metadata` included."""
    return state_and_anatomy(model)[0]


def state_and_anatomy(model: Module) -> tuple[OrderedDict[str, Any], Anatomy]:
    """`unwrapped_state_dict`, and the model as that has left it: FSDP2 puts its sharded parameters back for it."""
    state, anatomy = fsdp1.state_dict(model), Anatomy(model)
    rename = path_unwrapper(model)
    is_wrapped = bool(anatomy.of_kind(lambda kind: kind is StageList or _child_wrapped_by(kind) is not None))
    result = OrderedDict(((rename_owner(key, rename), value) for key, value in state.items()) if is_wrapped else state)
    if deepspeed_objects.is_in_use():
        result.update(_outlines(anatomy, result))
    if (metadata := metadata_of(state)) is not None:
        # The wrapped module comes after its wrapper, so its version is the one that stays.
        set_metadata(result, {rename(path): entry for path, entry in metadata.items()} if is_wrapped else metadata)
    return result, anatomy


def _outlines(anatomy: Anatomy, names: Collection[str]) -> dict[str, Tensor]:
    """A meta tensor for each ZeRO-3 parameter, whose own shape comes and goes."""
    held = {name: item for name, item in anatomy.parameters.items() if deepspeed_objects.is_partitioned(item)}
    outlines = {id(item): deepspeed_objects.outline_of(item) for item in held.values()}
    return {name: outlines[id(item)] for name, item in held.items() if name in names}


def path_unwrapper(model: Module) -> Callable[[str], str]:
    """A function from the path of one of the model's own submodules to its unwrapped path."""
    known: dict[str, tuple[str, Module | None]] = {"": ("", model)}
    return lambda path: _locate(path, known)[0]


def _locate(path: str, known: dict[str, tuple[str, Module | None]]) -> tuple[str, Module | None]:
    # Not a closure that calls itself, which would keep the model alive until a full garbage collection.
    if (found := known.get(path)) is None:
        head, _, name = path.rpartition(".")
        plain, module = _locate(head, known)
        while (inside := _inside(module)) and _child(module, name) is None:
            module = inside[1]
        if type(module) is not StageList and (not inside or inside[0] != name):
            plain = f"{plain}.{name}" if plain else name
        found = known[path] = (plain, _child(module, name))
    return found


def rename_owner(name: str, rename: Callable[[str], str]) -> str:
    """Apply a function on module paths to the name of a tensor."""
    path, _, leaf = name.rpartition(".")
    path = rename(path)
    return f"{path}.{leaf}" if path else leaf


def wrapped_name(model: Module, name: str) -> str:
    """The key under which `model.load_state_dict` looks for the tensor with this unwrapped name."""
    parts: list[str] = []
    module: Module | None = model
    for part in name.split("."):
        while inside := _inside(module):
            if inside[0] not in HIDDEN_CHILDREN:
                parts.append(inside[0])
            module = inside[1]
        parts.append(part)
        module = _child(module, part)
    return ".".join(parts)


def resolve_stored_names(stored: Collection[str], expected: Collection[str]) -> dict[str, str]:
    """Map each stored name to what it is without the wrappers that the saved model wore.

    A file does not say whether `module` was a wrapper or a layer, so the receiving model's names decide. No two
    names are merged: the one that would be keeps its stored spelling.
    """
    expected = set(expected)
    renamed = {name: name for name in stored}
    if expected.issuperset(renamed):
        return renamed
    owners = {name[: index + 1] for name in expected for index, letter in enumerate(name) if letter == "."}
    entries = [(name, [part for part in name.split(".") if part not in _RESERVED] or [name]) for name in stored]
    taken = set(renamed)
    for name, plain in _resolve(entries, "", expected, owners).items():
        if plain not in taken:
            renamed[name] = plain
            taken.add(plain)
    return renamed


def _resolve(entries: list[tuple[str, list[str]]], prefix: str, expected: set[str], owners: set[str]) -> dict[str, str]:
    resolved: dict[str, str] = {}
    groups: dict[str, list[tuple[str, list[str]]]] = {}
    for name, parts in entries:
        if len(parts) > 1 and (parts[0] == "module" or f"{prefix}{parts[0]}." in owners):
            groups.setdefault(parts[0], []).append((name, parts[1:]))
        else:
            resolved[name] = prefix + ".".join(parts)
    doubtful = groups.pop("module", None)
    for part, group in groups.items():
        resolved |= _resolve(group, f"{prefix}{part}.", expected, owners)
    if doubtful:
        choice = _resolve(doubtful, f"{prefix}module.", expected, owners)
        # A wrapper holds the whole of a module, so `module` is none where its siblings belong to the model.
        if expected.isdisjoint(resolved.values()):
            stripped = _resolve(doubtful, prefix, expected, owners)
            gain = len(expected.intersection(stripped.values())) - len(expected.intersection(choice.values()))
            if gain > 0 or (gain == 0 and f"{prefix}module." not in owners):
                choice = stripped
        resolved |= choice
    return resolved


def resolve_stored_metadata(metadata: Mapping[str, Any], renamed: Mapping[str, str]) -> dict[str, Any]:
    """Move module versions to where `resolve_stored_names` put the tensors of those modules."""
    entries = {
        ".".join(part for part in path.split(".") if part not in HIDDEN_CHILDREN): entry
        for path, entry in metadata.items()
        if isinstance(entry, Mapping)
    }
    moved = {}
    for name, plain in renamed.items():
        if name != plain:
            old, new = name.split(".")[:-1], plain.split(".")[:-1]
            while True:
                if (path := ".".join(old)) in entries:
                    moved[".".join(new)] = entries[path]
                if not new:
                    break
                while old and old.pop() != new[-1]:
                    pass
                new.pop()
    return entries | moved
