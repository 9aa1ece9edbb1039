"""The global random generators of accelerators, of which each device has one.

States are listed from the current device on, because the next launch may give this rank a device of another number.
"""

import logging
from collections.abc import Sequence

import torch

logger = logging.getLogger(__name__)

KINDS = ("cuda", "xpu", "mps")


def read() -> dict[str, list[torch.Tensor]]:
    """Return the states of each kind of device that this process uses. Generators live on the host, so none wakes."""
    return {kind: [getattr(torch, kind).get_rng_state(index) for index in _indices(kind)] for kind in _kinds_in_use()}


def write(kind: str, states: Sequence[torch.Tensor]) -> None:
    """Set the states that differ. Any write makes cuDNN seed the dropout of its RNNs anew, which changes the run."""
    module = getattr(torch, kind)
    for index, state in zip(_indices(kind), states, strict=False):
        if not torch.equal(module.get_rng_state(index), state):
            module.set_rng_state(state, index)


def restore(kind: str, states: Sequence[torch.Tensor]) -> None:
    """Set states from a checkpoint, which another machine may have written."""
    module, name = getattr(torch, kind), kind.upper()
    if not module.is_available():
        logger.warning(
            "The checkpoint holds %s random state, but there is no %s here: the resume is not exact.", name, name
        )
        return
    if kind != "mps":
        # Otherwise torch defers the write, and runs it before any seeding that it deferred earlier.
        module.init()
    write(kind, states)


def seed(number: int) -> None:
    """Seed the devices in use from a 128-bit number, each differently."""
    for kind in _kinds_in_use():
        module = getattr(torch, kind)
        current, *others = _indices(kind)
        # torch seeds only the current device, or all alike. So each seed is set there, and its state is copied over.
        for offset, index in enumerate(others, 1):
            module.manual_seed((number + offset) % 2**63)
            module.set_rng_state(module.get_rng_state(current), index)
        module.manual_seed(number % 2**63)


def _kinds_in_use() -> list[str]:
    # MPS has no initialization that would show whether it is used.
    used = (torch.cuda.is_initialized(), torch.xpu.is_initialized(), torch.backends.mps.is_available())
    return [kind for kind, is_used in zip(KINDS, used, strict=True) if is_used] if any(used) else []


def _indices(kind: str) -> list[int]:
    module = getattr(torch, kind)
    count = module.device_count()
    current = module.current_device() if count > 1 else 0
    return [current, *range(current + 1, count), *range(current)]
