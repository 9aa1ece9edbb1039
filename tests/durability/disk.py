"""Record what a job does to a real folder, and work out everything that a crash at each point could leave of it.

The model promises less than any real file system does. Until its folder is synced, each name may hold any of the
things that it has held since the last sync, whatever the other names do. Until a file is synced, its data may be torn,
though what was synced of a file that has only grown stays.
"""

import contextlib
import itertools
import math
import os
import stat
import sys
import threading
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

ROOT = "root"
_OPERATIONS = ("open", "pwrite", "fsync", "replace", "link", "unlink", "mkdir", "rmdir")
_MOST_COMBINATIONS = 512
_nodes = itertools.count(1)


@dataclass(frozen=True)
class Event:
    """The tree after one operation. A sync names its node and the line that asked for it."""

    folders: dict
    data: dict
    reported: int
    synced: object = None
    site: str | None = None


class Recorder:
    """``known`` gives the nodes of the paths that an earlier recording left."""

    def __init__(self, root, reported, known=()):
        self.root, self.reported, self.events = root, reported, []
        self._nodes = {os.stat(root / path).st_ino: node for path, node in known} | {root.stat().st_ino: ROOT}
        self._lock, self._busy, self._held = threading.RLock(), False, {}

    @contextlib.contextmanager
    def recording(self):
        self.note()
        with contextlib.ExitStack() as stack:
            stack.callback(lambda: [os.close(descriptor) for descriptor in self._held.values()])
            for name in _OPERATIONS:
                stack.enter_context(mock.patch.object(os, name, self._noting(name, getattr(os, name))))
            yield self
            self.note()

    def note(self, synced=None, site=None):
        with self._lock:
            self._busy, folders, data = True, {}, {}
            self._look(str(self.root), ROOT, folders, data)
            self._busy = False
            self.events.append(Event(folders, data, self.reported(), synced, site))

    def _noting(self, name, operation):
        def noted(*arguments, **options):
            with self._lock:
                if self._busy:
                    return operation(*arguments, **options)
                if name == "fsync":
                    # The model stands in for the disk, so the real sync would only cost time.
                    return self.note(self._nodes.get(os.fstat(arguments[0]).st_ino), _site())
                result = operation(*arguments, **options)
                if name != "open" or arguments[1] & os.O_CREAT:
                    self.note()
                return result

        return noted

    def _look(self, path, node, folders, data):
        folders[node] = {}
        for entry in list(os.scandir(path)):
            status = entry.stat()
            if status.st_ino not in self._held:
                # Held open, so that no other file can be given its number.
                self._held[status.st_ino] = os.open(entry.path, os.O_RDONLY)
            child = folders[node][entry.name] = self._nodes.setdefault(status.st_ino, next(_nodes))
            if stat.S_ISDIR(status.st_mode):
                self._look(entry.path, child, folders, data)
            else:
                before = self.events[-1].data.get(child) if self.events else None
                unchanged = before is not None and len(before) == status.st_size
                data[child] = before if unchanged else os.pread(self._held[status.st_ino], status.st_size, 0)


def _site():
    frame = sys._getframe(2)
    if frame.f_code.co_name == "sync":
        frame = frame.f_back
        while frame.f_code.co_filename.endswith("storage/files.py") or frame.f_code.co_name == "attempt":
            frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def after_kill(event):
    """Each path with its node."""
    return list(_walk(lambda node: event.folders[node].items(), event.folders))


def picture(paths, data):
    """A tree as a set of paths and their bytes (None for a folder), without what differs by chance."""
    found = set()
    for path, node in paths:
        folder, slash, name = path.rpartition("/")
        if "-tmp/" in path:
            continue
        if name.endswith(".trainhooks-tmp"):
            found.add(
                (folder + slash + ".file.trainhooks-tmp", b"half")
                if node in data
                else (folder + slash + ".folder.trainhooks-tmp", None)
            )
        else:
            found.add((path, b"owner" if _is_scratch(name) else data.get(node)))
    return frozenset(found)


def after_power_cuts(events, *, start=0, without=None):
    """For each event from ``start``, the pictures that a power cut could leave if the sync ``without`` did nothing."""
    options, durable, data = {}, {}, {}
    for index, event in enumerate(events):
        data |= event.data
        for node, entries in event.folders.items():
            names = options.setdefault(node, {})
            for name in {*names, *entries}:
                held = names.setdefault(name, [None])
                if held[-1] != entries.get(name):
                    held.append(entries.get(name))
        really_synced = [event.synced] if event.site is not None and event.site != without else []
        # What was there before the recording began has long been on disk.
        for node in [*event.folders, *event.data] if index == 0 else really_synced:
            if node in event.folders:
                options[node] = {name: [child] for name, child in event.folders[node].items()}
            elif node in event.data:
                durable[node] = event.data[node]
        if index >= start:
            left = {node: _torn(whole, durable.get(node, b"")) for node, whole in data.items()}
            yield event, {picture(paths, left) for paths in _combinations(options)}


def _torn(whole, synced):
    safe = len(synced) if whole.startswith(synced) else 0
    return whole[: (safe + len(whole)) // 2]


def _combinations(options):
    # Every temporary file is taken to survive: nothing reads one, and all must be cleared.
    fixed = {
        node: {name: next(child for child in held if child is not None) for name, held in names.items() if any(held)}
        for node, names in options.items()
    }
    doubts = {
        (node, name): list(dict.fromkeys(held[::-1]))
        for node, names in options.items()
        for name, held in names.items()
        if len(held) > 1 and not _is_scratch(name)
    }
    if math.prod(map(len, doubts.values())) <= _MOST_COMBINATIONS:
        choices = [dict(zip(doubts, choice, strict=True)) for choice in itertools.product(*doubts.values())]
    else:
        # Only a removed sync leaves this much in doubt. Each name then departs alone from all-new and from all-old.
        ends = [{key: held[end] for key, held in doubts.items()} for end in (0, -1)]
        choices = [{**end, key: child} for end in ends for key, held in doubts.items() for child in held]
    for choice in choices:

        def entries(node, choice=choice):
            return [(name, choice.get((node, name), child)) for name, child in fixed[node].items()]

        yield _walk(entries, fixed)


def _walk(entries, folders, node=ROOT, above=""):
    for name, child in entries(node):
        if child is not None:
            yield above + name, child
            if child in folders:
                yield from _walk(entries, folders, child, f"{above}{name}/")


def _is_scratch(name):
    return name.endswith((".trainhooks-tmp", ".trainhooks.lock"))


def lay_out(root, paths):
    """Make real files of a picture."""
    root.mkdir(parents=True, exist_ok=True)
    for path, data in sorted(paths, key=lambda item: item[0]):
        (root / path).mkdir(exist_ok=True) if data is None else (root / path).write_bytes(data)
