"""The trainer's counters, its log and its callbacks, as components of a run."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from accelerate.utils import broadcast_object_list, gather_object
from transformers.trainer_callback import ExportableState

from trainhooks.compat.transformers.state import read_counts, write_counts
from trainhooks.integrations.toolkit import watched

log = logging.getLogger(__name__)

# The other fields of TrainerState come from the arguments, so a new launch's values count.
CARRIED = (
    *("epoch", "global_step", "num_input_tokens_seen", "total_flos"),
    *("best_metric", "best_global_step", "best_model_checkpoint"),
)
_TIMES = ("_runtime", "_per_second", "_time")


@dataclass
class Place:
    """Where the trainer was at the last safe point, beyond what the run itself knows."""

    # A callback, and not max_steps, has ended the training.
    was_stopped: bool = False
    # The loader has given the epoch's last batch.
    pass_is_over: bool = False
    # on_epoch_end has run, and only the run's own epoch_end is left.
    epoch_is_over: bool = False
    # What state.epoch and state.global_step were as the epoch began.
    epoch_start: tuple[float, int] = (0, 0)
    # The batches of the next epoch that a checkpoint-N had finished.
    batches_to_skip: int = 0
    # The batches that rollbacks have left out of this epoch, and whether they have left out any so far.
    dropped: int = 0
    has_dropped: bool = False
    # The scores that epoch_end is still to get, and whether the trainer would have saved with them.
    unreported: dict[str, float] = field(default_factory=dict)
    wants_save: bool = False
    # The settings that decide which samples make up a step.
    batching: dict[str, int | None] | None = None
    evaluation_loaders: tuple[str, ...] = ()


class Counters:
    """What is the same on all ranks: ``trainer.state``, with the log, and the place within the epoch."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.place = Place()
        self.seconds = 0.0

    def state_dict(self) -> dict[str, Any]:
        state = self._trainer.state
        times = [{key: entry[key] for key in entry if str(key).endswith(_TIMES)} for entry in state.log_history]
        return {
            "state": {name: getattr(state, name) for name in CARRIED},
            "log_history": [
                {**entry, **dict.fromkeys(own)} for entry, own in zip(state.log_history, times, strict=True)
            ],
            "counts": read_counts(self._trainer),
            "place": asdict(self.place),
            "model_is_training": self._trainer.model.training,
            # check-resume does not compare what is under this key.
            "timings": {"seconds": self.seconds, "log_history": {n: own for n, own in enumerate(times) if own}},
        }

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        trainer, times = self._trainer, stored["timings"]["log_history"]
        vars(trainer.state).update(stored["state"])
        trainer.state.log_history[:] = [{**entry, **times.get(n, {})} for n, entry in enumerate(stored["log_history"])]
        write_counts(trainer, stored["counts"])
        self.place, self.seconds = Place(**stored["place"]), stored["timings"]["seconds"]
        # TRL's trainers tell a training log from an evaluation's by this flag.
        if trainer.model.training != stored["model_is_training"]:
            trainer.model.train(stored["model_is_training"])


class Callbacks:
    """The callbacks that have ``state_dict`` and ``load_state_dict``, or are an ``ExportableState``.

    Many make or reset their state in ``on_train_begin``, so what is loaded waits for ``start``, which follows that.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._waiting: dict[str, Any] | None = {}

    def start(self, *, resumed: bool) -> None:
        """A collective."""
        stored, self._waiting = self._waiting or {}, None
        if resumed and not all(gather_object([bool(stored)])):
            # A rank that the saved job did not have must stop early with the others, so it takes rank 0's state.
            [of_first_rank] = broadcast_object_list([stored])
            stored = stored or of_first_rank
        self.load_state_dict(stored)
        if resumed and self._trainer.is_world_process_zero():
            for name in self._stateful().keys() - stored.keys():
                log.warning("The checkpoint has no state for the callback %s, which starts afresh.", name)

    def take_exported(self, exported: Mapping[str, Any]) -> None:
        """Load the ``stateful_callbacks`` of a checkpoint-N."""
        for kind, states in exported.items():
            count = sum(type(callback).__name__ == kind for callback in self._trainer.callback_handler.callbacks)
            # For several callbacks of one class, the trainer appends their states at each save.
            for number, state in enumerate(states[-count:] if isinstance(states, list) else [states]):
                self._waiting = {**(self._waiting or {}), _name(kind, number): {"exported": state}}

    def state_dict(self) -> dict[str, Any]:
        if self._waiting is not None:
            return self._waiting
        return {
            name: {"state_dict": callback.state_dict()} if _is_stateful(callback) else {"exported": callback.state()}
            for name, callback in self._stateful().items()
        }

    def load_state_dict(self, stored: Mapping[str, Any]) -> None:
        if self._waiting is not None:
            self._waiting = dict(stored)
            return
        for name, callback in self._stateful().items():
            if "state_dict" in stored.get(name, {}):
                callback.load_state_dict(stored[name]["state_dict"])
            elif name in stored:
                _import_state(callback, stored[name]["exported"])

    def _stateful(self) -> dict[str, Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return _by_name(item for item in callbacks if _is_stateful(item) or isinstance(item, ExportableState))


def for_the_audit(trainer: Any) -> Any:
    """A component with no state of its own. It leads the audit to the user's subclass and other callbacks."""
    callbacks = [
        callback
        for callback in trainer.callback_handler.callbacks
        if not (_is_stateful(callback) or isinstance(callback, ExportableState))
        # The libraries' own callbacks hold only progress bars and connections to trackers.
        and not type(callback).__module__.startswith(("transformers.", "trl."))
    ]
    component = watched(callbacks)
    component.trainer = trainer
    return component


def _by_name(callbacks: Iterable[Any]) -> dict[str, Any]:
    found, seen = {}, Counter[str]()
    for callback in callbacks:
        kind = type(callback).__name__
        found[_name(kind, seen[kind])] = callback
        seen[kind] += 1
    return found


def _name(kind: str, number: int) -> str:
    return f"{kind} {number + 1}" if number else kind


def _is_stateful(callback: object) -> bool:
    return all(callable(getattr(callback, method, None)) for method in ("state_dict", "load_state_dict"))


def _import_state(callback: Any, state: Mapping[str, Any]) -> None:
    """In place, where the trainer would build a new callback: the user may still hold this one."""
    # The library's own callbacks never change their arguments, so a new launch's patience counts.
    arguments = {} if type(callback).__module__.startswith("transformers.") else state.get("args", {})
    is_usual = callback.from_state.__func__ is vars(ExportableState)["from_state"].__func__
    if is_usual and all(hasattr(callback, name) for name in arguments):
        for name, value in {**arguments, **state.get("attributes", {})}.items():
            setattr(callback, name, value)
    else:
        vars(callback).update(vars(callback.from_state({"args": {}, "attributes": {}, **state})))
