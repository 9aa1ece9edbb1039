"""The hook by which ``trainhooks check-resume`` watches and stops an unmodified script.

The command imports this module for the plan and the records, so torch is imported only where it is used.
"""

from __future__ import annotations

import json
import os
import sys
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from trainhooks.errors import UsageError
from trainhooks.hooks.hook import Hook

if TYPE_CHECKING:
    from trainhooks.folder.catalogue import Checkpoint
    from trainhooks.hooks.context import HookContext

PLAN_VARIABLE = "TRAINHOOKS_CHECK_RESUME"
# Among the keys of a record, what is in no state dict. It explains a difference, and is none by itself.
ATTRIBUTES = "attributes"
_STOP_STATUS = 75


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
    ``refused``, ``again``, ``load``, ``stopped`` and ``error`` tell what became of the launch, in ``text``. The
    ``values`` of ``audit`` are its new findings, by subject.
    """

    stage: str
    epoch: int
    step: int
    batch: int
    values: dict[str, str] = field(default_factory=dict)
    clues: dict[str, str] = field(default_factory=dict)
    text: str = ""
    # A file, an offset and a size. The keys of a large model would not fit in memory for every step.
    keys_at: tuple[str, int, int] | None = None

    def keys_of(self, name: str) -> dict[str, str]:
        """The fingerprint of each key within one of the ``values``."""
        if self.keys_at is None:
            return {}
        path, offset, size = self.keys_at
        with open(path, "rb") as file:
            file.seek(offset)
            keys: dict[str, str] = json.loads(zlib.decompress(file.read(size))).get(name, {})
        return keys


class Probe(Hook):
    """Appends fingerprints to a trace, and stops the run where the plan says."""

    # It must see what every other hook has done, as a save does.
    priority = sys.maxsize

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._context: HookContext | None = None
        self._steps = 0
        self._told: set[str] = set()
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
        for folder in filter(None, (context.directory, context.mirror)):
            if not self._plan.allows(folder):
                # That folder may hold the user's real run, which a check must neither resume nor prune.
                self._write(context, "refused", text=folder)
                raise SystemExit(0)
        self._context = context
        self._write(context, "open", text=context.directory)

    def after_load(self, context: HookContext) -> None:
        self._observe(context, "load", {}, text=context.resumed_from or "")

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
        self._pass_on_findings(context)
        if self._stopping and checkpoint.progress == context.progress:
            self._write(context, "stopped", text=checkpoint.path)

    def after_run(self, context: HookContext) -> None:
        self._observe(context, "end", {})

    def close(self) -> None:
        if self._context is not None:
            self._pass_on_findings(self._context)
        if self._context is not None and isinstance(error := sys.exc_info()[1], Exception):
            self._write(self._context, "error", text=f"{type(error).__name__}: {error}")

    def _stop_at(self, context: HookContext, count: int, limit: int | None) -> None:
        if limit is not None and count >= limit:
            self._stopping = True
            context.request_stop("check-resume", exit_code=_STOP_STATUS)

    def _observe(
        self, context: HookContext, stage: str, data: Mapping[str, Any], *, whole_state: bool = True, text: str = ""
    ) -> None:
        from trainhooks.data import random_state
        from trainhooks.hooks.observation import by_key, fingerprint, learning_rates, state_by_key
        from trainhooks.state.training import live_state

        self._step_has_begun = False
        values = {f"random.{name}": fingerprint(value) for name, value in random_state.capture().items()}
        live, metrics = live_state(context.state), context.metrics if stage in ("step", "epoch") else {}
        # A user's state_dict, or a batch that loads lazily, may draw.
        with random_state.preserved():
            keys, attributes = state_by_key(live) if whole_state else ({}, {})
            keys |= {name: by_key(value) for name, value in data.items()}
            values |= learning_rates(live) if whole_state else {}
            clues = {f"metrics.{name}": fingerprint(value) for name, value in metrics.items()}
        values |= {
            name: xxhash.xxh3_128_hexdigest(json.dumps(own, sort_keys=True).encode()) for name, own in keys.items()
        }
        keys_at = self._write_keys(context, {**keys, ATTRIBUTES: attributes})
        self._write(context, stage, values=values, clues=clues, text=text, keys_at=keys_at)

    def _write_keys(self, context: HookContext, keys: Mapping[str, Mapping[str, str]]) -> tuple[str, int, int]:
        # The verdict rests on the whole fingerprints. These only name a key, so short ones will do.
        short = {
            name: {key: f"{zlib.crc32(value.encode(errors='replace')):x}" for key, value in own.items()}
            for name, own in keys.items()
        }
        with self._trace(context).with_suffix(".keys").open("ab") as file:
            return file.name, file.tell(), file.write(zlib.compress(json.dumps(short).encode()))

    def _pass_on_findings(self, context: HookContext) -> None:
        from trainhooks.state.training import live_state

        audit = live_state(context.state).run.audit
        messages = audit.findings.messages if audit else {}
        if new := {subject: text for subject, text in messages.items() if subject not in self._told}:
            self._told.update(new)
            self._write(context, "audit", values=new)

    def _trace(self, context: HookContext) -> Path:
        return Path(self._plan.traces, f"{context.rank}.jsonl")

    def _write(self, context: HookContext, stage: str, **fields: Any) -> None:
        record = Record(stage, **asdict(context.progress), **fields)
        # Closed after each line: a launcher kills the other ranks as soon as one has stopped.
        with self._trace(context).open("a") as trace:
            trace.write(json.dumps(asdict(record)) + "\n")
