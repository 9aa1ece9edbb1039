"""Carry a pipeline's changed attributes over a restart, and report the changes that cannot be carried."""

import io
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from trainhooks.data import pipeline, values
from trainhooks.data.changes import Changes, Readings, differing, prefix_of

Finding = Callable[[str, str], None]

_BY_EPOCH = "Compute it from the epoch's number, in every epoch"
_REORDERED = "is changed in place, so each epoch depends on the one before. Shuffle a fresh copy, or indices"
_ITERATOR = "is an iterator, whose position cannot be stored. Keep a number instead, or make it anew in `__iter__`"
_SWAPPED = f"had been replaced when the checkpoint was saved, and is the original again. {_BY_EPOCH}"
_ACCUMULATES = f"seems to be computed from its last value before the pass, ahead of its being restored. {_BY_EPOCH}"
_MISJUDGED = (
    "began the first pass after the resume with a wrong value: after one epoch it was not yet known whether the loop "
    "resets it. Reset it in `__iter__`, or after the batches"
)


class AttributeHistory:
    """What is known of the attributes of the pipeline at one place in the user's loop.

    After a restart the pipeline is first seen when its pass begins, so the user's code at the top of the epoch has
    run already. An attribute is therefore only restored if it looks untouched, and if that code was never seen to
    reset it.
    """

    def __init__(self, state: Mapping[str, Any] | None, found: Finding) -> None:
        self.changes = Changes(state)
        self._found = found
        self._saved = state
        self._reset_by_user: set[str] = set(state["reset_by_user"]) if state else set()
        self._always_set: set[str] = set(state["always_set"]) if state else set()
        self._changed_by_pass: set[str] = set(state["changed_by_pass"]) if state else set()
        self._first_kinds: dict[str, str] = dict(state["first_kinds"]) if state else {}
        self._swapped: set[str] = set(state["swapped"]) if state else set()
        # After a restart at the end of the first pass: whether each attribute was restored, until that can be judged.
        self._guesses: dict[str, bool] = dict(state["guesses"]) if state else {}
        # What differed when a launch began its first pass: a new setting, or one that the loop sets in that epoch.
        self._at_launch: dict[str, str | None] = dict(state["at_launch"]) if state else {}
        self._before_guesses: Readings = {}
        self._at_start: Readings = {}
        self._probes: dict[str, tuple[Any, int, list[Any]]] = {}

    @property
    def has_guessed(self) -> bool:
        """Whether the present pass began with attributes that were restored on a guess."""
        return bool(self._before_guesses)

    def meet(self, parts: list[tuple[str, Any]], left_out: Collection[str], passes: int) -> None:
        """Look at the pipeline as the user's code has left it for a new pass. `passes` counts the earlier ones."""
        before = self.changes.latest
        new_parts = self.changes.meet(parts, left_out)
        now = self.changes.read()
        self._compare_kinds(parts, resumed=self._saved is not None)
        if self._saved is None and passes:
            self._learn(before, now, new_parts, passes)

    def begin_pass(self, passes: int, in_use: set[int]) -> None:
        """Follows `meet`. `in_use` holds the ids of the parts that an earlier pass has brought up to date."""
        saved, self._saved, self._before_guesses = self._saved, None, {}
        if saved is not None:
            now = self.changes.latest
            self._at_launch |= {path: now[path].fingerprint for path in self.changes.changed - saved["values"].keys()}
            self._restore_untouched(saved, now, passes, in_use)
            self.changes.read()
        self._watch(self.changes.latest)

    def rejoin(self, parts: list[tuple[str, Any]], left_out: Collection[str]) -> Mapping[str, Any]:
        """Meet a pass that had begun by the save. Return the attributes of that time, for the caller to write."""
        saved, self._saved = self._saved, None
        # The loop has come here as it did before, so what differs and was never changed is a new setting.
        self.changes.first = {path: first for path, first in self.changes.first.items() if path in self.changes.changed}
        self.changes.meet(parts, left_out)
        self._compare_kinds(parts, resumed=True)
        now = self.changes.read()
        self.changes.outdated = {
            path: fingerprint
            for path, fingerprint in self._at_launch.items()
            if path in now and now[path].fingerprint != self.changes.first.get(path)
        }
        self._watch(now)
        return saved or {}

    def end_pass(self) -> None:
        self._changed_by_pass |= differing(self._at_start, self.changes.read())

    def look_for_lost_state(self, *, workers: bool) -> None:
        self._look_for_overwritten()
        for path, start in self._at_start.items():
            # Workers use copies of the data set, which are made anew for each pass.
            is_used = not workers or path.startswith(pipeline.SAMPLER_LINKS)
            if is_used and _is_lasting_iterator(start):
                self._found(path, _ITERATOR)

    def take_back_guesses(self) -> None:
        readings, self._before_guesses, self._guesses = self._before_guesses, {}, {}
        self.changes.undo(readings)
        self._reset_by_user |= readings.keys()
        self._watch(self.changes.read())

    def state_dict(self) -> dict[str, Any]:
        if self._saved is not None:
            return dict(self._saved)
        return {
            **self.changes.stored(self.changes.read()),
            "first": dict(self.changes.first),
            "replaces_data": self.changes.replaces_data,
            "reset_by_user": sorted(self._reset_by_user),
            "always_set": sorted(self._always_set),
            "changed_by_pass": sorted(self._changed_by_pass),
            "first_kinds": dict(self._first_kinds),
            "swapped": sorted(self._swapped),
            "at_launch": dict(self._at_launch),
            "guesses": dict(self._guesses),
        }

    def _restore_untouched(self, saved: Mapping[str, Any], now: Readings, passes: int, in_use: set[int]) -> None:
        chosen = {}
        for path, stored in saved["values"].items():
            live, first = now.get(path), self.changes.first.get(path)
            is_untouched = (live.fingerprint if live else None) == first != stored["fingerprint"]
            if not is_untouched or path in self._reset_by_user or id(self.changes.holder_of(path)) in in_use:
                continue
            if path in self._always_set and (passes > 2 or type(stored["value"]) is int):
                self._found(path, _ACCUMULATES)
            if live and (passes == 1 or path in self._guesses):
                # A switch that the loop threw after the pass, as for a validation, is usually thrown back before it.
                is_a_switch = path not in self._changed_by_pass and type(live.value) in (bool, str)
                self._guesses[path] = not is_a_switch
                if is_a_switch:
                    continue
                self._before_guesses[path] = live
            chosen[path] = stored
        self.changes.write({"values": chosen, "unset": saved["unset"]})

    def _learn(self, before: Readings, now: Readings, new_parts: set[str], passes: int) -> None:
        """See what the user's code has done since the last pass, or since the end of the last epoch."""
        set_by_user = differing(before, now)
        self._always_set = set_by_user if passes == 1 else self._always_set & set_by_user
        for path, reading in now.items():
            is_back = path in set_by_user and reading.fingerprint == self.changes.first.get(path)
            if is_back or prefix_of(path, reading) in new_parts:
                self._reset_by_user.add(path)
            if path in set_by_user and values.was_reordered(before[path], reading):
                self._found(path, _REORDERED)
        self._reset_by_user |= {path for path in self.changes.changed if path[: path.rfind(".") + 1] in new_parts}
        for path, restored in self._guesses.items():
            if restored == (path in self._reset_by_user):
                self._found(path, _MISJUDGED)
        self._guesses = {}
        self._look_for_overwritten()

    def _compare_kinds(self, parts: list[tuple[str, Any]], *, resumed: bool) -> None:
        kinds = {
            prefix.removesuffix("."): getattr(part, "__qualname__", type(part).__name__)
            for prefix, part in parts
            if callable(part)
        }
        self._first_kinds = self._first_kinds or kinds
        swapped = {path for path, kind in self._first_kinds.items() if kinds.get(path) != kind}
        if resumed:
            for path in sorted(self._swapped - swapped)[:1]:
                self._found(path, _SWAPPED)
        self._swapped = swapped

    def _watch(self, now: Readings) -> None:
        self._at_start = now
        self._probes = {
            path: (reading.value, len(reading.value), probe)
            for path, reading in now.items()
            if reading.fingerprint is None and _serves_data(reading.holder) and (probe := values.probe(reading.value))
        }

    def _look_for_overwritten(self) -> None:
        for path, (value, length, probe) in self._probes.items():
            live = self.changes.latest.get(path)
            if live and live.value is value and len(value) == length and values.was_overwritten(value, probe):
                self._found(path, _REORDERED)


def _serves_data(holder: object) -> bool:
    """Tell a data set or a sampler from, say, a collator with a scratch buffer. One with a state looks after itself."""
    return (hasattr(type(holder), "__getitem__") or hasattr(type(holder), "__iter__")) and not pipeline.is_stateful(
        holder
    )


def _is_lasting_iterator(start: values.Reading) -> bool:
    value, holder = start.value, start.holder
    if not isinstance(value, Iterator) or isinstance(value, io.IOBase) or hasattr(value, "read"):
        return False
    if isinstance(holder, Iterator) or pipeline.is_stateful(holder):
        return False
    # An iterator with attributes of its own is a part like any other, and those attributes are stored.
    is_opaque = not pipeline.attributes(value) or pipeline.is_loader_iterator(value)
    return is_opaque and pipeline.attributes(holder).get(start.name) is value
