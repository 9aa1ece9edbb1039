"""The global random state of Python, NumPy and torch, as tensors and plain values.

The stored layout, in which any key may be absent:

    python   {"version": 3, "words": int64[625], "gauss": float | None}
    numpy    what `numpy.random.get_state(legacy=False)` gives, with its arrays as tensors
    torch    uint8 tensor
    cuda     uint8 tensor, for the current device; `xpu` and `mps` likewise
    devices  {"cuda": [uint8 tensor, ...]}, for the other devices of each kind, counting on from the current one
"""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from trainhooks.compat import numpy_state, python_state
from trainhooks.data import devices
from trainhooks.errors import MismatchError


def capture() -> dict[str, Any]:
    """Return the present state. This draws nothing and never initializes a device."""
    return from_native(capture_native())


def capture_native() -> dict[str, Any]:
    """Return the present state as each library gives it: quicker than `capture`, but not fit to store."""
    state: dict[str, Any] = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
    state["torch"] = torch.get_rng_state()
    for kind, (current, *others) in devices.read().items():
        state[kind] = current
        if others:
            state.setdefault("devices", {})[kind] = others
    return state


def from_native(native: Mapping[str, Any]) -> dict[str, Any]:
    """Convert the results of each library's `get_state` to the stored layout."""
    converters = {"python": pack_python, "numpy": pack_numpy, "torch": _bytes, "cuda": _current_device_bytes}
    state = {name: native[name] for name in ("xpu", "mps", "devices") if name in native}
    for name, convert in converters.items():
        if native.get(name) is not None:
            with _blaming(name, "read"):
                state[name] = convert(native[name])
    if "cuda" in state and not state["cuda"].numel():
        del state["cuda"]
    return state


def restore(state: Mapping[str, Any]) -> None:
    """Put a stored state in force, wholly or not at all. A library that it does not name is left alone."""
    if not isinstance(state, Mapping):
        raise MismatchError(f"The stored random state is a {type(state).__name__}, not a mapping. {_WAY_OUT}")
    undo = _host_undo()
    try:
        for name, put in _SETTERS.items():
            if name in state:
                with _blaming(name, "restored"):
                    put(state[name])
        for kind in devices.KINDS:
            if kind in state:
                with _blaming(kind, "restored"):
                    devices.restore(
                        kind, [_bytes(one) for one in (state[kind], *state.get("devices", {}).get(kind, ()))]
                    )
    except MismatchError:
        undo()
        raise


@contextmanager
def preserved() -> Iterator[None]:
    """Undo whatever the block does to the global random state."""
    undo, on_devices = _host_undo(), devices.read()
    try:
        yield
    finally:
        undo()
        for kind, states in on_devices.items():
            devices.write(kind, states)


def seed_host(seed: int) -> None:
    """Seed Python, NumPy and torch's CPU generator from a 128-bit number, each with other bits of it."""
    # All three are Mersenne Twisters: under one seed they would give related streams.
    random.seed(seed >> 64)
    np.random.seed((seed >> 32) & 0xFFFFFFFF)
    torch.default_generator.manual_seed(seed & 0xFFFFFFFF)


def pack_python(native: Any) -> dict[str, Any]:
    version, words, gauss = native
    return {"version": version, "words": torch.from_numpy(np.array(words, dtype=np.int64)), "gauss": gauss}


def unpack_python(state: Mapping[str, Any]) -> tuple[Any, ...]:
    return state["version"], tuple(state["words"].tolist()), state["gauss"]


def pack_numpy(native: Any) -> Any:
    if isinstance(native, tuple | list):
        name, key, position, has_gauss, gauss = native
        words = {"key": np.asarray(key, dtype=np.uint32), "pos": position}
        native = {"bit_generator": name, "state": words, "has_gauss": has_gauss, "gauss": gauss}
    if isinstance(native, Mapping):
        return {key: pack_numpy(value) for key, value in native.items()}
    if isinstance(native, np.ndarray):
        return torch.from_numpy(native.astype(np.int64 if native.dtype == np.uint32 else native.dtype))
    return native.item() if isinstance(native, np.generic) else native


def unpack_numpy(state: Any) -> Any:
    if isinstance(state, Mapping):
        return {key: unpack_numpy(value) for key, value in state.items()}
    return state.tolist() if isinstance(state, torch.Tensor) else state


def _host_undo() -> Callable[[], None]:
    undo_python, undo_numpy, cpu = python_state.undo_point(), numpy_state.undo_point(), torch.get_rng_state()

    def undo() -> None:
        undo_python()
        undo_numpy()
        torch.set_rng_state(cpu)

    return undo


def _bytes(state: torch.Tensor) -> torch.Tensor:
    # A copy: torch's generators misread a view into a larger storage.
    return state.to("cpu", copy=True)


def _current_device_bytes(state: Any) -> torch.Tensor:
    if isinstance(state, torch.Tensor):
        return _bytes(state)
    # The result of `get_rng_state_all`, which is empty on a machine without CUDA.
    device = torch.cuda.current_device() if torch.cuda.is_initialized() else 0
    return _bytes(state[min(device, len(state) - 1)]) if state else torch.empty(0, dtype=torch.uint8)


@contextmanager
def _blaming(name: str, action: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        raise MismatchError(f"The stored {name} random state cannot be {action}: {error!r}. {_WAY_OUT}") from error


_WAY_OUT = "Use the library versions that wrote it, or load only the weights with load_all_state=False."
_SETTERS: dict[str, Any] = {
    "python": lambda state: random.setstate(unpack_python(state)),
    "numpy": lambda state: np.random.set_state(unpack_numpy(state)),
    "torch": lambda state: torch.set_rng_state(_bytes(state)),
}
