"""Check files against whatever checksums they have. Our own need no torch."""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Literal, NoReturn

from trainhooks import storage
from trainhooks.errors import DamageError, FormatError, MissingFileError, StorageError
from trainhooks.folder.catalogue import Record, scan
from trainhooks.folder.commit import DAMAGED_FOLDER
from trainhooks.folder.locate import locate_one
from trainhooks.folder.outputs import is_output_weights, output_source, outputs_in, verify_output
from trainhooks.folder.verify import verify as verify_checkpoint
from trainhooks.journal import lines
from trainhooks.tools.reporting import OnProgress, counter
from trainhooks.tools.run_folder import subfolders
from trainhooks.wording import size_text

_OWN_FOLDERS = (".distcp", ".parts", "_trainer_state.ranks")

Status = Literal["ok", "unchecked", "damaged", "unreadable"]


@dataclass(frozen=True)
class Check:
    """The outcome for one checkpoint, output folder or file.

    Attributes:
        name: Its path below the folder that was given, or else its own name.
        path: Its full path.
        status: `"ok"`; `"unchecked"` if nothing was found wrong but it has no checksum; `"damaged"`; or `"unreadable"`
            for a missing path, an unknown format or a storage failure.
        detail: What was checked, or what is wrong.
    """

    name: str
    path: str
    status: Status
    detail: str


@dataclass(frozen=True)
class Verification:
    """What `verify` found.

    Attributes:
        checks: One outcome for each checkpoint, output folder or file.
        without_manifest: The paths of pairs in a run folder that were passed over, because they have no manifest.
            Give such a path itself to check its CRCs.
    """

    checks: tuple[Check, ...]
    without_manifest: tuple[str, ...]

    @property
    def ok(self) -> bool:
        """Whether nothing is damaged or unreadable. A file without checksums counts as ok."""
        return all(check.status in ("ok", "unchecked") for check in self.checks)

    def __bool__(self) -> bool:
        """The same as `ok`, so that `if verify(path):` does not pass on damage."""
        return self.ok


@dataclass(frozen=True)
class _Task:
    """``run`` says what it found, or raises ``DamageError``."""

    path: str
    run: Callable[[], tuple[Status, str]]


@dataclass
class _Walk:
    """What the search below one path has met so far."""

    folders: set[str]
    without_manifest: list[str]


def verify(path: str | os.PathLike[str], *more: str | os.PathLike[str], progress: OnProgress = None) -> Verification:
    """Check our files against our checksums, and other tools' files against theirs. Nothing is changed or unpickled.

    Damage is reported in the result, not raised.

    Args:
        path: A run folder, a checkpoint, a file, or any folder, which is searched at every depth.
        *more: Further paths.
        progress: Called as `progress(label, done, total)` while the work goes on.

    Raises:
        StorageError: The only thing to check is missing or cannot be read.
        FormatError: The only thing to check is in no known format.
    """
    roots, bare = [storage.resolve(item) for item in (path, *more)], list[str]()
    tasks = [(root, task) for root in roots for task in _tasks_of_argument(root, _Walk(set(), bare))]
    checks, advance = [], counter(progress, "Verifying", len(tasks) if len(tasks) > 1 else None)
    for root, task in tasks:
        checks.append(_outcome(task, root, alone=len(tasks) == 1))
        advance(1)
    return Verification(tuple(checks), tuple(bare))


def _outcome(task: _Task, root: str, *, alone: bool) -> Check:
    inside = task.path.removeprefix(root.rstrip("/") + "/")
    name = storage.basename(task.path) if inside == task.path else inside
    try:
        return Check(name, task.path, *task.run())
    except DamageError as error:
        return Check(name, task.path, "damaged", str(error))
    except (FormatError, StorageError) as error:
        if alone:
            raise
        return Check(name, task.path, "unreadable", str(error))


def _tasks_of_argument(path: str, walk: _Walk) -> list[_Task]:
    if tasks := {task.path: task for task in _tasks(path, walk)}:
        return list(tasks.values())
    what = f"{path} holds no checkpoint files" if storage.kind(path) else f"There is no checkpoint at {path}"
    return [_failed(path, MissingFileError(errno.ENOENT, f"{what}. Check the path."))]


def _tasks(path: str, walk: _Walk) -> list[_Task]:
    try:
        with contextlib.suppress(MissingFileError):
            return [_Task(path, partial(_check_checkpoint, locate_one(path, folders=False)))]
        if storage.kind(path) == "folder":
            return _folder_tasks(path, walk)
        if is_output_weights(path):
            return [_Task(path, partial(_check_output, storage.parent(path)))]
        return _foreign_tasks(path)
    except (FormatError, StorageError) as error:
        return [_failed(path, error)]


def _folder_tasks(folder: str, walk: _Walk) -> list[_Task]:
    # A symbolic link may lead back up.
    if (real := os.path.realpath(folder) if storage.is_local(folder) else folder) in walk.folders:
        return []
    walk.folders.add(real)
    if output_source(folder) is not None:
        return [_Task(folder, partial(_check_output, folder))]
    ours = _run_tasks(folder, walk)
    below = [
        task
        for path in subfolders(folder)
        # In a run, these are the parts of its sharded checkpoints, its journal, and what a resume has set aside.
        if not (ours and (path.endswith(_OWN_FOLDERS) or storage.basename(path) in (DAMAGED_FOLDER, lines.FOLDER)))
        for task in _tasks(path, walk)
    ]
    return (ours or _foreign_tasks(folder)) + below


def _failed(path: str, error: Exception) -> _Task:
    def run() -> NoReturn:
        raise error

    return _Task(path, run)


def _run_tasks(folder: str, walk: _Walk) -> list[_Task]:
    catalogue = scan(folder)
    tasks = [_failed(item.path, DamageError(item.problem)) for item in catalogue.damaged]
    tasks += [_Task(item.path, partial(_check_checkpoint, item)) for item in catalogue.records]
    if tasks:
        for name in outputs_in(folder):
            tasks.append(_Task(path := storage.join(folder, name), partial(_check_output, path)))
        walk.without_manifest += [storage.join(folder, name) for name in catalogue.bare_pairs()]
    return tasks


def _check_checkpoint(record: Record) -> tuple[Status, str]:
    try:
        verify_checkpoint(record)
    except MissingFileError:
        return "unchecked", "a live job removed or replaced it meanwhile"
    return "ok", f"{len(record.manifest.files)} files, {size_text(record.checkpoint.size)}, match the manifest"


def _check_output(folder: str) -> tuple[Status, str]:
    try:
        checked = verify_output(folder)
    except MissingFileError as error:
        raise DamageError(f"Its weights are missing. {error}") from error
    if checked:
        return "ok", f"the weights of {output_source(folder)} match the folder's record"
    return "unchecked", "it has no weights yet"


def _foreign_tasks(path: str) -> list[_Task]:
    # Our own checksums need no torch, and these do.
    from trainhooks.formats import checksums

    def check(target: str) -> tuple[Status, str]:
        verdict = checksums.check(target)
        return "ok" if verdict.checked else "unchecked", verdict.detail

    try:
        targets = checksums.parts_of(path)
    except (FormatError, StorageError) as error:
        return [_failed(path, error)]
    return [_Task(target, partial(check, target)) for target in targets]
