"""Leave out the batches that rollbacks have marked, and know which batches the last step had."""

from __future__ import annotations

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from trainhooks.data.cursor import PassName
from trainhooks.folder.rollback import Skip

log = logging.getLogger(__name__)


class Skipper:
    """Counts are since the end of the last step."""

    def __init__(self) -> None:
        self.skips: Sequence[Skip] = ()
        # For each pass, the epoch of its first batch and the number of its batches. A step may span an epoch's end.
        self._handed: dict[PassName, list[int]] = {}
        self._last_step: dict[PassName, list[int]] = {}
        self._dropped: dict[PassName, int] = {}
        # The passes that fed the last step, and those that have given batches to no step, as a validation does.
        self._training: Sequence[PassName] = ()
        self._idle: list[PassName] = []

    @property
    def is_skipping(self) -> bool:
        """Whether a rollback by hand has left out every training batch since the last step."""
        by_hand = any(skip.loader is None for skip in self.skips[-1:])
        return by_hand and bool(self._dropped) and self._handed.keys().isdisjoint(self._dropped)

    def drops(self, name: PassName, step: int, epoch: int) -> bool:
        """Whether the batch that this pass has just given is left out."""
        if self.skips and self._is_due(name, step, epoch):
            self._dropped[name] = self._dropped.get(name, 0) + 1
            return True
        # Put back last, so that the latest pass is known.
        self._handed[name] = counts = self._handed.pop(name, None) or [epoch, 0]
        counts[1] += 1
        return False

    def end_step(self, open_names: Collection[PassName], step: int, epoch: int) -> None:
        handed = self._handed
        if self.skips and (wanted := sum(skip.count for skip in self._at(step, epoch))) > sum(self._dropped.values()):
            log.warning(
                "A rollback was to leave out %d batches after step %d, and only %d were. The loop's data has changed.",
                *(wanted, step, sum(self._dropped.values())),
            )
        if handed and list(handed) != self._training:
            self._training = [name for name in handed if name in open_names] or list(handed)[-1:]
            self._idle = [name for name in dict.fromkeys([*self._idle, *handed]) if name not in self._training]
        self._last_step, self._handed, self._dropped = handed, {}, {}

    def to_come(self, step: int) -> int:
        return sum(skip.count for skip in self.skips if skip.step >= step) - sum(self._dropped.values())

    def skips_for_last_step(self, step: int) -> list[Skip]:
        fed = {name: self._last_step[name] for name in self._training if name in self._last_step}
        return [
            Skip(step - 1, epoch, count, _text(name), by_hook=not number)
            for number, (name, (epoch, count)) in enumerate(fed.items())
        ]

    def state_dict(self) -> dict[str, Any]:
        return {
            "handed": [[*name, *counts] for name, counts in self._handed.items()],
            "dropped": [[*name, count] for name, count in self._dropped.items()],
            "training": [list(name) for name in self._training],
            "idle": [list(name) for name in self._idle],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Format 1 has none of this."""
        self._handed = {PassName(*item[:2]): list(item[2:]) for item in state.get("handed", ())}
        self._dropped = {PassName(*item[:2]): item[2] for item in state.get("dropped", ())}
        self._training = [PassName(*name) for name in state.get("training", ())]
        self._idle = [PassName(*name) for name in state.get("idle", ())]

    def _at(self, step: int, epoch: int) -> list[Skip]:
        return [skip for skip in self.skips if skip.step == step and skip.epoch <= epoch]

    def _is_due(self, name: PassName, step: int, epoch: int) -> bool:
        if not (skips := self._at(step, epoch)):
            return False
        is_alike = not self._training or any(name.kind == other.kind for other in self._training)
        trains = is_alike and name not in self._idle
        due = sum(skip.count for skip in skips if (trains if skip.loader is None else skip.loader == _text(name)))
        return sum(count for other, count in self._dropped.items() if other.kind == name.kind) < due


def _text(name: PassName) -> str:
    return f"{name.place}: {name.kind}"
