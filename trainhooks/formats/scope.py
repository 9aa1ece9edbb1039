"""What a job's state may refer to, and what one pass over that state has met."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from torch.nn import Module

from trainhooks.tensors.names import Anatomy

KeyPath = tuple[object, ...]


@dataclass(eq=False)
class Scope:
    """The job's ``objects`` by label, and its model. State that refers to one of them stores only its name.

    A *part* is any other object with a ``state_dict`` that lies within state, as one scheduler may within another's.
    Its state is stored, and is loaded into the object that the next launch has in the same place. ``as_part`` gives
    what has the two methods for such an object, and None for any other.
    """

    model: Module
    objects: Mapping[str, Any]
    as_part: Callable[[Any], Any]
    # For a pass that has walked the model already.
    anatomy: Anatomy | None = None
    # The parts met so far, by key path.
    parts: dict[str, Any] = field(default_factory=dict)
    # Each changeable value met so far, by its id: the value, its stored form and its first path.
    met: dict[int, tuple[Any, Any, KeyPath]] = field(default_factory=dict)
    # The first and a later path of each value that was met again.
    repeats: list[tuple[KeyPath, KeyPath]] = field(default_factory=list)
    # The tensors with short paths. Deeper ones are many, and nobody else holds them.
    tensors: dict[KeyPath, Any] = field(default_factory=dict)

    # The longest path that counts as short, as in components['stats']['losses'][0].
    NEAR: ClassVar[int] = 3

    def values(self) -> dict[KeyPath, Any]:
        """The changeable values met so far, themselves, by path."""
        found = {path: value for value, _, path in self.met.values()}
        return found | {later: found[first] for first, later in self.repeats} | self.tensors

    @cached_property
    def labels(self) -> dict[int, str]:
        return {id(value): name for name, value in reversed(list(self.objects.items()))}

    @cached_property
    def live(self) -> dict[str, Any]:
        """All that can be referred to. Few states refer to anything, so the model is walked only on demand."""
        found: dict[str, Any] = {}
        anatomy = self.anatomy or Anatomy(self.model)
        for prefix, module in anatomy.modules:
            # A wrapper has the name of the module inside it, which comes after it.
            name = f"model.{prefix}".removesuffix(".")
            if name in found:
                found[f"{name} in {type(found[name]).__name__}"] = found[name]
            found[name] = module
        found |= {f"model.{name}": value for name, value in anatomy.parameters.items()}
        return found | dict(self.objects)

    @cached_property
    def names(self) -> dict[int, str]:
        return {id(value): name for name, value in reversed(self.live.items())}

    def resolve(self, name: str) -> Any:
        """The live object of this name, or None. A launch without a wrapper has the module that was inside it."""
        return self.live.get(name, self.live.get(name.rpartition(" in ")[0]))
