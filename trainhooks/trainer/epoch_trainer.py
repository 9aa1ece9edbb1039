"""``EpochTrainer``: its settings, its loop and its validation."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate.utils import broadcast, find_batch_size, send_to_device, set_seed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainhooks import CheckpointProcessor, Hook, Run, UsageError
from trainhooks.trainer.arguments import count, optional_count
from trainhooks.trainer.means import Means, TrainingMeans
from trainhooks.trainer.progress_bar import progress_bar
from trainhooks.trainer.ranks import new_accelerator, training_share, validation_share
from trainhooks.trainer.schedule import Length, Schedule

log = logging.getLogger(__name__)

Measure = Callable[[Any, Any], Tensor]


class EpochTrainer:
    """Trains for ``max_epochs`` in a ``Run``, on one process or under torchrun.

    ``max_steps`` takes the place of ``max_epochs``, and ``validate_every_steps`` that of ``validate_every``. Both count
    optimizer steps. ``lr_scheduler`` may be a function that builds one from the number of times that it will step.

    ``loss`` (cross entropy, unless given) and each of ``metrics`` take the output and the target, and return the
    batch's mean. Without ``metrics``, a classifier reports its accuracy. The arguments from ``hooks`` on are ``Run``'s.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        train_loader: Iterable[Any],
        max_epochs: int | None = None,
        max_steps: int | None = None,
        val_loader: Iterable[Any] | None = None,
        loss: Measure | None = None,
        metrics: Mapping[str, Measure] | None = None,
        lr_scheduler: Any = None,
        scheduler_interval: str = "epoch",
        scheduler_metric: str = "val/loss",
        accumulate_batches: int = 1,
        max_grad_norm: float | None = None,
        mixed_precision: str | None = None,
        validate_every: int = 1,
        validate_every_steps: int | None = None,
        hooks: Iterable[Hook] | Mapping[str, Hook] | None = None,
        processor: CheckpointProcessor | None = None,
        config: Any = None,
        background: bool = True,
        audit: str = "warn",
        mirror: str | os.PathLike[str] | None = None,
    ) -> None:
        epochs = optional_count("max_epochs", max_epochs, least=0)
        steps = optional_count("max_steps", max_steps, least=0)
        if epochs is None and steps is None:
            raise UsageError("Set max_epochs or max_steps, to say how long to train.")
        self._accumulate = count("accumulate_batches", accumulate_batches)
        self._validate_every = count("validate_every", validate_every)
        self._validate_every_steps = optional_count("validate_every_steps", validate_every_steps)
        if max_grad_norm is not None and not (type(max_grad_norm) in (int, float) and max_grad_norm > 0):
            raise UsageError(f"max_grad_norm must be a number above 0 or None, not {max_grad_norm!r}.")
        self._max_grad_norm = max_grad_norm
        self.accelerator = accelerator = new_accelerator(mixed_precision)
        self.model = model
        self._parallel, self._optimizer = accelerator.prepare(model, optimizer)
        self._loss = nn.CrossEntropyLoss() if loss is None else loss
        classifies = isinstance(self._loss, (nn.CrossEntropyLoss, nn.NLLLoss))
        self._metrics = dict(metrics) if metrics is not None else {"accuracy": self._accuracy} if classifies else {}
        self._train_loader, self._val_loader = training_share(train_loader, accelerator), val_loader
        self._batches_per_epoch = batches = _length_of(self._train_loader)
        steps_per_epoch = None if batches is None else math.ceil(batches / self._accumulate)
        self._length = Length(epochs if steps is None else None, steps, steps_per_epoch)
        self._schedule = Schedule(lr_scheduler, scheduler_interval, scheduler_metric, self._length)
        self._means = TrainingMeans(accelerator)
        components: dict[str, Any] = {} if accelerator.scaler is None else {"scaler": accelerator.scaler}
        if isinstance(self._loss, nn.Module) and self._loss.to(accelerator.device).state_dict():
            components["loss"] = self._loss
        self.run = Run(
            directory,
            model=self._parallel,
            optimizer=self._optimizer,
            lr_scheduler=self._schedule.scheduler,
            components=components,
            per_rank_components={"epoch_means": self._means},
            hooks=hooks,
            processor=processor,
            config=config,
            background=background,
            audit=audit,
            mirror=mirror,
        )

    def measure(self, model: nn.Module, batch: Any) -> Mapping[str, Tensor]:
        """One batch's ``loss`` and metrics, for training and validation. Override it for batches of another shape."""
        if isinstance(batch, Mapping):
            return {"loss": model(**batch)["loss"]}
        if not isinstance(batch, (list, tuple)) or len(batch) < 2:
            raise UsageError(
                "A batch must be (input, ..., target), or keyword arguments for a model that returns its 'loss'. "
                f"For this {type(batch).__name__}, override EpochTrainer.measure."
            )
        output, target = model(*batch[:-1]), batch[-1]
        with torch.no_grad():
            metrics = {name: metric(output, target) for name, metric in self._metrics.items()}
        return {"loss": self._loss(output, target), **metrics}

    def fit(self) -> None:
        """Train for as long as is left. A preemption raises ``SystemExit``, after the save."""
        epochs, steps = self._length.epochs, self._length.steps
        with self.run as run:
            if self.accelerator.num_processes > 1 and not run.progress.step:
                # The ranks shared a seed to build the same model. They should not share their dropout masks too.
                set_seed(int(torch.randint(2**31, ())), device_specific=True)
            if self._has_had_max_steps():
                self._log(f"Nothing to do: {run.progress.step} of {steps} steps are done.")
                return
            if epochs is not None and run.progress.epoch >= epochs:
                self._log(f"Nothing to do: {run.progress.epoch} of {epochs} epochs are done.")
            elif self.accelerator.is_main_process:
                self._schedule.check_length()
            for epoch in run.epochs(sys.maxsize if epochs is None else epochs):
                title = f"Epoch {epoch + 1}" + ("" if epochs is None else f"/{epochs}")
                # Held here, so that a pass that max_steps cuts short is still open in the last checkpoint.
                batches = run.batches(self._train_loader)
                self._train(batches, title)
                if self._has_had_max_steps():
                    return
                by_steps = self._validate_every_steps is not None
                due = epoch + 1 == epochs or (not by_steps and (epoch + 1) % self._validate_every == 0)
                metrics = self._report(title, self._means.of_epoch, validates=due)
                if not by_steps:
                    self._means.since_report.clear()
                self._schedule.after_epoch(metrics, validates_by_steps=by_steps)
                run.epoch_end(metrics)

    def _has_had_max_steps(self) -> bool:
        return self._length.steps is not None and self.run.progress.step >= self._length.steps

    def _train(self, batches: Iterator[Any], title: str) -> None:
        if not self.model.training:
            self.model.train()
        run, steps, replicated = self.run, self._length.steps, isinstance(self._parallel, DistributedDataParallel)
        losses: list[Tensor] = []
        with progress_bar(title, steps or self._batches_per_epoch, is_leader=self.accelerator.is_main_process) as show:
            for batch in batches:
                completes = len(losses) + 1 == self._accumulate
                with self._parallel.no_sync() if replicated and not completes else contextlib.nullcontext():
                    loss = self._measured(self._parallel, batch, self._means)
                    self.accelerator.backward(loss / self._accumulate)
                losses.append(loss.detach())
                if completes:
                    self._step(losses)
                    if self._has_had_max_steps():
                        return
                show(run.progress.step if steps else run.progress.batch, loss)
        if losses:
            self._complete_gradients(self._accumulate / len(losses))
            self._step(losses)
        if not run.progress.batch and not run.should_stop:
            raise UsageError("train_loader gave no batches. It is empty, or an iterator that an earlier epoch used up.")

    def _complete_gradients(self, factor: float) -> None:
        """The epoch ended within a step, whose gradients are too small and still differ between the ranks."""
        parameters = list(self.model.parameters())
        used = torch.tensor([item.grad is not None for item in parameters], device=self.accelerator.device).int()
        for parameter, users in zip(parameters, self.accelerator.reduce(used, "sum").tolist(), strict=True):
            if users:
                own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                parameter.grad = self.accelerator.reduce(own, "mean") * factor

    def _step(self, losses: list[Tensor]) -> None:
        metrics: dict[str, Any] = {"loss": torch.stack(losses).mean()}
        if self._max_grad_norm is not None:
            metrics["grad_norm"] = self.accelerator.clip_grad_norm_(self._parallel.parameters(), self._max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if not self._optimizer.step_was_skipped:
            self._schedule.after_step()
        losses.clear()
        step, steps = self.run.progress.step + 1, self._length.steps
        is_due = self._validate_every_steps is not None and step % self._validate_every_steps == 0
        if is_due or step == steps:
            title = f"Step {step}" + ("" if steps is None else f"/{steps}")
            metrics |= self._report(title, self._means.since_report, validates=True)
        if is_due:
            self._schedule.after_validation_by_steps(metrics)
        self.run.step_end(metrics)

    def _report(self, title: str, means: Means, *, validates: bool) -> dict[str, float | None]:
        # A rollback may have skipped the whole epoch.
        trained: Mapping[str, float | None] = means.take() or dict.fromkeys(["loss", *self._metrics])
        metrics: dict[str, float | None] = {f"train/{name}": value for name, value in trained.items()}
        if self._val_loader is not None:
            validated = self._validate(self._val_loader) if validates else dict.fromkeys(trained)
            metrics |= {f"val/{name}": value for name, value in validated.items()}
        self._log(f"{title}: " + ", ".join(f"{k} {v:.4f}" for k, v in metrics.items() if v is not None))
        return metrics

    def _validate(self, loader: Iterable[Any]) -> dict[str, float]:
        if isinstance(self._parallel, DistributedDataParallel):
            # The score must be that of the model that is saved, which has rank 0's BatchNorm statistics.
            broadcast(list(self.model.buffers()))
        means, modes = Means(self.accelerator), [(part, part.training) for part in self.model.modules()]
        self.model.eval()
        with torch.no_grad(), _random_state_kept(self.accelerator.device):
            # Not through DDP, whose forward pass waits for ranks that may have a batch fewer.
            for batch in validation_share(loader, self.accelerator):
                self._measured(self.model, batch, means)
        for part, training in modes:
            part.training = training
        return means.take()

    def _measured(self, model: nn.Module, batch: Any, means: Means | TrainingMeans) -> Tensor:
        batch = send_to_device(batch, self.accelerator.device)
        values = self.measure(model, batch)
        means.add(values, find_batch_size(batch))
        return values["loss"]

    def _accuracy(self, scores: Tensor, target: Tensor) -> Tensor:
        classes = target.argmax(1) if target.is_floating_point() else target
        counted = classes != getattr(self._loss, "ignore_index", -100)
        return (scores.argmax(1) == classes).sum() / counted.sum()

    def _log(self, message: str) -> None:
        if self.accelerator.is_main_process:
            log.info("%s", message)


def _length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except TypeError:
        return None


@contextlib.contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    random.setstate(python)
    np.random.set_state(numpy)
