"""Short digests by which ranks find out whether they hold the same tensors, with little traffic off the device."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import xxhash
from torch.nn.parameter import is_lazy

from trainhooks.tensors.fingerprints import local_fingerprint
from trainhooks.tensors.identity import is_dense, local_part

_SAMPLED_VALUES = 256
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)


def digests(tensors: Sequence[torch.Tensor], *, sampled: bool) -> list[str]:
    """One for each tensor's local part: of all its values, or of a sample from across them."""
    found = [""] * len(tensors)
    pieces: dict[torch.device, dict[int, torch.Tensor]] = {}
    for index, tensor in enumerate(map(local_part, tensors)):
        if is_lazy(tensor) or tensor.is_meta:
            continue
        if not sampled and (tensor.is_cpu or not is_dense(tensor)):
            found[index] = local_fingerprint(tensor)
        elif is_dense(tensor) and tensor.numel():
            pieces.setdefault(tensor.device, {})[index] = _bytes(_sample(tensor) if sampled else word_sum(tensor))
    for parts in pieces.values():
        # One transfer from each device.
        data, start = torch.cat(list(parts.values())).cpu().numpy().data, 0
        for index, part in parts.items():
            found[index] = xxhash.xxh3_64_hexdigest(data[start : (start := start + part.numel())])
    return found


def digest_of(value: object) -> str:
    """Of plain values that print alike in every process."""
    return xxhash.xxh3_64_hexdigest(repr(value).encode())


def word_sum(tensor: torch.Tensor) -> torch.Tensor:
    """The sum of a tensor's bytes, taken as the widest integers that fit. Any device computes it alike, in place."""
    data = _bytes(tensor.detach().reshape(-1))
    word = next(kind for kind in _WORDS if not (data.numel() % kind.itemsize or data.storage_offset() % kind.itemsize))
    return data.view(word).sum(dtype=word).reshape(1)


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    while not tensor.is_contiguous() and tensor.dim() > 1:
        tensor = tensor[len(tensor) // 2]
    # An odd step does not stay in one column of a matrix.
    return tensor.detach().reshape(-1)[:: tensor.numel() // _SAMPLED_VALUES | 1]


def _bytes(flat: torch.Tensor) -> torch.Tensor:
    flat = flat.resolve_conj().resolve_neg().contiguous()
    # A tensor of one element counts as contiguous with any stride, which `view` would refuse.
    return flat.as_strided((flat.numel(),), (1,)).view(torch.uint8)
