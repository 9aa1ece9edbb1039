"""Load a state dict into a DeepSpeed engine. Each rank copies only the values that it holds."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch

from trainhooks.compat.deepspeed_engine import ZeroEngine
from trainhooks.formats.pieces import Pieces
from trainhooks.ranks import Ranks
from trainhooks.state.parts.engine import cut_of, shares_of
from trainhooks.tensors.names import metadata_of, resolve_stored_names, set_metadata, unwrapped_parameters
from trainhooks.weights import receivers
from trainhooks.weights.loading import plan_load
from trainhooks.weights.mismatches import describe_shapes, key_problems, refusal


class EnginePlan:
    """Like ``LoadPlan``, to which it leaves all but the parameters."""

    def __init__(self, engine: ZeroEngine, ranks: Ranks, weights: Mapping[str, Any], *, strict: bool) -> None:
        self._engine, self._ranks, self._shares = engine, ranks, shares_of(engine)
        shares, owners = self._shares, receivers.survey(engine.module).owners
        renamed = resolve_stored_names(weights, owners)
        values = {renamed[name]: value for name, value in weights.items()}
        self._values = {name: values.pop(name) for name in shares if name in values}
        filled = {id(shares[name]) for name in self._values}
        self._lacking = [name for name, share in shares.items() if id(share) not in filled]
        self._check(list(values), strict)
        rest = OrderedDict(
            (name, value.whole() if isinstance(value, Pieces) and name in owners else value)
            for name, value in values.items()
        )
        # The parameters are given their own values, since a layer's load hook may insist on every key.
        rest.update(
            {name: item.detach() for name, item in unwrapped_parameters(engine.module).items() if name in shares}
        )
        set_metadata(rest, metadata_of(weights))
        self._rest = plan_load(engine.module, rest, strict=strict, ignore_unexpected_keys=() if strict else ("*",))
        # Whatever file cannot be read has to fail before anything is changed.
        for name, value in self._values.items():
            if isinstance(value, Pieces):
                share = shares[name]
                for rank, elements in value.cut.over(range(share.first, share.first + len(share.values))):
                    value.read(rank, elements[:1], torch.empty(1, dtype=value.dtype, device="cpu"))

    @property
    def loaded(self) -> list[str]:
        return [name for name in self._rest.loaded if name not in self._lacking]

    @property
    def missing(self) -> list[str]:
        return [*self._lacking, *self._rest.missing]

    @property
    def unexpected(self) -> list[str]:
        return self._rest.unexpected

    @property
    def by_own_code(self) -> list[str]:
        return [name for name in self._rest.by_own_code if name not in self._shares]

    def apply(self) -> None:
        """A collective. The master weights follow, at the stored precision."""
        self._ranks.together(self._rest.apply)
        with self._engine.writing_weights(), torch.no_grad():
            self._ranks.together(self._copy)

    def _copy(self) -> None:
        partitions = self._engine.partitions()
        for name in {id(self._shares[name]): name for name in self._values}.values():
            share, value = self._shares[name], self._values[name]
            _copy_stretch(value, share.values, share.first)
            if share.partition is not None:
                cut = cut_of(share)
                own = cut.of_rank(self._ranks.rank)
                _copy_stretch(value, cut.within(partitions[share.partition].master, share.base, own), own.start)

    def _check(self, others: list[str], strict: bool) -> None:
        problems = key_problems(self._lacking, [], strict=strict)
        shapes = {}
        for name, value in self._values.items():
            if not isinstance(value, Pieces) and (obstacle := receivers.obstacle(value, self._shares[name].values)):
                problems.append(f"{name!r} {obstacle}.")
            elif value.shape != self._shares[name].shape:
                shapes[name] = tuple(value.shape), tuple(self._shares[name].shape)
        problems += [f"Shapes differ: {describe_shapes(shapes, 8)}."] if shapes else []
        problems += [] if self._values else ["Nothing would be loaded: the weights have none of the parameters."]
        if problems:
            raise refusal(problems, self._lacking, others)


def _copy_stretch(value: Pieces | torch.Tensor, into: torch.Tensor, first: int) -> None:
    if isinstance(value, Pieces):
        value.copy_into(into, first)
    else:
        into.copy_(value.reshape(-1)[first : first + len(into)])
