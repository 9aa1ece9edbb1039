"""Copy a stretch of one tensor out of a safetensors file. Unlike a mapping, this leaves nothing in memory."""

from __future__ import annotations

import ctypes
from typing import BinaryIO

import torch

from trainhooks.errors import DamageError
from trainhooks.formats import bounded_json
from trainhooks.formats.safetensors_file import DTYPES_BY_CODE
from trainhooks.formats.tensor_bytes import PIECE_BYTES
from trainhooks.formats.window import window

_HEADER_DEPTH = 3


class Stretches:
    def __init__(self, file: BinaryIO, name: str) -> None:
        self._file, self._name = file, name
        with window(file, name) as view:
            size = int.from_bytes(view.read(8), "little")
            self._header, self._data = bounded_json.parse(view.read(size), name, _HEADER_DEPTH), 8 + size

    def copy(self, key: str, first: int, into: torch.Tensor) -> None:
        """Fill a flat tensor, of any dtype and on any device, with the elements from ``first`` on."""
        try:
            dtype, (start, stop) = DTYPES_BY_CODE[self._header[key]["dtype"]], self._header[key]["data_offsets"]
            start += first * dtype.itemsize
        except (KeyError, TypeError, ValueError) as error:
            raise DamageError(f"{self._name} does not list {key!r}.") from error
        with window(self._file, self._name, self._data + start, stop - start) as view:
            for part in into.split(PIECE_BYTES // dtype.itemsize):
                is_direct = part.is_cpu and part.dtype == dtype
                buffer = part if is_direct else torch.empty(len(part), dtype=dtype, device="cpu")
                if view.readinto(_memory_of(buffer)) != buffer.nbytes:  # type: ignore[attr-defined]
                    raise DamageError(f"{self._name} has too few values for {key!r}.")
                if not is_direct:
                    part.copy_(buffer)


def _memory_of(tensor: torch.Tensor) -> memoryview:
    # Not Tensor.numpy(), which would mark a live storage as never to be resized.
    return memoryview((ctypes.c_ubyte * tensor.nbytes).from_address(tensor.data_ptr()))
