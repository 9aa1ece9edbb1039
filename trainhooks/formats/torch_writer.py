"""Write ``torch.save``'s zip format to a stream, at memory speed.

``torch.save`` spends most of its time in a slow CRC, and tags tensors with their device. This writes the same
records with a vectorised CRC, and tags every tensor ``cpu`` so that the file opens on any machine.
"""

from __future__ import annotations

import contextlib
import io
import pickle
import struct
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO

import torch
from zlib_ng import zlib_ng

from trainhooks.compat.torch_tensors import PICKLED_STORAGES, memory_at, pickled_parts, quick_reduction, storage_id
from trainhooks.storage.digest import CHUNK, HashingWriter
from trainhooks.storage.direct import alignment_for

_SMALL = 64 << 10
_DEVICE_CHUNK = 32 << 20
_ZIP32_LIMIT = 0xFFFFFFFF
_FLAGS = 0x0808  # The sizes follow the data, and names are UTF-8.
_DATE = 0x21  # 1980-01-01: equal state gives equal bytes.


Content = Callable[[torch.UntypedStorage], Iterable[memoryview] | None]


def write(file: BinaryIO, value: object, content: Content = lambda storage: None) -> None:
    """``content`` may supply a storage's bytes when their turn comes, so that they need not all be in memory."""
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(value)
    archive = _Archive(file)
    archive.add_bytes("data.pkl", pickled.getvalue())
    archive.add_bytes("byteorder", sys.byteorder.encode())
    size = sum(storage.nbytes() for _, storage in pickler.storages.values())
    with file.borrowing(size) if isinstance(file, HashingWriter) else contextlib.nullcontext(file.write) as lend:
        for key, storage in pickler.storages.values():
            supplied = content(storage)
            is_steady = not supplied and storage.device.type == "cpu"
            archive.add(
                f"data/{key}", storage.nbytes(), supplied or _chunks(storage), lend if is_steady else file.write
            )
    archive.add_bytes("version", b"3\n")
    archive.close()


class _Pickler(pickle.Pickler):
    """Leaves storages out of the pickle, and names them as ``torch.load`` expects."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file, protocol=2)
        self.storages: dict[tuple[int, torch.dtype], tuple[str, torch.UntypedStorage]] = {}

    def reducer_override(self, obj: Any) -> Any:
        return quick_reduction(obj) or NotImplemented

    def persistent_id(self, obj: Any) -> tuple[object, ...] | None:
        if type(obj) not in PICKLED_STORAGES:
            return None
        storage, dtype, kind = pickled_parts(obj)
        key, _ = self.storages.setdefault((storage_id(storage), dtype), (str(len(self.storages)), storage))
        return "storage", kind, key, "cpu", storage.nbytes() // dtype.itemsize


def _chunks(storage: torch.UntypedStorage) -> Iterator[memoryview]:
    size = storage.nbytes()
    if storage.device.type != "cpu":
        flat = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        for start in range(0, size, _DEVICE_CHUNK):
            yield flat[start : start + _DEVICE_CHUNK].cpu().numpy().data
    elif size:
        view = memory_at(storage.data_ptr(), size)
        for start in range(0, size, CHUNK):
            yield view[start : start + CHUNK]


class _Archive:
    """An uncompressed zip whose records are aligned for memory mapping, and the large ones for direct I/O."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._offset = 0
        self._directory: list[bytes] = []
        # Headers and small records go to the file together.
        self._gathered = bytearray()

    def add_bytes(self, name: str, data: bytes) -> None:
        self.add(name, len(data), [memoryview(data)], self._file.write)

    def add(self, name: str, size: int, chunks: Iterable[memoryview], write: Callable[[memoryview], object]) -> None:
        path = f"archive/{name}".encode()
        large = size >= _ZIP32_LIMIT
        extra = struct.pack("<HHQQ", 1, 16, 0, 0) if large else b""
        padding = -(self._offset + 30 + len(path) + len(extra) + 4) % alignment_for(size)
        extra += struct.pack("<2sH", b"FB", padding) + bytes(padding)
        unknown = _ZIP32_LIMIT if large else 0
        fields = (45, _FLAGS, 0, 0, _DATE, 0, unknown, unknown, len(path), len(extra))
        header = struct.pack("<4s5H3I2H", b"PK\3\4", *fields) + path + extra
        self._gathered += header
        crc = 0
        for chunk in chunks:
            crc = zlib_ng.crc32(chunk, crc)
            if len(chunk) < _SMALL:
                self._gathered += chunk
            else:
                self._flush()
                write(chunk)
        trailer = struct.pack("<4sIQQ" if large else "<4s3I", b"PK\7\x08", crc, size, size)
        self._gathered += trailer
        if len(self._gathered) >= _SMALL:
            self._flush()
        self._directory.append(_directory_entry(path, crc, size, self._offset))
        self._offset += len(header) + size + len(trailer)

    def close(self) -> None:
        directory, count, start = b"".join(self._directory), len(self._directory), self._offset
        self._flush()
        self._file.write(directory)
        size, few = len(directory), min(count, 0xFFFF)
        self._file.write(
            struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, 45, 45, 0, 0, count, count, size, start)
            + struct.pack("<4sIQI", b"PK\6\7", 0, start + size, 1)
            + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, few, few, size, min(start, _ZIP32_LIMIT), 0)
        )

    def _flush(self) -> None:
        gathered, self._gathered = self._gathered, bytearray()
        if gathered:
            self._file.write(gathered)


def _directory_entry(path: bytes, crc: int, size: int, offset: int) -> bytes:
    wide = [number for number in (size, size, offset) if number >= _ZIP32_LIMIT]
    extra = struct.pack(f"<HH{len(wide)}Q", 1, 8 * len(wide), *wide) if wide else b""
    size, offset = min(size, _ZIP32_LIMIT), min(offset, _ZIP32_LIMIT)
    fields = (45, 45, _FLAGS, 0, 0, _DATE, crc, size, size, len(path), len(extra), 0, 0, 0, 0, offset)
    return struct.pack("<4s6H3I5H2I", b"PK\1\2", *fields) + path + extra
