"""Copy tensors in host memory, on threads of our own.

Unlike torch's, these leave the caller free meanwhile, and do not spin once they are done.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from trainhooks.compat.lazy_copies import readable
from trainhooks.compat.threads import on_one_core
from trainhooks.compat.torch_tensors import copy_each, memory_at
from trainhooks.tensors.identity import is_dense, lies_in_order
from trainhooks.threads import Crew

# glibc gives a range of this size to the processor's own copy, which does not read the lines that it overwrites.
_ROW = 256 << 10
_PIECE = 16 << 20

# A buffer on the CPU, and the dense tensor of the same form that is to fill it.
Pair = tuple[torch.Tensor, torch.Tensor]


def is_large_block(tensor: torch.Tensor) -> bool:
    # The size comes first, since it settles most tensors.
    return is_dense(tensor) and tensor.nbytes >= _ROW and lies_in_order(tensor)


def copy(buffer: torch.Tensor, source: torch.Tensor) -> None:
    if is_large_block(source):
        _copy_bytes(buffer, source, 0, source.nbytes)
    else:
        buffer.copy_(source)


def share_out(pairs: Sequence[Pair], crew: Crew) -> None:
    """The buffers are full once the crew has finished, and each GPU too."""
    small = []
    for buffer, source in pairs:
        if not source.is_cpu:
            buffer.copy_(source, non_blocking=source.is_cuda)
        elif is_large_block(source):
            for start in range(0, source.nbytes, _PIECE):
                crew.submit(partial(_copy_bytes, buffer, source, start, start + _PIECE))
        else:
            small.append((buffer, source))
    copy_each(small)


def copy_beside_python(pairs: Sequence[Pair]) -> None:
    """On one core, and with no need for the GIL between one tensor and the next."""
    with on_one_core(), torch.inference_mode(False), torch.no_grad():
        copy_each(pairs)


def _copy_bytes(buffer: torch.Tensor, source: torch.Tensor, start: int, end: int) -> None:
    """The GIL is given up for the whole range, and not for each row."""
    views = memory_at(buffer.data_ptr(), buffer.nbytes), readable(source)
    to, of = (np.frombuffer(view[start:end], np.uint8) for view in views)
    whole = len(of) - len(of) % _ROW
    rows = of[:whole].reshape(-1, _ROW)
    rows.take(np.arange(len(rows)), axis=0, out=to[:whole].reshape(rows.shape), mode="clip")
    to[whole:] = of[whole:]
