"""Carry a loader's generators and counters over a restart, unless the user's own code sets them."""

from collections.abc import Mapping
from typing import Any

from trainhooks.data.attribute_history import AttributeHistory, Finding
from trainhooks.data.carried import Source, fingerprint, read


class LoaderHistory:
    """What is known of the loader at one place in the user's loop.

    After a restart the loader is first seen when its pass begins, by which time the user may have seeded it for this
    epoch. So a source is only set if it looks untouched: it has the value that it had before the run's first pass,
    and no later pass ever began with that value or with a new object.
    """

    def __init__(self, state: Mapping[str, Any] | None, found: Finding) -> None:
        self.attributes = AttributeHistory(state.get("attributes") if state else None, found)
        self.passes: int = state["passes"] if state else 0
        self.sources: dict[str, Source] = {}
        self._first: dict[str, str] = dict(state["first"]) if state else {}
        self._renewed: set[str] = set(state["renewed"]) if state else set()
        self._saved: dict[str, Any] | None = dict(state["values"]) if state else None

    def begin_pass(self, sources: dict[str, Source], in_use: set[int]) -> dict[str, Any]:
        """Note a new pass, and return the values that were restored for it.

        `in_use` holds the ids of the holders that an earlier pass has brought up to date.
        """
        restored = {}
        for name, source in sources.items():
            now = fingerprint(source.get())
            if name not in self._first:
                self._first[name] = now
            elif self._saved is not None:
                untouched = (source.automatic or now == self._first[name]) and name not in self._renewed
                if untouched and id(source.holder) not in in_use and name in self._saved:
                    restored[name] = self._saved[name]
                    source.set(restored[name])
            elif name in self.sources:
                replaced = source.holder is not self.sources[name].holder
                if replaced or (now == self._first[name] and not source.automatic):
                    self._renewed.add(name)
        self.sources, self._saved = sources, None
        self.passes += 1
        return restored

    def rejoin(self, sources: dict[str, Source]) -> Mapping[str, Any]:
        """Meet a pass that had begun by the save. Return the sources' values of that time, for the caller to write."""
        saved, self.sources, self._saved = self._saved, sources, None
        return saved or {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "passes": self.passes,
            "first": dict(self._first),
            "renewed": sorted(self._renewed),
            "values": read(self.sources) if self._saved is None else self._saved,
            "attributes": self.attributes.state_dict(),
        }
