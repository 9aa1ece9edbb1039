"""Give a DeepSpeed engine its stored optimizer state: this rank's own part, or pieces of the parts of other ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from trainhooks.compat import deepspeed_gradients
from trainhooks.compat.deepspeed_engine import Partition, ZeroEngine
from trainhooks.errors import MismatchError
from trainhooks.formats import plain
from trainhooks.formats.pieces import Cut
from trainhooks.layouts.parts import PartsReader
from trainhooks.layouts.reader import Reader
from trainhooks.ranks import Ranks
from trainhooks.state.live import LiveState
from trainhooks.state.parts.engine import places_of, shares_of
from trainhooks.weights.mismatches import summarise

_OR_WEIGHTS = "or take the weights alone, in a new folder, with resume_from and load_all_state=False"
NOT_AN_ENGINES = (
    "Its optimizer state was not saved by DeepSpeedProcessor, and does not fit the engine's partitions. Take the "
    "weights alone, in a new folder, with resume_from and load_all_state=False."
)


def plan(live: LiveState, reader: Reader, ranks: Ranks) -> EngineLoad | None:
    """A collective. None where neither side has an engine's state."""
    engine, parts = live.engine, reader.parts
    if (engine is None and parts is None) or ranks.together(reader.trainer_state).optimizer_left_out:
        return None
    if parts is None:
        raise MismatchError(NOT_AN_ENGINES)
    if engine is None:
        raise MismatchError(f"It is a DeepSpeed engine's. Resume with an engine and DeepSpeedProcessor, {_OR_WEIGHTS}.")
    return ranks.together(lambda: EngineLoad(engine, parts, ranks))


class EngineLoad:
    """Making it checks all, and changes nothing. ``apply`` follows the load of the weights."""

    def __init__(self, engine: ZeroEngine, parts: PartsReader, ranks: Ranks) -> None:
        self._engine, self._parts, self._rank = engine, parts, ranks.rank
        self._places, self._partitions = places_of(engine, shares_of(engine)), engine.partitions()
        self._stored = stored = parts.engine_state(ranks.rank % parts.world_size)
        self._check_groups()
        self._is_same = parts.world_size == ranks.world_size and stored["places"] == self._places
        is_alike = self._is_same and stored["gradients_form"] == deepspeed_gradients.form(engine)
        as_saved = f"on {parts.world_size} ranks with {stored['gradients_form']}"
        if stored["gradients"] is not None and not is_alike:
            raise MismatchError(
                f"It was saved between two optimizer steps, {as_saved}, and only the same can take its gradients. "
                f"Resume so until a checkpoint that follows a step, {_OR_WEIGHTS}."
            )
        self._caveats = (
            []
            if is_alike or parts.world_size != ranks.world_size
            else [f"saved {as_saved}, and the engine is set up otherwise now, so the bits may differ"]
        )
        if self._is_same:
            return
        for index in range(len(self._partitions)):
            for source in {id(source): source for source, *_ in self._stretches(index)}.values():
                if odd := [key for key, value in source["state"].items() if not _can_be_recut(value, source["size"])]:
                    raise MismatchError(
                        f"The optimizer's {odd[0]!r} is no plain value for each element, so it cannot be cut anew. "
                        f"Resume {as_saved}, {_OR_WEIGHTS}."
                    )

    def apply(self) -> list[str]:
        """Returns the caveats."""
        engine, stored = self._engine, self._stored
        with torch.no_grad():
            for index, partition in enumerate(self._partitions):
                # The old state goes first, so that there is never a second copy.
                engine.optimizer.state.pop(partition.master, None)
                state = self._as_stored(index, partition) if self._is_same else self._recut(index, partition)
                if state:
                    engine.optimizer.state[partition.master] = state
            deepspeed_gradients.restore(engine, stored["gradients"])
        engine.set_counters(plain.map_tensors(stored["counters"], torch.clone), accumulation=stored["accumulation"])
        engine.note_new_state()
        return self._caveats

    def _check_groups(self) -> None:
        theirs, ours = (
            {name: (place["group"], place["cut"]["shape"]) for name, place in places.items()}
            for places in (self._stored["places"], self._places)
        )
        if odd := [name for name in theirs | ours if theirs.get(name) != ours.get(name)]:
            raise MismatchError(
                f"The stored optimizer and this one differ in the groups or shapes that they train: {summarise(odd)}. "
                f"Build it as it was when saved, {_OR_WEIGHTS}."
            )

    def _as_stored(self, index: int, partition: Partition) -> dict[str, Any]:
        source = self._stored["partitions"][index]
        if source["master"] is not None:
            partition.master.copy_(source["master"])
        return {key: self._placed(source, key, partition) for key in source["state"]}

    def _recut(self, index: int, partition: Partition) -> dict[str, Any]:
        # A rank may have only padding, and needs the step count all the same.
        first = next(name for name, place in self._places.items() if place["partition"] == index)
        model = self._stored["partitions"][self._stored["places"][first]["partition"]]
        state = {
            key: torch.zeros_like(partition.master)
            if _is_flat(value, model["size"])
            else self._placed(model, key, partition)
            for key, value in model["state"].items()
        }
        flat_keys = [key for key, value in model["state"].items() if _is_flat(value, model["size"])]
        for source, theirs, ours in self._stretches(index):
            if source["master"] is not None:
                ours(partition.master).copy_(theirs(source["master"]))
            for key in flat_keys:
                ours(state[key]).copy_(theirs(source["state"][key]))
        return state

    def _stretches(self, index: int) -> Iterator[tuple[Mapping[str, Any], _Slice, _Slice]]:
        """Each stored partition that has elements for this one, with how to find them there and here."""
        for name, place in self._places.items():
            if place["partition"] == index:
                stored = self._stored["places"][name]
                for rank, elements in Cut(**stored["cut"]).over(Cut(**place["cut"]).of_rank(self._rank)):
                    source = self._parts.engine_state(rank)["partitions"][stored["partition"]]
                    yield source, _slice(stored, elements), _slice(place, elements)

    def _placed(self, source: Mapping[str, Any], key: str, partition: Partition) -> Any:
        """A copy that no longer depends on the file."""
        follows = key in source["on_device"] or _is_flat(source["state"][key], source["size"])
        device = partition.master.device if follows else "cpu"
        return plain.map_tensors(source["state"][key], lambda tensor: tensor.to(device, copy=True))


_Slice = Callable[[torch.Tensor], torch.Tensor]


def _slice(place: Mapping[str, Any], elements: range) -> _Slice:
    return lambda flat: Cut(**place["cut"]).within(flat, place["base"], elements)


def _is_flat(value: object, size: int) -> bool:
    return isinstance(value, torch.Tensor) and value.shape == (size,)


def _can_be_recut(value: Any, size: int) -> bool:
    if isinstance(value, torch.Tensor):
        return type(value) is torch.Tensor and (not value.ndim or (_is_flat(value, size) and value.is_floating_point()))
    return not any(True for _ in plain.tensors(value))
