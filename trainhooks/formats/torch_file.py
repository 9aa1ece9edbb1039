"""Read `torch.save` files, zip and legacy, without running code from them."""

import io
import mmap
import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO

import torch

from trainhooks import storage
from trainhooks.compat import placeholders
from trainhooks.compat.versions import DTYPE_NAME, newer_torch_needed
from trainhooks.errors import DamageError, FormatError, TrainhooksError
from trainhooks.formats import torch_reader
from trainhooks.formats.torch_reader import MEMBER_HEADER
from trainhooks.formats.window import is_on_disk, size_of, unreadable, window
from trainhooks.wording import argument

ZIP_MAGIC = b"PK\x03\x04"
_LEGACY_PREAMBLE_PICKLES = 3
_FOLDER_FLAG = 0x10


def read(
    file: BinaryIO,
    name: str,
    *,
    trusted: bool = False,
    foreign: bool = True,
    mapped: bool = True,
    checked: bool = False,
) -> Any:
    """Return what a `torch.save` file holds, on the CPU.

    A `foreign` file has its CRCs checked (unless it was `checked` already) and its unknown objects replaced by
    placeholders. `mapped` tensors are copy-on-write views of the file: they outlive its closing, renaming and
    removal, but not an overwrite in place.
    """
    with window(file, name) as view:
        is_zip = view.read(4) == ZIP_MAGIC
    members = _members(file, name) if is_zip else []
    if is_zip and foreign and not checked:
        check_crcs(file, name)
    if any(member.filename.partition("/")[2] == "constants.pkl" for member in members):
        return _read_torchscript(file, name, trusted)
    # torch would map compressed bytes as if they were values, and a shared mapping would write through.
    mapped = (
        mapped
        and is_zip
        and is_on_disk(file)
        and all(member.compress_type == zipfile.ZIP_STORED for member in members)
        and torch.serialization.get_default_mmap_options() != mmap.MAP_SHARED
    )
    if mapped and not foreign:
        with suppress(torch_reader.UnusualError):
            return torch_reader.read(storage.reopenable_path(file), size_of(file), members)
    try:
        try:
            return _load(file, name, trusted, mapped)
        except pickle.UnpicklingError:
            if trusted or not foreign:
                raise
        found = _pickled_globals(file, name, is_zip)
        with placeholders.standing_in(found.containers):
            return _load(file, name, trusted, mapped, found.disguises)
    except (TrainhooksError, MemoryError):
        raise
    except Exception as error:
        raise _explain(error, name, is_zip, trusted) from error


def check_crcs(file: BinaryIO, name: str) -> bool:
    """Raise `DamageError` unless each member of the zip archive matches its CRC, which `torch.load` never checks.

    False if it was saved without CRCs.
    """
    with _archive(file, name) as archive:
        members = archive.infolist()
        # torch.serialization.set_crc32_options(False) writes one dummy value throughout.
        if len(members) > 1 and len({member.CRC for member in members if member.file_size}) == 1:
            return False
        for member in members:
            # No CRC covers this flag, and torch answers it with a tensor of uninitialised memory.
            if member.file_size and member.external_attr & _FOLDER_FLAG:
                raise zipfile.BadZipFile(f"{member.filename} is marked as a folder")
            with archive.open(member) as content:
                while content.read(1 << 20):
                    pass
    return True


@contextmanager
def _archive(file: BinaryIO, name: str) -> Iterator[zipfile.ZipFile]:
    with window(file, name) as view:
        problem = "is cut off: its zip directory is missing or unreadable"
        try:
            with zipfile.ZipFile(view) as archive:
                problem = "is damaged"
                yield archive
        except MemoryError:
            raise
        except Exception as error:
            raise DamageError(f"{name} {problem} ({error}). Download or copy it again.") from error


def _members(file: BinaryIO, name: str) -> list[zipfile.ZipInfo]:
    with _archive(file, name) as archive:
        members = archive.infolist()
    if not any(_is_pickle(member) for member in members):
        check_crcs(file, name)
        listed = ", ".join(member.filename for member in members[:3])
        raise FormatError(f"{name} is a zip archive ({listed}), but not one that torch.save wrote. Unpack it first.")
    return members


def _is_pickle(member: zipfile.ZipInfo) -> bool:
    return member.filename.partition("/")[2] == "data.pkl"


def _load(file: BinaryIO, name: str, trusted: bool, mapped: bool, patches: dict[int, int] | None = None) -> Any:
    if mapped and not patches:
        # Some file systems cannot map. Reading through the window also tells a failing disk from a bad file.
        with suppress(RuntimeError, OSError):
            return torch.load(storage.reopenable_path(file), map_location="cpu", weights_only=not trusted, mmap=True)
    with window(file, name, patches=patches) as view:
        return torch.load(view, map_location="cpu", weights_only=not trusted, mmap=False)


def _pickled_globals(file: BinaryIO, name: str, is_zip: bool) -> placeholders.Globals:
    if not is_zip:
        with window(file, name) as view:
            for _ in range(_LEGACY_PREAMBLE_PICKLES):
                placeholders.scan(view)
            return placeholders.scan(view)
    with _archive(file, name) as archive:
        member = next(filter(_is_pickle, archive.infolist()))
        pickled = archive.read(member)
    found = placeholders.scan(io.BytesIO(pickled))
    if member.compress_type != zipfile.ZIP_STORED:
        return placeholders.Globals(found.containers)
    with window(file, name, member.header_offset) as view:
        start = member.header_offset + MEMBER_HEADER.size + sum(MEMBER_HEADER.unpack(view.read(MEMBER_HEADER.size)))
    return placeholders.Globals(found.containers, {start + at: byte for at, byte in found.disguises.items()})


def _read_torchscript(file: BinaryIO, name: str, trusted: bool) -> Any:
    if not trusted:
        raise FormatError(f"{name} is a TorchScript archive, which is a program as well as weights. {_trust()}")
    with window(file, name) as view:
        try:
            return torch.jit.load(view, map_location="cpu").state_dict()
        except RuntimeError as error:
            raise FormatError(f"torch cannot load the TorchScript archive {name}: {error}") from error


def _explain(error: Exception, name: str, is_zip: bool, trusted: bool) -> TrainhooksError:
    if isinstance(error, OSError) and error.errno is not None:
        return unreadable(name, error)
    # torch wraps the cause in paragraphs of advice about its own arguments.
    text = str(error)
    found = re.search(r"unsupported GLOBAL \S+|WeightsUnpickler error:\s*(Unsupported global: GLOBAL \S+|.+)", text)
    cause = (found[1] or found[0]) if found else f"{type(error).__name__}: {text}"
    if dtype := re.search(rf"GLOBAL torch\.({DTYPE_NAME.pattern})", cause):
        return FormatError(f"A tensor in {name} {newer_torch_needed(dtype[1])}")
    if not is_zip and not isinstance(error, pickle.UnpicklingError | ImportError | AttributeError):
        return DamageError(f"{name} is cut off or damaged ({cause}). Download or copy it again.")
    if "PytorchStreamReader" in text:
        return FormatError(f"{name} is not one whole torch.save archive ({cause.partition('. ')[0]}). Copy it again.")
    if trusted:
        return FormatError(f"torch cannot load {name} ({cause}). Install the packages that it was saved with.")
    return FormatError(f"{name} cannot be read without running code from it ({cause}). {_trust()}")


def _trust() -> str:
    return f"If you trust whoever made it, pass {argument('trusted', True)}, which runs the code that it names."
