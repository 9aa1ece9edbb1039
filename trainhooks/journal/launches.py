"""Read what each launch says of itself, without its rows."""

from __future__ import annotations

import logging
import socket
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from trainhooks import storage
from trainhooks.errors import FormatError
from trainhooks.folder.rollback import Decision
from trainhooks.journal import lines
from trainhooks.journal.lines import Beat, Event, Launched
from trainhooks.journal.writer import LONGEST_PAUSE

log = logging.getLogger(__name__)

# Three missed beats, and room for clocks that differ.
SILENCE = 3 * LONGEST_PAUSE + 30


@dataclass(frozen=True)
class LaunchLog:
    paths: Sequence[str]
    first: Launched
    last: Beat


def read_launches(directory: str) -> list[LaunchLog]:
    """Oldest first. A launch that was killed before its first line was whole has done nothing, and is left out."""
    with ThreadPoolExecutor(1 if storage.is_local(directory) else 16) as pool:
        return [item for item in pool.map(read_launch, lines.paths_by_launch(directory).values()) if item is not None]


def of_latest_run(launches: Sequence[LaunchLog]) -> list[LaunchLog]:
    """A folder whose checkpoints were all deleted starts a new run beside the old one's journal."""
    return [item for item in launches if item.first.run == launches[-1].first.run]


def is_news(decision: Decision | None, launches: Sequence[LaunchLog]) -> bool:
    """Whether there has been no launch since this rollback was decided on."""
    return decision is not None and all(item.first.launch <= decision.launch for item in launches)


def read_launch(paths: Sequence[str]) -> LaunchLog | None:
    opening = read_lines(paths[0])
    first = next(events_in(opening[:1], paths[0]), None)
    if not isinstance(first, Launched):
        return None
    for path in reversed(paths):
        events = events_in(reversed(opening if path == paths[0] else read_lines(path)), path)
        if (beat := next((event for event in events if isinstance(event, Beat)), None)) is not None:
            return LaunchLog(paths, first, beat)
    return LaunchLog(paths, first, Beat(first.time, first.step, first.epoch))


def is_live(directory: str, launch: LaunchLog | None) -> bool:
    """Whether a job is at work in the folder. ``launch`` is its latest."""
    if held := storage.is_locked(directory):
        return True
    if launch is None or launch.last.ending is not None:
        return False
    # Some shared disks keep each machine's locks to itself, so a dead job's lock is proof only on its own machine.
    is_dead = held is False and launch.first.host == socket.gethostname()
    return not is_dead and time.time() - launch.last.time < SILENCE


def read_lines(path: str) -> list[bytes]:
    """The whole ones. What follows the last line break is still being written, or was torn by a crash."""
    return storage.read_bytes(path, sys.maxsize).split(b"\n")[:-1]


def events_in(found: Iterable[bytes], path: str) -> Iterator[Event]:
    for line in found:
        if line.startswith(lines.EVENT_START):
            try:
                event = lines.decode_event(line)
            except (FormatError, ValueError):
                log.warning("%s has a damaged line, which is left out.", path)
                continue
            if event is not None:
                yield event
