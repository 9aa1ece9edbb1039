"""TensorBoard curves that are those of an unbroken run, however often this one was stopped."""

from __future__ import annotations

import hashlib
import io
import logging
import os
import re
import time
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from trainhooks import Hook, HookContext, StorageError, UsageError

__all__ = ["TensorBoardHook"]

log = logging.getLogger(__name__)

_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.trainhooks\.([0-9a-f]+)")


class TensorBoardHook(Hook):
    """Writes the metrics given to ``step_end`` and ``epoch_end`` for TensorBoard, with no overlap and no gap.

    ``log_dir`` is a local folder for this run alone, by default ``tensorboard/`` in the run folder. Each launch writes
    the whole history into a new event file there, and empties the hook's earlier ones.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None) -> None:
        if find_spec("tensorboard") is None:
            raise UsageError(
                "TensorBoardHook needs tensorboard. Install it with `pip install '.[tensorboard]'` in a clone of "
                "trainhooks."
            )
        if log_dir is not None and not (isinstance(log_dir, str | os.PathLike) and _is_local(os.fspath(log_dir))):
            raise UsageError(f"log_dir must be the path of a local folder, not {log_dir!r}.")
        self.log_dir = None if log_dir is None else os.path.abspath(os.path.expanduser(log_dir))

    def before_run(self, context: HookContext) -> None:
        """Have the run's history written, from its start."""
        if self.log_dir is None and not os.path.isabs(context.directory):
            raise UsageError(
                f"An event file cannot grow in {context.directory}. Give TensorBoardHook a local log_dir. It need not "
                "outlast the machine, since each launch writes the whole history."
            )
        if not context.is_leader:
            return
        folder = Path(self.log_dir or os.path.join(context.directory, "tensorboard"))
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StorageError(f"TensorBoardHook cannot make its folder, {folder}: {error.strerror}.") from error
        context.follow_history(_EventFile(folder, context.directory).add)


class _EventFile:
    """One launch's file. It is open only during a write, so there is nothing to close however the run ends."""

    def __init__(self, folder: Path, run_folder: str) -> None:
        # Here and not on the history's thread: a loader worker that is forked during an import can hang on its lock.
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, self._record_writer = Event, RecordWriter
        self._restart = SessionLog(status=SessionLog.START)
        self._folder, self._is_inside = folder, folder.is_relative_to(run_folder)
        self._owner = hashlib.sha256(os.fsencode(run_folder)).hexdigest()[:12]
        self._path: Path | None = None
        self._reached: dict[str, int] = {}

    def add(self, rows: Sequence[Mapping[str, Any]]) -> None:
        now, content = time.time(), io.BytesIO()
        events = [self._event_of(row, now) for row in rows]
        if self._path is None:
            self._path = self._replace_earlier_files()
            # A TensorBoard that is running has read those files. A restart at step 0 has it drop what they held.
            opening = [{"file_version": "brain.Event:2"}, {"step": 0, "session_log": self._restart}]
            events[:0] = [self._event(wall_time=now, **fields) for fields in opening]
        writer = self._record_writer(content)
        for event in events:
            writer.write(event.SerializeToString())
        with self._path.open("ab") as file:
            file.write(content.getvalue())

    def _event_of(self, row: Mapping[str, Any], now: float) -> Any:
        # A loop that never calls step_end would have all its points at step 0.
        step = row["step"] or row["epoch"]
        event = self._event(wall_time=now, step=step)
        for name, value in row.items():
            if name not in ("step", "epoch"):
                # TensorBoard takes a second value at one step for a restart, so an epoch's gets a curve of its own.
                tag = f"{name}/epoch" if self._reached.get(name, -1) >= step else name
                self._reached[tag] = step
                event.summary.value.add(tag=tag.encode(errors="backslashreplace"), simple_value=value)
        return event

    def _replace_earlier_files(self) -> Path:
        """Empty them before the new one begins, so that a kill at no moment leaves a step in two files."""
        found = [match for match in map(_NAME.fullmatch, sorted(os.listdir(self._folder))) if match]
        own = [match[0] for match in found if self._is_inside or match[2] == self._owner]
        if len(own) < len(found):
            log.warning("%s has another run's curves, which TensorBoard will mix up with this one's.", self._folder)
        for name in own:
            # Not removed: a running TensorBoard would wait for the file for ever, and never turn to the next.
            os.truncate(self._folder / name, 0)
        # TensorBoard reads the files in the order of their names, and this machine's clock may be behind the last's.
        number = max([int(time.time()), *(int(match[1]) + 1 for match in found)])
        return self._folder / f"events.out.tfevents.{number:010d}.trainhooks.{self._owner}"


def _is_local(path: str) -> bool:
    return bool(path) and not re.match(r"[A-Za-z][\w+.:-]+:/", path)
