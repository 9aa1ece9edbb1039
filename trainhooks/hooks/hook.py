"""``Hook``: the stages of a run."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from trainhooks.folder.catalogue import Checkpoint
    from trainhooks.hooks.context import HookContext


class Hook:
    """Override the stages that you need. Hooks run on the training thread of every rank.

    After a stop that saved, no epoch, step or batch stage runs a second time. After a kill, those since the last
    checkpoint do, starting from the state that it stored.
    """

    priority: int = 50
    """Lower runs first, and ties run in the order given. The built-in hooks have 90."""
    name: str | None = None
    """The name that its state is stored under, if ``hooks`` is a list. The default is the class's name."""

    def before_run(self, context: HookContext) -> None:
        """At every launch, before anything is loaded."""

    def after_load(self, context: HookContext) -> None:
        """After a checkpoint was loaded at the launch."""

    def before_epoch(self, context: HookContext) -> None:
        """As an epoch begins."""

    def before_step(self, context: HookContext) -> None:
        """Before the first batch of an optimizer step."""

    def before_batch(self, context: HookContext, batch: Any) -> None:
        """Before ``run.batches`` hands out each batch."""

    def after_step(self, context: HookContext) -> None:
        """In ``run.step_end``, before any save."""

    def after_epoch(self, context: HookContext) -> None:
        """In ``run.epoch_end``, before any save."""

    def after_save(self, context: HookContext, checkpoint: Checkpoint) -> None:
        """At the first safe point after a save has been committed. Which one that is varies from launch to launch."""

    def after_run(self, context: HookContext) -> None:
        """As the block ends without an error or a preemption, before any last save."""

    def close(self) -> None:
        """Last of all, however the block ends: put back what ``before_run`` changed."""

    def state_dict(self) -> Mapping[str, Any]:
        """State to keep over a restart. The leader's is stored, and every rank gets it back."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what ``state_dict`` gave."""
