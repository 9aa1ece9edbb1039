"""A run's side of a rollback: decide on one for a hook, and carry one out at the start."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace

from trainhooks.errors import TrainhooksError, UsageError
from trainhooks.folder import rollback
from trainhooks.folder.catalogue import Record
from trainhooks.folder.commit import SET_ASIDE_FOLDER
from trainhooks.folder.rollback import Decision
from trainhooks.formats.manifest import Origin
from trainhooks.hooks.requests import RollbackRequest
from trainhooks.journal.history import place_of
from trainhooks.journal.launches import LaunchLog, is_news
from trainhooks.ranks import Ranks
from trainhooks.run.position import LoopPosition
from trainhooks.saving.store import Store
from trainhooks.wording import plural

log = logging.getLogger(__name__)


def carry_out(store: Store, launches: Sequence[LaunchLog], ranks: Ranks) -> Decision | None:
    """Return the folder's decision, which is then done. A collective, for which only the leader needs ``launches``."""

    def on_leader() -> tuple[Decision | None, list[Record]]:
        decision = rollback.read(store.directory)
        if decision is None or decision.is_done:
            return decision, []
        if not is_news(decision, launches):
            # On an object store, a job that is still loading looks stopped from another machine.
            log.warning("The rollback to %s is dropped: a job has trained on since it was asked for.", decision.to)
            rollback.write(store.directory, dropped := replace(decision, skips=decision.skips_until_then, is_done=True))
            return dropped, []
        if decision.to is not None and decision.order not in map(rollback.order_of, store.records):
            raise UsageError(
                f"The run is to go back to {decision.to}, which is gone from {store.directory}. Nothing was changed. "
                "Put it back, or name another checkpoint with `trainhooks rollback`."
            )
        later, done = decision.later_ones(store.records), rollback.carry_out(store.directory, decision, store.records)
        moved = f" {', '.join(record.name for record in later)} went to {SET_ASIDE_FOLDER}/." if later else ""
        log.warning("Rolled back to %s (%s).%s", decision.to or "the start", decision.cause, moved)
        return done, later

    decision, gone = ranks.on_leader(on_leader)
    store.forget(gone)
    return decision


def decide(
    request: RollbackRequest, directory: str, origin: Origin, records: Sequence[Record], position: LoopPosition
) -> str:
    """Write down the way back from the step that has just ended, and say what it is. On the leader."""
    earlier, new = tuple(position.skipper.skips), position.skipper.skips_for_last_step(position.step)
    problem = f"{request.reason} at step {position.step}"
    if not new:
        raise TrainhooksError(f"{problem}. It had no batch from run.batches, so there is none to skip.")
    if (made := sum(skip.by_hook for skip in earlier)) >= request.limit:
        raise TrainhooksError(
            f"{problem}, and the run has used up its {plural(made, 'rollback')}. Nothing of this step was saved. Go "
            "further back with `trainhooks rollback`, lower the learning rate, or raise max_rollbacks."
        )
    step, epoch = min((skip.step, skip.epoch) for skip in new)
    finite = [record for record in records if record.manifest.finite and not record.is_inherited]
    target = next((record for record in reversed(finite) if place_of(record) <= (step, epoch)), None)
    if target is None and finite and epoch:
        raise TrainhooksError(
            f"{problem}. That step began before the oldest checkpoint, {finite[0].name}, so only the run's start is "
            "left to go back to. Skip batches by hand with `trainhooks rollback`, and keep more checkpoints."
        )
    name, skips = None if target is None else target.name, (*earlier, *new)
    decision = Decision(str(origin.run), origin.launch, name, rollback.order_of(target), problem, skips, earlier)
    rollback.write(directory, decision)
    return f"{problem}. Run it again: it goes back to {name or 'its start'}, and leaves out that step's batches."
