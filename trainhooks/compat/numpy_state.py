"""Copy the state of NumPy's global generator straight from its memory.

The public `get_state` and `set_state` go word by word. Once for each batch, that slows a light loader by several
percent. This relies on the layout of NumPy's C struct for the Mersenne Twister.
"""

import ctypes
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

_TWISTER = ctypes.c_ubyte * (4 * 625)  # 624 words and the position


def undo_point() -> Callable[[], None]:
    """Return a function that puts NumPy's global generator back to where it is now."""
    bits = np.random.mtrand.get_bit_generator()
    if type(bits) is np.random.MT19937:
        memory = memoryview(_TWISTER.from_address(bits.ctypes.state_address)).cast("B")
        words = memory.tobytes()

        def undo() -> None:
            np.random.mtrand.set_bit_generator(bits)  # This drops a cached normal.
            memory[:] = words

        # The one thing outside those bytes is a cached normal, which shows as a draw that leaves them unchanged.
        normal = np.random.standard_normal()
        if memory.tobytes() != words:
            undo()
            return undo
        *key, position = memoryview(words).cast("I").tolist()
        state: Any = ("MT19937", key, position, 1, normal)
        np.random.set_state(state)
    else:
        state = np.random.get_state(legacy=False)
    return partial(np.random.set_state, state)
