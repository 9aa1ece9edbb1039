"""Find what a loader's order depends on, apart from the global random state: its own generators and counters."""

import copy
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash
from torch.utils.data import DistributedSampler

from trainhooks.data import random_state

SAMPLER_LINKS = ("sampler", "batch_sampler")
_LINKS = (*SAMPLER_LINKS, "base_dataloader", "dataset", "transform", "collate_fn")


@dataclass(frozen=True)
class Source:
    """One piece of state that outlives a pass."""

    holder: object
    get: Callable[[], Any]
    set: Callable[[Any], object]
    # A library chose its first value, which may therefore differ from launch to launch.
    automatic: bool = False


def parts(root: object, links: tuple[str, ...] = _LINKS) -> Iterator[tuple[str, Any]]:
    """Yield `root` and the samplers and other parts below it, each once, with the prefix of its attributes' paths."""
    queue, seen = [("", root)], {id(root)}
    for prefix, part in queue:
        yield prefix, part
        for link in links:
            child = _attributes(part).get(link)
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                queue.append((f"{prefix}{link}.", child))


def distributed_sampler(loader: object) -> DistributedSampler[Any] | None:
    return next((part for _, part in parts(loader, SAMPLER_LINKS) if isinstance(part, DistributedSampler)), None)


def comes_from(thing: object, package: str) -> bool:
    """Tell whether a class of `package` is among the bases of `thing`, without importing the package."""
    return any(base.__module__.partition(".")[0] == package for base in type(thing).__mro__)


def generators(root: object, links: tuple[str, ...] = _LINKS) -> dict[str, Source]:
    """Return the torch, NumPy and Python generators that the parts of `root` hold, by attribute path."""
    found: dict[str, Source] = {}
    seen = {id(torch.default_generator)}
    for prefix, part in parts(root, links):
        automatic = comes_from(part, "accelerate") or (bool(prefix) and comes_from(part, "torchdata"))
        for name, value in _attributes(part).items():
            if id(value) not in seen and (access := _generator_access(value)):
                seen.add(id(value))
                found[prefix + name] = Source(value, *access, automatic=automatic)
    return found


def counters(loader: object) -> dict[str, Source]:
    """Return the epoch counters of the loader's parts, such as the `iteration` of one that Accelerate prepared."""
    return {
        prefix + name: attribute(part, name)
        for prefix, part in parts(loader)
        for name in ("epoch", "iteration")
        if type(_attributes(part).get(name)) is int and not isinstance(part, DistributedSampler)
    }


def attribute(holder: object, name: str, *, automatic: bool = False) -> Source:
    return Source(holder, partial(getattr, holder, name), partial(setattr, holder, name), automatic)


def is_stateful(thing: object) -> bool:
    return all(callable(getattr(thing, name, None)) for name in ("state_dict", "load_state_dict"))


def stateful(holder: Any) -> Source:
    def get() -> Any:
        try:
            return copy.deepcopy(holder.state_dict())
        except AttributeError:
            return None  # Some data sets make their state in __iter__, and have none before.

    def put(state: Any) -> None:
        if state is not None:
            holder.load_state_dict(copy.deepcopy(state))

    return Source(holder, get, put)


def read(sources: Mapping[str, Source]) -> dict[str, Any]:
    return {name: source.get() for name, source in sources.items()}


def write(sources: Mapping[str, Source], values: Mapping[str, Any]) -> None:
    for name, source in sources.items():
        if name in values:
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


def _attributes(thing: object) -> Mapping[str, Any]:
    # Not getattr: wrappers forward it, and a property may do work.
    attributes: Mapping[str, Any] = getattr(thing, "__dict__", {})
    return attributes


def _generator_access(value: Any) -> tuple[Callable[[], Any], Callable[[Any], object]] | None:
    if isinstance(value, torch.Generator):
        return value.get_state, lambda state: value.set_state(state.to("cpu", copy=True))
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return (
            lambda: random_state.pack_python(value.getstate()),
            lambda state: value.setstate(random_state.unpack_python(state)),
        )
    if isinstance(value, np.random.RandomState):
        return (
            lambda: random_state.pack_numpy(value.get_state(legacy=False)),
            lambda state: value.set_state(random_state.unpack_numpy(state)),
        )
    if isinstance(value, np.random.Generator):
        return (
            lambda: random_state.pack_numpy(value.bit_generator.state),
            lambda state: setattr(value.bit_generator, "state", random_state.unpack_numpy(state)),
        )
    return None
