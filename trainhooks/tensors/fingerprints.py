"""Fingerprints: hashes of a value's exact bytes, the same on any device, layout in memory and world size.

Checkpoints store these, so the scheme never changes. A fingerprint is the 32 hex digits of XXH3-128 (seed 0) over an
ASCII header line, a newline and a body:

    value                      header                      body
    tensor, NumPy array        "float32 2,3" ("int64 "     the elements in row-major order, little-endian
                               for a scalar)
    None, bool, int            "none", "bool", "int"       nothing; "0" or "1"; the decimal digits
    float                      "float"                     8 bytes, IEEE 754, little-endian
    str; bytes, BytesIO        "str"; "bytes"              UTF-8; the bytes
    list, tuple                "list"                      the items' fingerprints, joined
    set                        "set"                       the same, sorted
    mapping                    "mapping"                   the same, sorted, of its (key, value) pairs
    sparse tensor              "sparse"                    as the list: shape, coalesced COO indices, values
    quantized tensor           "quantized"                 as the list: integer values, dequantized values
    wrapper tensor subclass    "subclass"                  as the list of its inner tensors, by name
    meta tensor; lazy tensor   "meta float32 2,3"; "lazy"  nothing
    class, function, dtype     "name"                      its qualified name
    any other object           "object"                    as the list of what its `__reduce_ex__(2)` gives

A NumPy scalar counts as the Python value that it holds, and a DTensor as its whole tensor.
"""

import functools
import io
import struct
import types
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch
import xxhash
from torch.nn.parameter import is_lazy

from trainhooks.compat.lazy_copies import readable
from trainhooks.errors import UsageError
from trainhooks.tensors.identity import identity, is_dtensor, lies_in_order, local_part, on_mesh

_CHUNK_BYTES = 16 << 20


def fingerprint(value: object) -> str:
    """The fingerprint of a tensor or of extra state. For a DTensor this is a collective: every rank must call it."""
    return _fingerprint(value, lambda sharded: on_mesh(sharded).full_tensor())


def local_fingerprint(value: object) -> str:
    """As `fingerprint`, but of this rank's shard of a DTensor, with no collective."""
    return _fingerprint(value, local_part)


def fingerprints(state_dict: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """The fingerprint of each name. Tied tensors are hashed once. Ranks must give the names in the same order."""
    known: dict[Hashable, str] = {}
    result = {}
    for name, value in [(name, state_dict[name]) for name in names]:
        key = identity(value)
        if key not in known:
            try:
                known[key] = fingerprint(value)
            except UsageError as error:
                raise UsageError(f"{name}: {error}") from error
        result[name] = known[key]
    return result


def _fingerprint(value: Any, gather: Callable[[Any], Any]) -> str:
    if isinstance(value, torch.Tensor) and lies_in_order(value):
        digest = _begun(value.dtype, value.shape).copy()
        if value.numel():
            digest.update(readable(value))
        return digest.hexdigest()

    def items(header: str, values: Iterable[Any], *, ordered: bool = True) -> str:
        digests = [_fingerprint(item, gather) for item in values]
        return _hash(header, ["".join(digests if ordered else sorted(digests)).encode()])

    if is_dtensor(value):
        value = gather(value)
        # A gather may hand back a tensor that is still being filled.
        value = value.wait() if hasattr(value, "wait") else value
    match value:
        case torch.Tensor():
            return _tensor_fingerprint(value, items)
        case np.ndarray() if not value.dtype.hasobject:
            data = value.astype(value.dtype.newbyteorder("<"), copy=False).tobytes()
            return _hash(_header(value.dtype.name, value.shape), [data])
        case np.ndarray() | np.generic():
            return _fingerprint(value.tolist(), gather)
        case None:
            return _hash("none", [])
        case int():
            return _hash("bool" if isinstance(value, bool) else "int", [str(int(value)).encode()])
        case float():
            return _hash("float", [struct.pack("<d", value)])
        case str():
            return _hash("str", [value.encode(errors="surrogatepass")])
        case bytes() | bytearray():
            return _hash("bytes", [value])
        case io.BytesIO():
            return _hash("bytes", [value.getvalue()])
        case list() | tuple():
            return items("list", value)
        case Set():
            return items("set", value, ordered=False)
        case Mapping():
            return items("mapping", value.items(), ordered=False)
        case torch.dtype():
            return _hash("name", [str(value).encode()])
        case type() | types.FunctionType() | types.BuiltinFunctionType():
            return _hash("name", [f"{value.__module__}.{value.__qualname__}".encode()])
    try:
        return items("object", [list(part) if isinstance(part, Iterator) else part for part in value.__reduce_ex__(2)])
    except (TypeError, RecursionError) as error:
        raise UsageError(
            f"A {type(value).__name__} has no stable form to fingerprint ({error}). "
            "Return tensors and plain values from get_extra_state."
        ) from None


def _tensor_fingerprint(tensor: torch.Tensor, items: Callable[[str, Iterable[Any]], str]) -> str:
    if is_lazy(tensor):
        return _hash("lazy", [])
    header = _header(str(tensor.dtype).removeprefix("torch."), tensor.shape)
    if tensor.is_meta:
        return _hash(f"meta {header}", [])
    if flatten := getattr(tensor, "__tensor_flatten__", None):
        return items("subclass", [getattr(tensor, name) for name in sorted(flatten()[0])])
    tensor = tensor.detach()
    if tensor.is_quantized:
        return items("quantized", [tensor.int_repr(), tensor.dequantize()])
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse_coo().coalesce()
        return items("sparse", [list(tensor.shape), entries.indices(), entries.values()])
    return _hash(header, _chunks(tensor))


def _chunks(tensor: torch.Tensor) -> Iterator[Any]:
    """The bytes in row-major order, in pieces small enough to copy from a device or out of a strided view."""
    if tensor.nbytes > _CHUNK_BYTES:
        rows = _CHUNK_BYTES // (tensor.nbytes // len(tensor))
        for part in tensor.split(rows) if rows else tensor.unbind():
            yield from _chunks(part)
    elif tensor.numel():
        piece = tensor.cpu().resolve_conj().resolve_neg().contiguous()
        # A tensor of one element counts as contiguous with any stride, which `view` would refuse.
        yield piece.as_strided((piece.numel(),), (1,)).view(torch.uint8).numpy().data


@functools.lru_cache(maxsize=1024)
def _begun(dtype: torch.dtype, shape: torch.Size) -> xxhash.xxh3_128:
    """The hash of a tensor's header. Making it costs more than hashing a bias does."""
    return xxhash.xxh3_128(f"{_header(str(dtype).removeprefix('torch.'), shape)}\n".encode())


def _header(dtype: str, shape: Iterable[int]) -> str:
    return f"{dtype} {','.join(map(str, shape))}"


def _hash(header: str, body: Iterable[Any]) -> str:
    digest = xxhash.xxh3_128(f"{header}\n".encode())
    for chunk in body:
        digest.update(chunk)
    return digest.hexdigest()
