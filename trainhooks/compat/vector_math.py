"""A guard against a race in MKL, which torch uses for ``sqrt``, ``exp`` and the like on x86 CPUs."""

import torch

# Those that torch hands to MKL, in ATen/cpu/vml.h.
_FUNCTIONS = "acos asin atan cos erf erfc erfinv exp log log10 log2 sin sqrt tan tanh trunc"


def warm_up() -> None:
    """Make each function's first call on one thread.

    MKL picks a kernel on first use. When several threads get there at once, one may take a less accurate kernel for
    that call (pytorch/pytorch#188792), and a resumed process then parts from an unbroken one at its first step.
    """
    for dtype in (torch.float32, torch.float64):
        value = torch.full((1,), 0.5, dtype=dtype, device="cpu")
        for name in _FUNCTIONS.split():
            getattr(torch, name)(value)
