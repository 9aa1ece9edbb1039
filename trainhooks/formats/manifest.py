"""The manifest: a checkpoint's record, as JSON that carries a checksum of itself."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import xxhash

from trainhooks.errors import DamageError, FormatError
from trainhooks.formats import bounded_json
from trainhooks.storage import Digest, is_plain_name

FORMAT_VERSION = 2
MANIFEST_SUFFIX = ".json"
MAX_BYTES = 16 << 20
MAX_DEPTH = 16
MODEL = "model"
TRAINER_STATE = "trainer_state"
# One rank's own state.
RANK = "rank"
# A second name for another file, which only other tools need. The checkpoint is whole without it.
COPY = "copy"

_MARK = "trainhooks-checkpoint"
_SEAL = re.compile(rb'"manifest_checksum": "([0-9a-f]{32})"\n\}\n\Z')
_VERSION = re.compile(rb'"format_version":\s*(\d{1,18})\b')
_MAX_COUNT = 1 << 63

T = TypeVar("T")


class NewerFormatError(FormatError):
    """A later version of trainhooks wrote this."""


@dataclass(frozen=True)
class Progress:
    """What is completed: epochs, optimizer steps in all, and batches of the open epoch."""

    epoch: int = 0
    """The epochs that have ended."""
    step: int = 0
    """The optimizer steps of the whole run."""
    batch: int = 0
    """The batches of the open epoch."""


@dataclass(frozen=True)
class StoredFile:
    """One file of a checkpoint, at the checkpoint's prefix plus ``suffix``. A rank's own part has a ``rank``."""

    role: str
    suffix: str
    digest: Digest
    rank: int | None = None


@dataclass(frozen=True)
class Ranking:
    """Keep the ``keep`` checkpoints that score best on a metric."""

    metric_key: str
    rule: str
    keep: int


@dataclass(frozen=True)
class Retention:
    """The rules in force when a checkpoint was saved. Without ``periodic``, no hook has set a limit."""

    periodic: bool = False
    keep_last: int | None = None
    keep_every_epochs: int | None = None
    best: tuple[Ranking, ...] = ()
    # The name of the user's own retention function, if there was one.
    policy: str | None = None


@dataclass(frozen=True)
class Origin:
    """Where a checkpoint came from. A save by hand has only ``versions``. docs/format.md describes each field."""

    run: str | None = None
    launch: int = 0
    name: str | None = None
    folder: str | None = None
    resumed_from: str | None = None
    parent: str | None = None
    adopted: tuple[int, ...] = ()
    inherited: int | None = None
    versions: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    progress: Progress = Progress()
    epoch_end: bool = False
    created_ns: int = 0
    metrics: Mapping[str, float] = field(default_factory=dict)
    # The best score under each ranking, among the checkpoints that the run had until this one.
    best_before: Mapping[str, float] = field(default_factory=dict)
    reasons: tuple[str, ...] = ()
    pinned: bool = False
    finite: bool = True
    skipped: int = 0
    world_size: int = 1
    retention: Retention = Retention()
    origin: Origin = Origin()
    # For each role whose file a processor reads in a way of its own, that processor's class.
    readers: Mapping[str, str] = field(default_factory=dict)
    files: tuple[StoredFile, ...] = ()
    version: int = FORMAT_VERSION


def json_metrics(metrics: Mapping[str, float]) -> dict[str, float | str]:
    """JSON has no NaN or infinity, so those are written as text."""
    return {key: value if math.isfinite(value) else str(value) for key, value in metrics.items()}


def encode(manifest: Manifest) -> bytes:
    fields = asdict(manifest)
    fields["metrics"] = json_metrics(manifest.metrics)
    fields["best_before"] = json_metrics(manifest.best_before)
    fields["files"] = [_file_entry(file) for file in manifest.files]
    record = {"format": _MARK, "format_version": fields.pop("version"), **fields}
    body = json.dumps(record, indent=2, allow_nan=False).removesuffix("\n}").encode() + b",\n  "
    data = body + b'"manifest_checksum": "%s"\n}\n' % xxhash.xxh3_128_hexdigest(body).encode()
    if len(data) > MAX_BYTES:
        raise FormatError(f"The manifest would pass its limit of {MAX_BYTES} bytes. Report fewer metrics.")
    try:
        decode(data, "The new manifest")
    except DamageError as error:
        # Committing it would prune good checkpoints in favour of one that no start could read.
        raise FormatError(f"{error} Check the progress and the metrics that were given.") from error
    return data


def looks_like_manifest(data: bytes) -> bool:
    """There is a mark at each end, so that damage to one does not hide what the file is."""
    return f'"{_MARK}"'.encode() in data[:256] or b'"manifest_checksum"' in data[-256:]


def decode(data: bytes, name: str) -> Manifest:
    _refuse_newer(data, name)
    if len(data) > MAX_BYTES:
        raise DamageError(f"{name} is larger than a manifest may be ({MAX_BYTES} bytes).")
    if not _is_sealed(data):
        raise DamageError(f"{name} fails its own checksum: it is cut off, damaged or edited.")
    try:
        return _manifest(bounded_json.parse(data, name, MAX_DEPTH))
    except FormatError as error:
        raise DamageError(str(error)) from error
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise DamageError(f"{name} is not a valid manifest ({type(error).__name__}: {error}).") from error


def parse_json(data: bytes) -> Any:
    """The value of JSON that is within a manifest's limits, else None."""
    try:
        return bounded_json.parse(data, "the file", MAX_DEPTH)
    except FormatError:
        return None


