"""The hook by which ``trainhooks check-resume`` watches and stops an unmodified script.

The command imports this module for the plan and the records, so torch is imported only where it is used.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainhooks.errors import UsageError
from trainhooks.hooks.hook import Hook

if TYPE_CHECKING:
    from trainhooks.folder.catalogue import Checkpoint
    from trainhooks.hooks.context import HookContext
    from trainhooks.state.training import TrainingState

PLAN_VARIABLE = "TRAINHOOKS_CHECK_RESUME"
_STOP_STATUS = 75
_MAX_BATCH_DEPTH = 12


@dataclass(frozen=True)
class Plan:
    """What one launch is to do. ``max_steps`` counts this launch's steps; the other two are the run's counters."""

    traces: str
    allowed_folder: str
    stop_at_step: int | None = None
    stop_at_epoch: int | None = None
    max_steps: int | None = None

    def allows(self, path: str) -> bool:
        return os.path.isabs(path) and Path(path).resolve().is_relative_to(Path(self.allowed_folder).resolve())


@dataclass(frozen=True)
class Record:
    """One line of a rank's trace.

    The stages ``batch``, ``step``, ``epoch`` and ``end`` come once in the life of a run, so their ``values`` must not
    depend on where it was stopped. Their ``clues`` may differ with no harm, and only explain. The stages ``open``,
    ``refused``, ``again``, ``load``, ``stopped`` and ``error`` tell what became of the launch, in ``text``.
    """

    stage: str
    epoch: int
    step: int
    batch: int
    values: dict[str, str] = field(default_factory=dict)
    clues: dict[str, str] = field(default_factory=dict)
    text: str = ""


class Probe(Hook):
    """Appends fingerprints to a trace, and stops the run where the plan says."""

    # It must see what every other hook has done, as a save does.
    priority = sys.maxsize

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._context: HookContext | None = None
        self._steps = 0
        self._step_has_begun = self._stopping = False

    @classmethod
    def from_environment(cls) -> Probe:
        try:
            return cls(Plan(**json.loads(os.environ[PLAN_VARIABLE])))
        except (TypeError, ValueError):
            raise UsageError(f"{PLAN_VARIABLE} is for `trainhooks check-resume` to set. Unset it.") from None

    def before_run(self, context: HookContext) -> None:
        if self._trace(context).exists():
            # A later Run, or a launcher's own restart. Any other status would make that launcher try again.
            self._write(context, "again", text=context.directory)
            raise SystemExit(0)
        if not self._plan.allows(context.directory):
            # That folder may hold the user's real run, which a check must neither resume nor prune.
            self._write(context, "refused", text=context.directory)
            raise SystemExit(0)
        self._context = context
        self._write(context, "open", text=context.directory)

    def after_load(self, context: HookContext) -> None:
        self._write(context, "load", text=context.resumed_from or "")

    def before_batch(self, context: HookContext, batch: Any) -> None:
        # The state as a step begins tells a cause from its effects, which all differ by the step's end.
        self._observe(context, "batch", {"batch": batch}, whole_state=not self._step_has_begun)
        self._step_has_begun = True

    def after_step(self, context: HookContext) -> None:
        self._observe(context, "step", {})
        self._steps += 1
        self._stop_at(context, context.progress.step, self._plan.stop_at_step)
        self._stop_at(context, self._steps, self._plan.max_steps)

    def after_epoch(self, context: HookContext) -> None:
        self._observe(context, "epoch", {})
        self._stop_at(context, context.progress.epoch, self._plan.stop_at_epoch)

    def after_save(self, context: HookContext, checkpoint: Checkpoint) -> None:
        if self._stopping and checkpoint.progress == context.progress:
            self._write(context, "stopped", text=checkpoint.path)

    def after_run(self, context: HookContext) -> None:
        self._observe(context, "end", {})

    def close(self) -> None:
        if self._context is not None and isinstance(error := sys.exc_info()[1], Exception):
            self._write(self._context, "error", text=f"{type(error).__name__}: {error}")

    def _stop_at(self, context: HookContext, count: int, limit: int | None) -> None:
        if limit is not None and count >= limit:
            self._stopping = True
            context.request_stop("check-resume", exit_code=_STOP_STATUS)

    def _observe(self, context: HookContext, stage: str, data: Mapping[str, Any], *, whole_state: bool = True) -> None:
        from trainhooks.data import random_state

        self._step_has_begun = False
        seen = {**data, **{f"random.{name}": value for name, value in random_state.capture().items()}}
        # A user's state_dict, or a batch that loads lazily, may draw.
        with random_state.preserved():
            values = {name: _fingerprint(value) for name, value in seen.items()}
            values |= _state_values(context.state) if whole_state else {}
            clues = _model_clues(context.state)
            if stage in ("step", "epoch"):
                clues |= {f"metrics.{name}": _fingerprint(value) for name, value in context.metrics.items()}
        self._write(context, stage, values=values, clues=clues)

    def _trace(self, context: HookContext) -> Path:
        return Path(self._plan.traces, f"{context.rank}.jsonl")

    def _write(self, context: HookContext, stage: str, **fields: Any) -> None:
        record = Record(stage, **asdict(context.progress), **fields)
        # Closed after each line: a launcher kills the other ranks as soon as one has stopped.
        with self._trace(context).open("a") as trace:
            trace.write(json.dumps(asdict(record)) + "\n")


def _state_values(state: TrainingState) -> dict[str, str]:
    from trainhooks.formats import plain
    from trainhooks.state.live import scope_of
    from trainhooks.state.training import live_state
    from trainhooks.tensors.names import unwrapped_buffers, unwrapped_state_dict

    values, live = {}, live_state(state)
    for name, optimizer in live.optimizers.items():
        rates = [group["lr"] for group in getattr(optimizer, "param_groups", ()) if group.get("lr") is not None]
        values[_dotted("learning_rate", name)] = ", ".join(repr(float(rate)) for rate in rates)
    sections: dict[str, Mapping[str, Any]] = {
        "lr_scheduler": live.schedulers,
        "components": live.components,
        "per_rank_components": live.per_rank_components,
        "hooks": live.run.hooks,
        "optimizer": live.optimizers,
    }
    for section, objects in sections.items():
        for name, owner in objects.items():
            # In the form in which it is stored, so that a harmless change of type is no difference.
            values[_dotted(section, name)] = _fingerprint(plain.encode(owner.state_dict(), name, scope_of(live)))
    tensors, buffers = unwrapped_state_dict(state.model), set(unwrapped_buffers(state.model))
    values["weights"] = _fingerprint({name: value for name, value in tensors.items() if name not in buffers})
    values["buffers"] = _fingerprint({name: value for name, value in tensors.items() if name in buffers})
    return values


def _model_clues(state: TrainingState) -> dict[str, str]:
    """What shapes a step, and is in no state dict."""
    return {
        "training": _fingerprint(bytes(module.training for module in state.model.modules())),
        "requires_grad": _fingerprint(bytes(parameter.requires_grad for parameter in state.model.parameters())),
    }


def _dotted(section: str, name: str) -> str:
    return f"{section}.{name}" if name else section


def _fingerprint(value: Any, within: tuple[int, ...] = ()) -> str:
    """Of any value at all. A part with no stable form, such as a lock or an open file, counts by its type alone."""
    from trainhooks.tensors.fingerprints import local_fingerprint

    if id(value) in within or len(within) > _MAX_BATCH_DEPTH:
        return type(value).__name__
    try:
        return local_fingerprint(value)
    except Exception:  # An object's own __reduce__ may raise anything.
        if isinstance(value, list | tuple):
            parts: Mapping[Any, Any] = dict(enumerate(value))
        elif isinstance(value, Mapping):
            parts = value
        else:
            slots = [name for kind in type(value).__mro__ for name in getattr(kind, "__slots__", ())]
            parts = {name: getattr(value, name, None) for name in slots} | dict(getattr(value, "__dict__", {}))
        prints = {str(name): _fingerprint(part, (*within, id(value))) for name, part in parts.items()}
        return local_fingerprint([type(value).__name__, prints])
