"""A pass over a loader that Accelerate has prepared."""

import logging
from collections.abc import Iterator, Mapping
from typing import Any

from trainhooks.data import random_state
from trainhooks.data.passes import Pass
from trainhooks.data.resumable import WorkerStart

logger = logging.getLogger(__name__)


class PreparedPass(Pass):
    """A pass over a loader from `accelerator.prepare`, which loads each batch one step before it yields it."""

    _before_fetch: dict[str, Any] | None = None
    # What a resume found, for a save that comes before the next batch.
    _stored_before_fetch: Mapping[str, Any] = {}

    def caveats(self) -> Iterator[str]:
        yield from super().caveats()
        if isinstance(getattr(self.loader, "worker_init_fn", None), WorkerStart):
            logger.warning(
                "accelerator.prepare has replaced a ResumableLoader with an ordinary loader, which ignores its seed "
                "and cannot seek. Leave it out of prepare: it shards by itself."
            )

    def start(self) -> Iterator[Any]:
        return self._watched(super().start())

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        if self._before_fetch is not None:
            state["before_fetch"] = random_state.from_native(self._before_fetch)
        elif self._stored_before_fetch:
            state["before_fetch"] = self._stored_before_fetch
        return state

    def _seek(self, state: Mapping[str, Any]) -> Iterator[Any]:
        self._stored_before_fetch = state.get("before_fetch", {})
        return self._watched(super()._seek(state))

    def _skip(self, iterator: Iterator[Any], state: Mapping[str, Any]) -> int:
        found = self._replay.skip(iterator, self.batches - 1)
        # Taking the last finished batch loads the first new one, which must be augmented as it was.
        random_state.restore(state.get("before_fetch", {}))
        return found + self._replay.skip(iterator, 1)

    def _replay_may_differ(self) -> bool:
        return False  # Each batch was loaded a step earlier, under a random state that is not kept.

    def _watched(self, iterator: Iterator[Any]) -> Iterator[Any]:
        if self.workers:
            yield from iterator
            return
        self._before_fetch = random_state.capture_native()
        for batch in iterator:
            yield batch
            self._before_fetch = random_state.capture_native()
