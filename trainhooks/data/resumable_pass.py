"""A pass that leaves the seeking to a ResumableLoader."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import islice
from typing import Any

from trainhooks.data import carried, changes, pipeline
from trainhooks.data.passes import Pass


class ResumablePass(Pass):
    """A pass over a ResumableLoader."""

    method = "resumable"
    seeks_unchecked = True

    def caveats(self) -> Iterator[str]:
        return iter(())

    def make_lasting(self) -> None:
        self.is_lasting = True

    @contextmanager
    def at_epoch(self, epoch: int) -> Iterator[None]:
        self.loader.set_epoch(epoch)
        yield

    def start(self) -> Iterator[Any]:
        self._start = {"random": {}, "sources": carried.read(self.sources)}
        self._attributes_at_start = self.changes.latest
        return iter(self.iterable)

    def watch(self, iterator: Iterator[Any]) -> Iterator[Any]:
        return iterator

    def catch_up(
        self, iterator: Iterator[Any], sources: Mapping[str, Any], attributes: Mapping[str, Any]
    ) -> Iterator[Any]:
        # The loader runs its sampler again from the epoch's start when it is asked for a batch.
        later = {
            path: value
            for path, value in attributes.get("values", {}).items()
            if path.startswith(pipeline.SAMPLER_LINKS)
        }
        now = {path: value for path, value in attributes.get("values", {}).items() if path not in later}
        samplers = {path: source for path, source in self.sources.items() if path.startswith(pipeline.SAMPLER_LINKS)}
        carried.write(self.sources, {path: value for path, value in sources.items() if path not in samplers})
        self.changes.write({"values": now})
        return self._with_sampler_caught_up(iterator, later)

    def _with_sampler_caught_up(self, iterator: Iterator[Any], values: Mapping[str, Any]) -> Iterator[Any]:
        """Once the sampler has run, set those of its attributes that running it does not change."""
        first = list(islice(iterator, 1))
        rerun = changes.differing(self._attributes_at_start, self.changes.read())
        self.changes.write({"values": {path: value for path, value in values.items() if path not in rerun}})
        yield from first
        del first
        yield from iterator

    def resume_resharded(self, state: Mapping[str, Any]) -> Iterator[Any]:
        # With shard=False the user cuts the shards, and rank 0's position says nothing about the new ones.
        if state["method"] == self.method and (self.loader.shard or self._sampler is not None):
            return self.resume(state)
        return super().resume_resharded(state)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), "position": self.loader.state_dict()}

    def _find_sources(self) -> dict[str, carried.Source]:
        seed = carried.attribute(self.loader, "seed", automatic=self.loader.seed_is_automatic)
        return {**carried.generators(self.parts), "seed": seed}

    def _seek(self, state: Mapping[str, Any]) -> Iterator[Any]:
        self.loader.load_state_dict(state["position"])
        return iter(self.iterable)
