"""Warn, once in a launch, of the ways in which a loop would defeat an exact resume."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterable
from typing import Any

import torch
from torch.nn import RNNBase

from trainhooks.hooks.hook import Hook
from trainhooks.run.late_code import LateCode
from trainhooks.state.live import LiveState
from trainhooks.state.parts.optimizers import plain_optimizer
from trainhooks.tensors.names import walk

log = logging.getLogger(__name__)

_DATE_AND_TIME = re.compile(r"(20\d\d)[-_./]?(\d\d)[-_./]?(\d\d)\D{0,3}\d\d[-_.:h]?\d\d")
_EPOCH_SECONDS = re.compile(r"(?<!\d)\d{10}(?!\d)")
_DAY = 24 * 3600


class Pitfalls:
    def __init__(self, live: LiveState, *, speaks: bool) -> None:
        self._live = live
        # Accelerate wraps the scheduler that counts.
        self._schedulers = [getattr(scheduler, "scheduler", scheduler) for scheduler in live.schedulers.values()]
        self._speaks = speaks
        self._said: set[str] = set()
        self.late = LateCode(live, speaks=speaks)
        self.noted: tuple[str, list[object]] | None = None

    def check_folder(self, directory: str) -> None:
        """For a folder that has no checkpoints yet."""
        if is_per_launch(directory):
            self._warn(
                f"The run folder {directory} seems to be named after this launch, by a timestamp or a job id. A job "
                "that is requeued or submitted again would not find its checkpoints: use a folder that stays the same."
            )

    def check_objects(self, hooks: Iterable[Hook]) -> None:
        for hook in hooks:
            methods = (name for name in dir(type(hook)) if callable(getattr(type(hook), name)))
            for name in methods:
                if name.startswith(("before_", "after_", "on_")) and not hasattr(Hook, name):
                    stages = ", ".join(stage for stage in vars(Hook) if stage.startswith(("before_", "after_")))
                    self._warn(
                        f"{type(hook).__name__}.{name} is no stage, so the run never calls it. Stages: {stages}."
                    )

    def check_optimizer_modes(self) -> None:
        """An optimizer with ``eval()``, such as a schedule-free one, keeps other weights in the model as it trains."""
        for optimizer in map(plain_optimizer, self._live.optimizers.values()) if self._live.run.audit else ():
            if callable(getattr(type(optimizer), "eval", None)) and _is_in_training_mode(optimizer):
                self._warn(
                    f"{type(optimizer).__name__} is in training mode, so checkpoints and output folders do not get the "
                    "weights that are meant for use. Call optimizer.eval() before run.epoch_end() or the block's end, "
                    "and optimizer.train() at the top of each epoch."
                )

    def check_devices(self) -> None:
        for prefix, module in walk(self._live.model):
            drops = isinstance(module, RNNBase) and module.dropout and module.num_layers > 1
            if drops and any(map(torch.backends.cudnn.is_acceptable, module.parameters())):
                self._warn(
                    f"model.{prefix}dropout is drawn by cuDNN, whose random state cannot be saved, so a resume is not "
                    "exact. Stack single layers with nn.Dropout between them, or turn torch.backends.cudnn off."
                )

    def save_midway(self) -> None:
        self._warn(
            "run.save() was called within a step, or between an epoch's batches and its end. A resume from there would "
            "skip the rest of the step, or repeat the epoch's end: call it after run.step_end() or run.epoch_end()."
        )

    def left_unsaved(self, step: int) -> None:
        self._warn(
            f"The job exits at step {step}, and the work since the last checkpoint is not saved: an exit may come in "
            "the middle of a step. Leave the loop with `break`, or call run.save() before sys.exit()."
        )

    def nothing_saved(self) -> None:
        self._warn(
            "The run has ended without a checkpoint. `hooks` replaces the default ones, and needs a CheckpointHook "
            "with a trigger that fires or with save_last."
        )

    def lost_checkpoint_hook(self) -> None:
        self._warn(
            "The run had a CheckpointHook, and this launch has none, so it makes no periodic or last save. `hooks` "
            "replaces the default ones: give CheckpointHook() and PreemptionHook() beside your LoadCheckpointHook."
        )

    def source_within_the_run(self, name: str) -> None:
        self._warn(
            f"resume_from names {name} in the run's own folder, which always resumes from its newest checkpoint. To go "
            f"back, use `trainhooks rollback` with --to {name}, or start a new folder."
        )

    def skipped_to_the_end(self) -> None:
        self._warn("A rollback has left out every batch up to the end of the run, so no step has followed it.")

    def note_schedulers(self, call: str) -> None:
        self.noted = (call, self._counts()) if self._schedulers else None

    def check_schedulers(self) -> None:
        if self.noted is not None and self.noted[1] != self._counts():
            self._warn(
                f"A scheduler was stepped after run.{self.noted[0]}(). A resume from that point would miss the step: "
                f"call run.{self.noted[0]}() last."
            )
        self.noted = None

    def steps_without_batches(self) -> None:
        self._warn(
            "This epoch's batches do not come from run.batches(), so a resume within an epoch would repeat them. "
            "Loop over run.batches(loader)."
        )

    def _counts(self) -> list[object]:
        return [getattr(scheduler, "last_epoch", None) for scheduler in self._schedulers]

    def _warn(self, message: str) -> None:
        if self._speaks and message not in self._said:
            self._said.add(message)
            log.warning("%s", message)


def _is_in_training_mode(optimizer: Any) -> bool:
    tables = (vars(optimizer), *getattr(optimizer, "param_groups", ()))
    return any(table.get(name) is True for table in tables for name in ("train_mode", "training"))


def is_per_launch(directory: str) -> bool:
    now = time.time()
    recent = {time.strftime("%Y%m%d", time.localtime(now + shift)) for shift in (-_DAY, 0, _DAY)}
    job = os.environ.get("SLURM_JOB_ID")
    return (
        any("".join(date) in recent for date in _DATE_AND_TIME.findall(directory))
        or any(abs(int(seconds) - now) < _DAY for seconds in _EPOCH_SECONDS.findall(directory))
        or bool(job and len(job) > 3 and re.search(rf"(?<!\d){re.escape(job)}(?!\d)", directory))
    )
