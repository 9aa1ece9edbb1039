"""Copy checkpoints and journals from one folder to another, in either direction."""

from __future__ import annotations

import contextlib
import shutil
import sys
import threading
from collections.abc import Callable, Iterable
from typing import BinaryIO

from trainhooks import storage
from trainhooks.errors import DamageError, MissingFileError
from trainhooks.folder import commit
from trainhooks.folder.catalogue import SPARE_SUFFIX, Record
from trainhooks.folder.verify import open_files
from trainhooks.formats.manifest import Manifest
from trainhooks.journal import lines
from trainhooks.journal.launches import LaunchLog

_PIECE = 16 << 20


class GoneError(DamageError):
    """The checkpoint was removed or saved again while it was copied."""


def copy_checkpoint(record: Record, directory: str, cancelled: threading.Event | None = None) -> Record:
    """Commit it in ``directory``, with the same manifest. Damage raises, and leaves nothing there."""

    def write_files(prefix: str) -> Manifest:
        for stored in record.manifest.files:
            with contextlib.ExitStack() as stack:
                try:
                    found = stack.enter_context(open_files(record, [stored]))
                except MissingFileError as error:
                    raise GoneError(str(error)) from error
                for suffix, file in found.items():
                    copy_file(file, prefix + suffix, stored.digest, cancelled)
        return record.manifest

    prefix = storage.join(directory, record.name.removesuffix(SPARE_SUFFIX))
    return commit.commit(prefix, [file.suffix for file in record.manifest.files], write_files)


def copy_file(source: BinaryIO, path: str, expected: storage.Digest, cancelled: threading.Event | None) -> None:
    def produce(file: BinaryIO) -> None:
        source.seek(0)
        shutil.copyfileobj(source, file, _PIECE)

    if storage.write(path, produce, cancelled) != expected:
        storage.remove(path)
        raise DamageError(f"The file that {path} is a copy of changed while it was read.")


def files_ahead(launches: Iterable[LaunchLog], others: Iterable[LaunchLog]) -> list[str]:
    """The journal's files of each launch that ``others`` know less of."""
    known = {item.first.launch: (len(item.paths), item.last) for item in others}

    def is_ahead(launch: LaunchLog) -> bool:
        if (other := known.get(launch.first.launch)) is None:
            return True
        return (len(launch.paths), launch.last.time) > (other[0], other[1].time)

    return [path for launch in launches if is_ahead(launch) for path in launch.paths]


def copy_journal(paths: Iterable[str], directory: str, note: Callable[[str, int], object] = lambda *_: None) -> None:
    """``note`` is given each path with the number of bytes that were copied."""
    if not (paths := list(paths)):
        return
    storage.make_folder(folder := storage.join(directory, lines.FOLDER))
    for path in paths:
        content = storage.read_bytes(path, sys.maxsize)
        storage.write_bytes(storage.join(folder, storage.basename(path)), content)
        note(path, len(content))
    storage.sync(folder)