def is_safe_suffix(suffix: object) -> bool:
    """A suffix extends the prefix's last name, and may go one folder down from there."""
    if not isinstance(suffix, str) or not suffix.startswith((".", "_")) or suffix == MANIFEST_SUFFIX:
        return False
    parts = suffix.split("/")
    return len(suffix) <= 200 and len(parts) <= 2 and all(is_plain_name(part) for part in parts)


def _is_sealed(data: bytes) -> bool:
    seal = _SEAL.search(data, max(len(data) - 128, 0))
    return seal is not None and xxhash.xxh3_128_hexdigest(data[: seal.start()]).encode() == seal[1]


def _refuse_newer(data: bytes, name: str) -> None:
    found = _VERSION.search(data, 0, 256)
    if found is None or (version := int(found[1])) <= FORMAT_VERSION:
        return
    # One flipped bit can make a known version look like a later one. The checksum then fits the known version.
    for known in range(1, FORMAT_VERSION + 1):
        one_flipped_bit = version < 10 and (version ^ known).bit_count() == 1
        if one_flipped_bit and _is_sealed(data[: found.start(1)] + b"%d" % known + data[found.end(1) :]):
            return
    raise NewerFormatError(
        f"{name} has format version {version}, and this trainhooks reads up to {FORMAT_VERSION}. Upgrade trainhooks."
    )


def _manifest(record: Any) -> Manifest:
    version = _count(record["format_version"], least=1)
    if record["format"] != _MARK or version > FORMAT_VERSION:
        raise ValueError("unknown format")
    files = tuple(_file(entry) for entry in _typed(record["files"], list))
    roles = {file.role for file in files} - {RANK, COPY}
    if roles != {MODEL, TRAINER_STATE} or len({file.suffix for file in files}) != len(files):
        raise ValueError("the files are not a model and a trainer state")
    return Manifest(
        progress=Progress(*(_count(record["progress"][key]) for key in ("epoch", "step", "batch"))),
        epoch_end=_typed(record["epoch_end"], bool),
        created_ns=_count(record["created_ns"]),
        metrics={key: float(value) for key, value in _typed(record["metrics"], dict).items()},
        best_before={key: float(value) for key, value in _typed(record.get("best_before", {}), dict).items()},
        reasons=tuple(_typed(reason, str) for reason in _typed(record["reasons"], list)),
        pinned=_typed(record["pinned"], bool),
        finite=_typed(record["finite"], bool),
        skipped=_count(record["skipped"]),
        world_size=_count(record["world_size"], least=1),
        retention=_retention(record["retention"]),
        origin=_origin(record["origin"]) if version > 1 else Origin(),
        readers=_texts(record["readers"]) if version > 1 else {},
        files=files,
        version=version,
    )


def _origin(entry: Any) -> Origin:
    texts: dict[str, Any] = {key: _text(entry[key]) for key in ("run", "name", "folder", "resumed_from", "parent")}
    adopted = tuple(map(_count, _typed(entry["adopted"], list)))
    texts["inherited"] = None if entry.get("inherited") is None else _count(entry["inherited"])
    return Origin(launch=_count(entry["launch"]), adopted=adopted, versions=_texts(entry["versions"]), **texts)


def _file_entry(file: StoredFile) -> dict[str, Any]:
    entry = {"role": file.role, "suffix": file.suffix, **asdict(file.digest)}
    return entry if file.rank is None else {**entry, "rank": file.rank}


def _file(entry: Any) -> StoredFile:
    if not is_safe_suffix(entry["suffix"]):
        raise ValueError(f"the file name {entry['suffix']!r} leaves the checkpoint")
    digest = Digest(_count(entry["size"]), _typed(entry["xxh3_128"], str))
    return StoredFile(
        _typed(entry["role"], str), entry["suffix"], digest, _count(entry["rank"]) if "rank" in entry else None
    )


def _retention(entry: Any) -> Retention:
    best = tuple(
        Ranking(_typed(item["metric_key"], str), item["rule"], _count(item["keep"], least=1))
        for item in _typed(entry["best"], list)
    )
    if any(ranking.rule not in ("min", "max") for ranking in best):
        raise ValueError("unknown rule")
    last, every = (
        None if entry[key] is None else _count(entry[key], least=1) for key in ("keep_last", "keep_every_epochs")
    )
    return Retention(_typed(entry["periodic"], bool), last, every, best, _text(entry.get("policy")))


def _text(value: object) -> str | None:
    return None if value is None else _typed(value, str)


def _texts(value: object) -> dict[str, str]:
    return {key: _typed(text, str) for key, text in _typed(value, dict).items()}


def _typed(value: object, kind: type[T]) -> T:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, found {type(value).__name__}")
    return value


def _count(value: object, least: int = 0) -> int:
    number = _typed(value, int)
    if not least <= number < _MAX_COUNT:
        raise ValueError("a number is out of range")
    return number
