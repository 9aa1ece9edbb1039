"""``override``: which of this launch's settings take the place of the stored ones, and a warning for the rest.

Schedulers and jobs change an optimizer's settings as they go, so only what launches were built with is compared. A
setting is taken when it differs from the one in force, or when ``override`` has only now begun to name it. Both are
in every checkpoint, so the next launch of the same command takes nothing.
"""

from __future__ import annotations

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from trainhooks.compat import schedulers
from trainhooks.errors import MismatchError, UsageError
from trainhooks.formats import plain
from trainhooks.formats.trainer_state import StoredState
from trainhooks.state.live import LiveState, label, scope_of
from trainhooks.state.settings import groups, schedules
from trainhooks.state.settings.groups import Group
from trainhooks.state.settings.record import Record, groups_of, schedulers_of, state_of
from trainhooks.state.settings.replay import replay

SCHEDULE = "lr_scheduler"
_MAX_NAMED = 6


class Settings:
    """Made before anything is loaded. ``in_force`` is what checkpoints record."""

    def __init__(self, live: LiveState, override: Sequence[str]) -> None:
        self.built = self.in_force = Record.of(live, sorted(set(override)))
        keys = {key for found in self.built.groups.values() for group in found for key in group}
        known = sorted({SCHEDULE, *keys} - {f"initial_{key}" for key in keys})
        if unknown := [key for key in override if key not in known]:
            guess = {"learning_rate": "lr", "scheduler": SCHEDULE}.get(unknown[0], unknown[0])
            meant = "".join(f" Did you mean {key!r}?" for key in difflib.get_close_matches(guess, known, 1))
            raise UsageError(f"override names {unknown[0]!r}, and this run's settings are {', '.join(known)}.{meant}")


