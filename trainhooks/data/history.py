"""Carry a loader's generators and counters over a restart, unless the user's own code sets them."""

from collections.abc import Mapping
from typing import Any

from trainhooks.data.carried import Source, fingerprint, read, write


class LoaderHistory:
    """What is known of the loader at one place in the user's loop.

    After a restart the loader is first seen when its pass begins, by which time the user may have seeded it for this
    epoch. So a source is only set if it looks untouched: it has the value that it had before the run's first pass,
    and no later pass ever began with that value or with a new object.
    """

    def __init__(self, state: Mapping[str, Any] | None = None) -> None:
        self.passes: int = state["passes"] if state else 0
        self.sources: dict[str, Source] = {}
        self._first: dict[str, str] = dict(state["first"]) if state else {}
        self._renewed: set[str] = set(state["renewed"]) if state else set()
        self._saved: dict[str, Any] | None = dict(state["values"]) if state else None

    def begin_pass(self, sources: dict[str, Source], in_use: set[int]) -> None:
        """Note a new pass. `in_use` holds the ids of the holders that an earlier pass has brought up to date."""
        for name, source in sources.items():
            now = fingerprint(source.get())
            if name not in self._first:
                self._first[name] = now
            elif self._saved is not None:
                untouched = source.automatic or now == self._first[name]
                if untouched and name not in self._renewed and id(source.holder) not in in_use:
                    write({name: source}, self._saved)
            elif name in self.sources:
                replaced = source.holder is not self.sources[name].holder
                if replaced or (now == self._first[name] and not source.automatic):
                    self._renewed.add(name)
        self.sources, self._saved = sources, None
        self.passes += 1

    def rejoin(self, sources: dict[str, Source]) -> None:
        """Set every source as it was at the save, for a pass that had begun by then."""
        write(sources, self._saved or {})
        self.sources, self._saved = sources, None

    def state_dict(self) -> dict[str, Any]:
        return {
            "passes": self.passes,
            "first": dict(self._first),
            "renewed": sorted(self._renewed),
            "values": read(self.sources) if self._saved is None else self._saved,
        }
