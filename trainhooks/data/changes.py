"""Keep track of the plain attributes that a job changes in its data pipeline, so that only those are stored."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from trainhooks.data import pipeline, values
from trainhooks.data.values import Reading

Readings = dict[str, Reading]

# The state of these libraries' loaders and samplers is restored in other ways.
_LOOKED_AFTER = ("accelerate", "torchdata", "trainhooks")


class Changes:
    """The attributes of the pipeline at one place in the user's loop, by path, such as `dataset.transform.calls`."""

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        # The fingerprint that each attribute had before the run's first pass.
        self.first: dict[str, str] = dict(state["first"]) if state else {}
        self.changed: set[str] = set(state["values"]) if state else set()
        self.latest: Readings = {}
        # Whether something too large to store has given way to something else, which may or may not matter.
        self.replaces_data: bool = state["replaces_data"] if state else False
        # Stored values that were only an earlier launch's settings, by their fingerprints. They are not written.
        self.outdated: dict[str, str | None] = {}
        self.parts: dict[str, Any] = {}
        self._left_out: Collection[str] = ()
        # The id and the length of each value when this launch first saw it. The values may be too large to keep.
        self._at_sight: dict[str, tuple[int, int | None]] = {}
        self._none_at_sight: set[str] = set()
        # The attributes that have been given another object since. An id alone would not do, as ids are used again.
        self._rebound: set[str] = set()

    def meet(self, parts: list[tuple[str, Any]], left_out: Collection[str]) -> set[str]:
        """Take the parts of a pass that is about to begin, and return the prefixes of those that are new objects."""
        before = self.parts
        self.parts = {prefix: part for prefix, part in parts if _is_watched(part)}
        self._left_out = left_out
        new = {prefix for prefix, part in self.parts.items() if before.get(prefix) is not part}
        for path, reading in self._read_all().items():
            if prefix_of(path, reading) in new:
                self._rebound.discard(path)
                self._at_sight[path] = (id(reading.value), reading.length)
                if reading.value is None:
                    self._none_at_sight.add(path)
                if path not in self.changed and (reading.fingerprint or path in self.first):
                    self.first.setdefault(path, reading.fingerprint or "")
        return new & before.keys()

    def read(self) -> Readings:
        """Return every attribute as it is now, and note which have changed."""
        self.latest = self._read_all()
        for path, reading in self.latest.items():
            if reading.fingerprint is not None and reading.fingerprint != self.first.get(path):
                self.changed.add(path)
            if id(reading.value) != self._at_sight.get(path, (None,))[0]:
                self._rebound.add(path)
                self.replaces_data |= self._was_replaced(path, reading)
        return self.latest

    def stored(self, readings: Readings) -> dict[str, Any]:
        """Return what to store of readings, which may be earlier ones."""
        caches: defaultdict[int, list[tuple[str, Reading]]] = defaultdict(list)
        for path, reading in readings.items():
            if reading.fingerprint is None and (path in self._rebound or reading.length != self._at_sight[path][1]):
                caches[id(reading.holder)].append((path, reading))
        return {
            "values": {
                path: values.to_stored(reading, in_place=path not in self._rebound)
                for path, reading in readings.items()
                if path in self.changed
                and reading.fingerprint is not None
                and not self._may_describe(path, reading, caches[id(reading.holder)])
            },
            "unset": [
                path for path, item in readings.items() if item.value is None and pipeline.is_stateful(item.holder)
            ],
        }

    def write(self, stored: Mapping[str, Any]) -> None:
        """Set the attributes that `stored` names. A part that this launch does not have is passed over."""
        for path, value in stored.get("values", {}).items():
            if (holder := self.holder_of(path)) is not None and value["fingerprint"] != self.outdated.get(path):
                values.write(holder, path.rpartition(".")[2], value)
        # Some objects keep what `load_state_dict` gave them, and would go back to it in every later pass.
        for path in self._none_at_sight.intersection(stored.get("unset", ())):
            if (holder := self.holder_of(path)) is not None:
                vars(holder)[path.rpartition(".")[2]] = None

    def undo(self, readings: Readings) -> None:
        """Go back to readings of this launch."""
        for path, reading in readings.items():
            if reading.fingerprint is not None:
                values.write(
                    reading.holder, reading.name, values.to_stored(reading, in_place=path not in self._rebound)
                )

    def holder_of(self, path: str) -> object:
        return self.parts.get(path[: path.rfind(".") + 1])

    def _read_all(self) -> Readings:
        return {
            prefix + name: values.read(part, name, value)
            for prefix, part in self.parts.items()
            for name, value in list(pipeline.attributes(part).items())
            if not _is_managed(part, name)
            # A generator that came into being during the run must be made again, which only a stored value can do.
            and (prefix + name not in self._left_out or prefix + name in self.changed)
        }

    def _was_replaced(self, path: str, reading: Reading) -> bool:
        was_there = path in self._at_sight and path not in self._none_at_sight and path not in self.first
        return was_there and reading.fingerprint is None and path in self._rebound

    def _may_describe(self, path: str, reading: Reading, caches: list[tuple[str, Reading]]) -> bool:
        """Tell whether a value may be a note about a cache or a handle, such as the number of the shard in memory.

        The cache is not stored, so the note would be false after a restart. Generators and counters are no such notes.
        """
        if not caches or reading.fingerprint == "generator":
            return False
        if type(reading.value) not in (int, float):
            return True
        began_as_a_mark = self.first.get(path) in (None, *_MARKS)
        is_a_count_of_items = any(reading.value and reading.value == cache.length for _, cache in caches)
        swaps_shards = hasattr(type(reading.holder), "__getitem__") and any(
            self._was_replaced(*item) for item in caches
        )
        return began_as_a_mark or is_a_count_of_items or swaps_shards


def prefix_of(path: str, reading: Reading) -> str:
    return path.removesuffix(reading.name)


def differing(before: Readings, now: Readings) -> set[str]:
    return {path for path in before.keys() & now.keys() if before[path].fingerprint != now[path].fingerprint}


def _is_watched(part: object) -> bool:
    if not hasattr(part, "__dict__") or type(part) is DataLoader:
        return False
    return pipeline.package_of(part) not in _LOOKED_AFTER or isinstance(part, DistributedSampler)


def _is_managed(part: object, name: str) -> bool:
    if isinstance(part, DataLoader):
        return name.startswith("_")
    return isinstance(part, DistributedSampler) and name == "epoch"


# The fingerprints of the values that stand for "nothing yet".
_MARKS = [values.read(None, "", mark).fingerprint for mark in (None, -1)]
