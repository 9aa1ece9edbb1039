"""Small JSON records that carry a checksum of their other fields."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import xxhash

from trainhooks import storage
from trainhooks.formats.manifest import MAX_BYTES, parse_json


def write(path: str, fields: Mapping[str, Any]) -> None:
    text = json.dumps({**fields, "checksum": _checksum(fields)}, indent=2)
    storage.write_bytes(path, text.encode() + b"\n")


def read(path: str) -> dict[str, Any] | None:
    """The fields, or None if the file is damaged. A missing file raises."""
    fields = parse_json(storage.read_bytes(path, MAX_BYTES))
    return fields if isinstance(fields, dict) and fields.pop("checksum", None) == _checksum(fields) else None


def _checksum(fields: Mapping[str, Any]) -> str:
    return xxhash.xxh3_128_hexdigest(json.dumps(fields, sort_keys=True).encode())
