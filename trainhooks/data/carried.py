"""Find what a loader's order depends on, apart from the global random state: its own generators and counters."""

import copy
import random
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DistributedSampler

from trainhooks.data import pipeline, random_state

# The functions of `random` and `numpy.random` are methods of the global generators.
_GLOBAL = (
    torch.default_generator,
    *(getattr(function, "__self__", None) for function in (random.seed, np.random.rand)),
)
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


@dataclass(frozen=True)
class Source:
    """One piece of state that outlives a pass."""

    holder: object
    get: Callable[[], Any]
    set: Callable[[Any], object]
    # A library chose its first value, which may therefore differ from launch to launch.
    automatic: bool = False
    is_state_dict: bool = False


def generators(parts: Iterable[tuple[str, Any]]) -> dict[str, Source]:
    """Return the torch, NumPy and Python generators that the parts hold, by attribute path."""
    found: dict[str, Source] = {}
    seen = set()
    for prefix, part in parts:
        for name, value in pipeline.members(part):
            if generator_kind(value) and id(value) not in seen:
                seen.add(id(value))
                automatic = pipeline.comes_from(part, "accelerate") or (
                    bool(prefix) and pipeline.comes_from(part, "torchdata")
                )
                found[prefix + name] = Source(value, *_generator_access(value), automatic=automatic)
    return found


def generator_kind(value: object) -> str | None:
    """Name the kind of a private generator. The global ones are saved anyway, and are none."""
    if not isinstance(value, pipeline.GENERATORS) or any(value is shared for shared in _GLOBAL):
        return None
    if isinstance(value, torch.Generator):
        return "torch"
    if isinstance(value, random.Random):
        return None if isinstance(value, random.SystemRandom) else "python"
    return "RandomState" if isinstance(value, np.random.RandomState) else "numpy"


def pack_generator(generator: Any) -> dict[str, Any]:
    """Return all that is needed to make a generator again."""
    device = str(generator.device) if isinstance(generator, torch.Generator) else None
    return {"kind": generator_kind(generator), "device": device, "state": _generator_access(generator)[0]()}


def unpack_generator(packed: Mapping[str, Any], live: object) -> object:
    """Return a generator in the packed state: `live`, if that is of the same kind."""
    kind, state = packed["kind"], packed["state"]
    if generator_kind(live) != kind:
        if kind in ("torch", "python"):
            live = torch.Generator(packed["device"]) if kind == "torch" else random.Random(0)
        else:
            bits = _BIT_GENERATORS[state["bit_generator"]](0)
            live = np.random.RandomState(bits) if kind == "RandomState" else np.random.Generator(bits)
    _generator_access(live)[1](state)
    return live


def counters(loader: object) -> dict[str, Source]:
    """Return the epoch counters of the loader's parts, such as the `iteration` of one that Accelerate prepared."""
    return {
        prefix + name: attribute(part, name)
        for prefix, part in pipeline.parts(loader)
        for name in ("epoch", "iteration")
        if type(pipeline.attributes(part).get(name)) is int and not isinstance(part, DistributedSampler)
    }


def attribute(holder: object, name: str, *, automatic: bool = False) -> Source:
    return Source(holder, partial(getattr, holder, name), partial(setattr, holder, name), automatic)


def stateful(holder: Any) -> Source:
    def get() -> Any:
        try:
            return copy.deepcopy(holder.state_dict())
        except AttributeError:
            return None  # Some data sets make their state in __iter__, and have none before.

    def put(state: Any) -> None:
        if state is not None:
            holder.load_state_dict(copy.deepcopy(state))

    return Source(holder, get, put, is_state_dict=True)


def read(sources: Mapping[str, Source]) -> dict[str, Any]:
    return {name: source.get() for name, source in sources.items()}


def write(sources: Mapping[str, Source], values: Mapping[str, Any]) -> None:
    for name, source in sources.items():
        if name in values:
            source.set(values[name])


def write_if_dropped(sources: Mapping[str, Source], values: Mapping[str, Any]) -> None:
    """Load state dicts once more, after the attributes of their holders were restored.

    Restoring the attributes drops a state that a holder had only put aside for its next pass. That is right if the
    attributes were all of that state. Otherwise the holder needs it again.
    """
    for name, source in sources.items():
        if source.is_state_dict and name in values and fingerprint(source.get()) != fingerprint(values[name]):
            source.set(values[name])


def fingerprint(value: Any) -> str:
    """Return a short name for a value, which is the same in every process."""
    if isinstance(value, torch.Tensor | np.ndarray):
        value = repr(value.tolist())
    elif isinstance(value, Mapping):
        value = [(key, fingerprint(item)) for key, item in value.items()]
    elif isinstance(value, list | tuple):
        value = [fingerprint(item) for item in value]
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def _generator_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]]:
    if isinstance(value, torch.Generator):
        return value.get_state, lambda state: value.set_state(state.to("cpu", copy=True))
    if isinstance(value, random.Random):
        return (
            lambda: random_state.pack_python(value.getstate()),
            lambda state: value.setstate(random_state.unpack_python(state)),
        )
    if isinstance(value, np.random.RandomState):
        return (
            lambda: random_state.pack_numpy(value.get_state(legacy=False)),
            lambda state: value.set_state(random_state.unpack_numpy(state)),
        )
    return (
        lambda: random_state.pack_numpy(value.bit_generator.state),
        lambda state: setattr(value.bit_generator, "state", random_state.unpack_numpy(state)),
    )
