"""``output_from``: the weights that a component such as an EMA holds, under the model's names."""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import torch

from trainhooks.errors import MismatchError, UsageError
from trainhooks.formats import plain
from trainhooks.formats.lazy import Deferred
from trainhooks.formats.manifest import TRAINER_STATE
from trainhooks.layouts.reader import Reader
from trainhooks.layouts.sharded import is_sharded
from trainhooks.layouts.stages import is_split
from trainhooks.state.live import LiveState, label, scope_of
from trainhooks.state.parts.stages import names_of_others
from trainhooks.tensors.identity import identity
from trainhooks.tensors.names import (
    metadata_of,
    resolve_stored_names,
    set_metadata,
    unwrapped_parameters,
    unwrapped_state_dict,
)
from trainhooks.weights.mismatches import summarise
from trainhooks.weights.transforms import is_extra_state

log = logging.getLogger(__name__)

Tensors = Mapping[str, torch.Tensor]
Fetch = Callable[[torch.Tensor], torch.Tensor]

ONE_MODEL_NEEDED = "output_from needs ranks that hold one model, and these hold different ones. Leave it out."

# torch's AveragedModel counts its updates here. Before the first, it holds the weights that it was built with.
_UPDATES = "n_averaged"


class ComponentWeights:
    """Finds the weights in the live component, and then takes them from the same place in any checkpoint.

    ``output_from`` is a component's name, which may go on into its state, as in ``"ema.teacher"``.
    """

    def __init__(self, live: LiveState, output_from: str) -> None:
        if live.run.ranks is not None and names_of_others(live.model, live.run.ranks):
            raise UsageError(ONE_MODEL_NEEDED)
        self.name = output_from
        components = {**live.per_rank_components, **live.components}
        self._key = _component_named(components, output_from)
        self._label = label("components" if self._key in live.components else "per_rank_components", self._key)
        self._said: set[str] = set()
        weights, parameters = unwrapped_state_dict(live.model), unwrapped_parameters(live.model)
        held = {name: value for name, value in weights.items() if isinstance(value, torch.Tensor)}
        self._shapes = {name: value.shape for name, value in held.items()}
        first: dict[Hashable, str] = {}
        # Each name, with the first that its tensor has.
        self._owners = {name: first.setdefault(identity(value), name) for name, value in held.items()}
        self._parameters = [name for name in parameters if self._owners.get(name) == name]
        self._trained = [name for name in self._parameters if parameters[name].requires_grad]
        tensors = _by_name(plain.encode(components[self._key].state_dict(), self._label, scope_of(live)))
        self._prefix = self._find(tensors, held)

    def in_place_of(
        self, weights: Mapping[str, Any], reader: Reader, deferred: Deferred | None = None
    ) -> Mapping[str, Any]:
        """``weights``, which are a checkpoint's, with each tensor that its component has too taken from there.

        With ``deferred``, the sharded ones are left for it to fetch.
        """
        tensors, fetch, defer = self._stored(reader, deferred)
        if not tensors:
            self._warn(f"{reader.record.name} was saved without {self._label}, so its output has the model's weights.")
            return weights
        found = self._named({name: defer(value) for name, value in _below(tensors, self._prefix).items()})
        if problems := self._problems(found):
            raise MismatchError(f"{self._label} in {reader.record.path} does not fit the model: {'; '.join(problems)}.")
        if _UPDATES in tensors and not fetch(tensors[_UPDATES]):
            self._warn(f"{self._label} has averaged nothing yet, so outputs get the weights that it was built with.")
        by_owner = {self._owners[name]: value for name, value in found.items() if name in self._owners}
        result = OrderedDict((name, by_owner.get(self._owners.get(name, name), weights[name])) for name in weights)
        return set_metadata(result, metadata_of(weights))

    def _stored(self, reader: Reader, deferred: Deferred | None) -> tuple[Tensors, Fetch, Fetch]:
        shards = reader.shards(TRAINER_STATE) if is_sharded(reader.record) else None

        def fetch(tensor: torch.Tensor) -> torch.Tensor:
            if shards is None or (key := shards.key_of(tensor)) is None:
                return tensor
            whole: torch.Tensor = shards.value(key)
            return whole

        def defer(tensor: torch.Tensor) -> torch.Tensor:
            if deferred is None or shards is None or (key := shards.key_of(tensor)) is None:
                return fetch(tensor)
            return deferred.add(outline[key], partial(fetch, tensor))

        stored, outline = reader.trainer_state(shards), shards.outline()[0] if shards else {}
        if is_split(stored.stages):
            raise UsageError(ONE_MODEL_NEEDED)
        # The leader's own state is always in this file.
        own = next((rank.components for rank in stored.ranks if rank is not None), {})
        return _by_name({**own, **stored.components}.get(self._key)), fetch, defer

    def _find(self, tensors: Tensors, held: Tensors) -> str:
        """The prefix under which the component has the model's weights."""
        start = f"{self.name}."[len(self._key) + 1 :]
        prefixes = {name[: end + 1] for name in tensors for end, letter in enumerate(name) if letter == "."}
        fitting: dict[frozenset[int], str] = {}
        closest: tuple[int, list[str]] = (0, [f"none of its tensors is named as the model's {summarise(held)}"])
        for prefix in sorted({start, *(item for item in prefixes if item.startswith(start))}):
            found = self._named(_below(tensors, prefix))
            known = {name: value for name, value in found.items() if name in held}
            # Some wrappers hold the model that trains beside its average.
            if all(identity(value) == identity(held[name]) for name, value in known.items()):
                closest = closest if closest[0] or not known else (0, ["it holds the model's own tensors, no copies"])
            elif not (problems := self._problems(found)):
                fitting.setdefault(frozenset(map(id, known.values())), prefix)
            elif len(known) > closest[0]:
                closest = len(known), problems
        if len(fitting) > 1:
            choices = " or ".join(repr(f"{self._key}.{prefix}".removesuffix(".")) for prefix in fitting.values())
            raise UsageError(f"{self._label} holds several sets of weights. Set output_from to {choices}.")
        if not fitting:
            raise UsageError(
                f"output_from={self.name!r} cannot be mapped onto the model: {'; '.join(closest[1])}. The component's "
                "state_dict() must hold each parameter that trains, by its name or in a list in the model's order."
            )
        return next(iter(fitting.values()))

    def _named(self, tensors: Tensors) -> Tensors:
        for names in (self._parameters, self._trained):
            # A list has no names, so only the order and all the shapes together say that it is the parameters.
            listed = {str(index): self._shapes[name] for index, name in enumerate(names)}
            if tensors.keys() == listed.keys() and all(tensors[index].shape == listed[index] for index in listed):
                return {name: tensors[str(index)] for index, name in enumerate(names)}
        renamed = resolve_stored_names(tensors, self._shapes)
        return {renamed[name]: value for name, value in tensors.items()}

    def _problems(self, found: Tensors) -> list[str]:
        shapes, covered = self._shapes, {self._owners.get(name) for name in found}
        lists = {
            "it lacks": [name for name in self._trained if name not in covered],
            "it has other shapes for": [
                name for name in found if shapes.get(name, found[name].shape) != found[name].shape
            ],
            # A lone number is a count or a decay.
            "the model has no place for": [
                name
                for name, value in found.items()
                if name not in shapes and value.numel() > 1 and not any(map(is_extra_state, name.split(".")))
            ],
        }
        return [f"{problem} {summarise(names)}" for problem, names in lists.items() if names]

    def _warn(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            log.warning("%s", message)


def _component_named(components: Mapping[str, Any], output_from: str) -> str:
    if names := [name for name in components if f"{output_from}.".startswith(f"{name}.")]:
        return max(names, key=len)
    raise UsageError(
        f"output_from={output_from!r} names none of the run's components, which are {list(components)}. "
        f"Pass it as components={{{output_from!r}: ...}}."
    )


def _by_name(state: Any) -> dict[str, torch.Tensor]:
    return {".".join(map(str, path)): value for path, value in plain.tensors(state)}


def _below(tensors: Tensors, prefix: str) -> dict[str, torch.Tensor]:
    return {name.removeprefix(prefix): value for name, value in tensors.items() if name.startswith(prefix)}
