"""The part of a processor that turns one file's values into bytes and back."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO, Protocol

from trainhooks.errors import FormatError, StorageError, UsageError
from trainhooks.formats import detect
from trainhooks.formats.lazy import LazyWeights
from trainhooks.formats.manifest import MODEL, TRAINER_STATE
from trainhooks.wording import argument

log = logging.getLogger(__name__)

_METHODS = {MODEL: "model_state", TRAINER_STATE: "trainer_state"}


class Codec(Protocol):
    model_suffix: str
    trainer_state_suffix: str

    def save_model_state(self, state_dict: Mapping[str, Any], file: BinaryIO) -> None: ...

    def load_model_state(self, file: BinaryIO) -> Mapping[str, Any]: ...

    def save_trainer_state(self, trainer_state: Mapping[str, Any], file: BinaryIO) -> None: ...

    def load_trainer_state(self, file: BinaryIO) -> Mapping[str, Any]: ...


def is_overridden(processor: object, method: str) -> bool:
    """Whether this method is the user's own code."""
    # Not the function's __module__, which functools.wraps copies from ours.
    return not getattr(getattr(processor, method), "__globals__", {}).get("__name__", "").startswith("trainhooks.")


def has_own_format(codec: Codec | None, role: str) -> bool:
    """Whether the user's code both writes and reads the files of this role."""
    return codec is not None and all(is_overridden(codec, f"{verb}_{_METHODS[role]}") for verb in ("save", "load"))


def refuse_half_a_format(codec: Codec) -> None:
    """For a layout in which every rank writes some of the weights."""
    if is_overridden(codec, "save_model_state") != is_overridden(codec, "load_model_state"):
        raise UsageError(
            f"{type(codec).__name__} overrides only one of save_model_state and load_model_state, which its "
            "shards would bypass. Override both, if only to call super(), to apply them to each rank's shards."
        )


def written_only(codec: Codec) -> dict[str, str]:
    """Each role whose files the user's code writes and ours must read, with the end of its methods' names."""
    return {
        role: name
        for role, name in _METHODS.items()
        if is_overridden(codec, f"save_{name}") and not is_overridden(codec, f"load_{name}")
    }


def own_readers(codec: Codec) -> dict[str, str]:
    """For a manifest: each role that has a format of its own, with the class that reads it."""
    name = f"{type(codec).__module__}.{type(codec).__qualname__}"
    return {role: name for role in _METHODS if has_own_format(codec, role)}


def write_lazily(codec: Codec, weights: LazyWeights, file: BinaryIO) -> None:
    """Write a model's file with one tensor in memory at a time. The user's own format is given them all at once."""
    codec.save_model_state(weights.whole() if is_overridden(codec, "save_model_state") else weights, file)


def codec_to_read_with(processor: Codec | None) -> Codec | None:
    """Check a user's argument. None stands for a processor that reads as the library's own do."""
    methods = [f"load_{name}" for name in _METHODS.values()]
    if processor is not None and (isinstance(processor, type) or not all(hasattr(processor, name) for name in methods)):
        raise UsageError(f"processor must be an instance of CheckpointProcessor, and {processor!r} is not.")
    return processor if processor is not None and any(is_overridden(processor, name) for name in methods) else None


def read(
    file: BinaryIO,
    name: str,
    role: str,
    codec: Codec | None,
    writer: str | None,
    *,
    trusted: bool = False,
    mapped: bool = True,
) -> Any:
    """What a verified file of ours holds. ``writer`` names the processor that gave it a format of its own, if any."""
    lacks_reader = writer is not None and not has_own_format(codec, role)
    with _not_damage(name, writer, lacks_reader):
        if codec is None:
            content = detect.read_file(file, name, trusted=trusted, foreign=False, mapped=mapped)
        else:
            content = getattr(codec, f"load_{_METHODS[role]}")(file)
    if lacks_reader:
        log.warning("%s was written by %s. It is read without that processor, just as it is stored.", name, writer)
    return content


@contextlib.contextmanager
def _not_damage(name: str, writer: str | None, lacks_reader: bool) -> Iterator[None]:
    """The file has passed its checksum, so a failure must not get it set aside, or an older one read in its place."""
    try:
        yield
    except (StorageError, MemoryError):
        raise
    except FormatError as error:
        if lacks_reader:
            raise FormatError(
                f"{name} was written by {writer}, in a format of its own. Pass that processor with "
                f"{argument('processor')}."
            ) from error
        raise FormatError(f"{name} is as it was written, but this processor cannot read it. {error}") from error
