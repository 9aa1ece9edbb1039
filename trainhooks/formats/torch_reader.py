"""Read a ``torch.save`` zip of ordinary tensors and plain values, with Python's compiled unpickler.

torch's safe unpickler is written in Python, and takes most of the time of a load of many small tensors. This one admits
a small part of what that does, and leaves every other file to it.
"""

from __future__ import annotations

import io
import pickle
import struct
import sys
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from trainhooks.formats import pickle_sizes

# It ends with the lengths of the name and the padding that lie between it and the content.
MEMBER_HEADER = struct.Struct("<26xHH")

_STORAGES = {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "ComplexDouble": torch.complex128,
}
_DTYPES = {
    **{f"torch.{kind}Storage": dtype for kind, dtype in _STORAGES.items()},
    **{str(dtype): dtype for dtype in _STORAGES.values()},
    "torch.storage.UntypedStorage": torch.uint8,
}


class UnusualError(Exception):
    """The file is for ``torch.load`` to read, or to refuse."""


def read(path: str, size: int, members: Sequence[zipfile.ZipInfo]) -> Any:
    """What the file holds, with copy-on-write views of it for tensors. No member may be compressed."""
    try:
        mapping: Any = torch.UntypedStorage.from_file(path, False, size)
        whole = torch.empty(0, dtype=torch.uint8, device="cpu").set_(mapping).numpy().data
        archive = _Archive(whole, members)
        if archive.content("byteorder") != sys.byteorder.encode():
            raise UnusualError("another byte order")
        pickle_sizes.check(pickled := bytes(archive.content("data.pkl")))
        unpickler = _Unpickler(io.BytesIO(pickled), archive)
        return unpickler.load()
    except MemoryError:
        raise
    except Exception as error:
        raise UnusualError(str(error)) from error


class _Archive:
    def __init__(self, whole: memoryview, members: Sequence[zipfile.ZipInfo]) -> None:
        self._whole = whole
        self._members = {member.filename.partition("/")[2]: member for member in members}

    def content(self, name: str) -> memoryview:
        member = self._members[name]
        lengths = MEMBER_HEADER.unpack_from(self._whole, member.header_offset)
        start = member.header_offset + MEMBER_HEADER.size + sum(lengths)
        return self._whole[start : start + member.file_size]


class _Storage:
    """Only a tensor may be made of it."""

    __slots__ = ("flat",)

    def __init__(self, flat: torch.Tensor) -> None:
        self.flat = flat


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, archive: _Archive) -> None:
        super().__init__(file)
        self._archive = archive
        self._storages: dict[str, _Storage] = {}
        self._unused: set[_Storage] = set()

    def load(self) -> Any:
        content = super().load()
        if self._unused:
            raise UnusualError("a storage without a tensor")
        return content

    def find_class(self, module: str, name: str) -> Any:
        if (full_name := f"{module}.{name}") in _DTYPES:
            return _DTYPES[full_name]
        makers: dict[str, Any] = {
            "collections.OrderedDict": OrderedDict,
            "collections.Counter": Counter,
            "torch.Size": torch.Size,
            "torch._utils._rebuild_tensor_v2": partial(_tensor, self._unused),
        }
        # A pickle can set the state of whatever it is given: it could change a class, or have a partial call itself
        # until the C stack overflows. A method of a built-in type has no state to set.
        return makers[full_name].__call__

    def persistent_load(self, identity: Any) -> _Storage:
        _, dtype, key, _, count = identity
        if key not in self._storages:
            content = self._archive.content(f"data/{key}")
            if len(content) != count * dtype.itemsize:
                raise UnusualError("a storage of another size than its record")
            flat = torch.frombuffer(content, dtype=dtype) if count else torch.empty(0, dtype=dtype, device="cpu")
            self._storages[key] = _Storage(flat)
            self._unused.add(self._storages[key])
        return self._storages[key]


def _tensor(
    unused: set[_Storage], storage: _Storage, offset: int, shape: Any, strides: Any, requires_grad: bool, hooks: Any
) -> torch.Tensor:
    if requires_grad or hooks:
        raise UnusualError("a tensor with autograd's state")
    unused.discard(storage)
    # as_strided refuses a view that reaches outside its storage, but adds the offset in 64 bits, which may wrap.
    if offset > storage.flat.numel():
        raise UnusualError("a tensor that starts after its storage ends")
    return storage.flat.as_strided(shape, strides, offset)