class Steering:
    """One load. ``to_load`` is what the restore is to put into the objects, and ``finish`` follows that."""

    def __init__(self, live: LiveState, settings: Settings, stored: StoredState) -> None:
        self._live, self._settings, self._stored = live, settings, stored
        self._new, self._old = settings.built, settings.built.earlier(stored)
        self._named = set(self._new.override)
        self._newly_named = self._named - set(self._old.override)
        self._result, self._caveats, self.taken = self._new.copy(), list[str](), list[str]()
        # Each setting that differs and stays as it was, with the word that would have it taken.
        self._ignored: dict[str, str] = {}
        self._changes = {name: self._schedule_changes(name) for name in self._new.schedulers}
        is_other = any(self._changes.values()) or self._new.schedulers.keys() != stored.lr_scheduler.keys()
        self._takes_schedule = SCHEDULE in self._named and (is_other or SCHEDULE in self._newly_named)
        self.to_load = stored
        if self._takes_schedule:
            kinds = {name: kind for name, kind in stored.kinds.items() if not name.startswith(SCHEDULE)}
            self.to_load = replace(stored, lr_scheduler=self._new.copy().schedulers, kinds=kinds)

    def finish(self) -> list[str]:
        """Change the restored objects, and return the caveats."""
        for name, changes in self._changes.items():
            if self._takes_schedule:
                self.taken += changes or [label(SCHEDULE, name)]
                self._carry_position(name)
            elif changes:
                self._ignored |= dict.fromkeys(changes, SCHEDULE)
                self._result.schedulers[name] = self._old.schedulers[name]
        if SCHEDULE in self._named and not (self._new.schedulers or self._stored.lr_scheduler):
            self._caveats.append(f"override names {SCHEDULE!r}, and the run was given none")
        for name in self._live.optimizers:
            self._steer(name)
        self._settings.in_force = self._result
        self.taken = list(dict.fromkeys(self.taken))
        return [*self._caveats, *([self._warning()] if self._ignored else [])]

    def _schedule_changes(self, name: str) -> list[str]:
        if name not in self._old.schedulers:
            return []
        old, new, who = self._old, self._new, label(SCHEDULE, name)
        changes = list(schedules.differences(old.schedulers[name], new.schedulers[name]))
        changes += schedules.differences(old.unstored.get(name, new.unstored[name]), new.unstored[name])
        return [f"{who} {change}" for change in changes]

    def _steer(self, name: str) -> None:
        held, built = groups_of(self._live, name), self._new.groups[name]
        # An optimizer that was not restored is as it was built.
        before = self._old.groups.get(name, []) if name in self._stored.optimizer else []
        before = [*before[: len(built)], *built[len(before) :]]
        own = schedulers_of(self._live, name)
        keeps_schedule = not self._takes_schedule and any(self._changes[key] for key in own)
        # These set the rate themselves, whatever the optimizer was given.
        sets_rate = any("max_lr" in group for group in built) or any(hasattr(item, "max_lrs") for item in own.values())
        starts, must_replay, taken_before = list[Group](), self._takes_schedule, len(self.taken)
        for index, (group, old, new) in enumerate(zip(held, before, built, strict=False)):
            who = label("optimizer", name) + (f" group {index}" if len(built) > 1 else "")
            values, taken = self._choose(who, old, new, takes_rate=sets_rate and self._takes_schedule)
            is_as_before = keeps_schedule or not (self._takes_schedule or taken)
            starts.append(start := groups.rebased(old if is_as_before else new, values))
            must_replay |= not groups.scheduled(start).isdisjoint(taken)
            now = groups.recorded(group)
            if self._takes_schedule and groups.scheduled(old) != groups.scheduled(start):
                # Another kind of scheduler, or none, finds the group as it was built.
                for key in groups.scheduled(old) - start.keys():
                    group.pop(key, None)
                wanted = {key: start[key] for key in (groups.scheduled(old) | groups.scheduled(start)) & start.keys()}
            else:
                wanted = groups.rebased(now, {key: values[key] for key in taken})
            for key in [key for key in wanted if key not in now or now[key] != wanted[key]]:
                groups.assign(group, key, wanted[key])
        self._result.groups[name] = starts
        if len(held) > len(built) and len(self.taken) > taken_before:
            self._caveats.append(
                f"override leaves the groups that the job added to {label('optimizer', name)} as they were"
            )
        if must_replay:
            self._replay(name, own, held, starts)

    def _choose(self, who: str, old: Group, new: Group, *, takes_rate: bool) -> tuple[Group, list[str]]:
        """The base value of each setting from now on, and the keys whose value is taken from this launch."""
        values, was, taken = groups.bases(new), groups.bases(old), []
        for key, value in values.items():
            word = "lr" if key in groups.RATE_LIMITS else SCHEDULE if key in groups.OF_THE_SCHEDULE else key
            is_named = bool({key, word} & self._named) or (takes_rate and word == "lr")
            differs = any(schedules.differences(was.get(key, value), value))
            change = f"{who} {key}" + (f": {was[key]!r} -> {value!r}" if differs else "")
            if is_named and (differs or (key in self._newly_named and key not in groups.scheduled(new))):
                taken.append(key)
                self.taken.append(change)
            elif differs:
                self._ignored[change], values[key] = word, was[key]
        return values, taken

    def _replay(self, name: str, own: Mapping[str, Any], held: Sequence[dict[str, Any]], starts: list[Group]) -> None:
        """Leave the groups and their schedulers as a run that always had these settings would have them."""
        steppers = []
        for key, scheduler in own.items():
            start = self._result.schedulers[key] = schedules.rebased(self._result.schedulers[key], starts)
            step, first = schedulers.stepper(scheduler), schedulers.position(start)
            if step is None or first is None:
                self._load(key, schedules.rebased(state_of(self._live, key), list(map(groups.recorded, held))))
                continue
            self._load(key, start)
            steppers.append((step, (self._position(key) or first) - first))
        if not steppers:
            return
        if len(held) > len(starts):
            raise MismatchError(
                f"override cannot move the schedule of {label('optimizer', name)}, which has gained groups since it "
                "was built: nothing records when. Build it with all of its groups."
            )
        if len(steppers) < len(own):
            self._caveats.append("override has set the rate anew, without what a scheduler had done to it by a metric")
        for group, start in zip(held, starts, strict=True):
            for key in groups.scheduled(start):
                groups.assign(group, key, start[key])
        try:
            replay(steppers, self._stored.progress)
        except Exception as error:
            raise MismatchError(f"This launch's schedule does not reach the stored position: {error!r}") from error

    def _carry_position(self, name: str) -> None:
        """All that a scheduler which cannot be replayed gets: its progress, under its new settings."""
        old, new, position = self._old, self._new, self._position(name)
        kinds = (record.unstored.get(name, new.unstored[name])["kind"] for record in (old, new))
        if name in old.schedulers and name in self._stored.lr_scheduler and len(set(kinds)) == 1:
            if (
                schedulers.stepper(schedulers.inner(self._live.schedulers[name])) is None
                or position is None
                or not self._is_owned(name)
            ):
                self._load(
                    name, schedules.merged(self._stored.lr_scheduler[name], old.schedulers[name], new.schedulers[name])
                )
        elif position is None:
            self._caveats.append(
                f"the checkpoint has no position for {label(SCHEDULE, name)}, which starts from its first step"
            )
        else:
            self._load(name, schedulers.with_position(new.schedulers[name], position))

    def _is_owned(self, name: str) -> bool:
        return any(name in schedulers_of(self._live, optimizer) for optimizer in self._live.optimizers)

    def _position(self, name: str) -> int | None:
        """That of the stored scheduler of this name, or of the only one that this launch lacks."""
        stored, new = self._stored.lr_scheduler, self._new.schedulers
        gone = [key for key in stored if key not in new]
        is_renamed = name not in stored and len(gone) == 1 and len(stored) == len(new)
        return schedulers.position(stored.get(gone[0] if is_renamed else name))

    def _load(self, name: str, state: Any) -> None:
        if audit := self._live.run.audit:
            audit.forget([label(SCHEDULE, name)])
        self._live.schedulers[name].load_state_dict(
            plain.decode(plain.map_tensors(state, torch.clone), scope_of(self._live))
        )

    def _warning(self) -> str:
        changes, words = list(self._ignored), tuple(dict.fromkeys([*self._new.override, *self._ignored.values()]))
        if len(changes) > _MAX_NAMED:
            changes[_MAX_NAMED:] = [f"and {len(changes) - _MAX_NAMED} more"]
        # Functions are not stored, so there is no old one to keep.
        but = (
            ", except for a schedule's function, which cannot be stored and so is the new one"
            if any(" function" in item for item in changes)
            else ""
        )
        return (
            f"this launch was built with other settings ({', '.join(changes)}), and the run keeps its own{but}. "
            f"To change them, add LoadCheckpointHook(override={words!r}) to your other hooks"
        )
