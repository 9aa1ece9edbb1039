"""``EpochTrainer``: a small trainer on Accelerate, written with the library's public names alone."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import random
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, PartialState
from accelerate.utils import broadcast, find_batch_size, send_to_device, set_seed
from rich.console import Console
from rich.progress import Progress
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, DistributedSampler, SequentialSampler

from trainhooks import CheckpointProcessor, Hook, ResumableLoader, Run, UsageError

log = logging.getLogger(__name__)

Measure = Callable[[Any, Any], Tensor]


class EpochTrainer:
    """Trains for ``max_epochs`` in a ``Run``, on one process or under torchrun.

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
        max_epochs: int,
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
        hooks: Iterable[Hook] | Mapping[str, Hook] | None = None,
        processor: CheckpointProcessor | None = None,
        config: Any = None,
        background: bool = True,
        audit: str = "warn",
    ) -> None:
        self._max_epochs = _count("max_epochs", max_epochs, least=0)
        self._accumulate = _count("accumulate_batches", accumulate_batches)
        self._validate_every = _count("validate_every", validate_every)
        self._interval = _choice("scheduler_interval", scheduler_interval, "epoch", "step")
        if max_grad_norm is not None and not (type(max_grad_norm) in (int, float) and max_grad_norm > 0):
            raise UsageError(f"max_grad_norm must be a number above 0 or None, not {max_grad_norm!r}.")
        if isinstance(lr_scheduler, ReduceLROnPlateau) and self._interval == "step":
            raise UsageError("ReduceLROnPlateau watches an epoch's metric, so scheduler_interval must be 'epoch'.")
        self._max_grad_norm, self._scheduler, self._scheduler_metric = max_grad_norm, lr_scheduler, scheduler_metric
        self.accelerator = accelerator = _accelerator(mixed_precision)
        self.model = model
        self._parallel, self._optimizer = accelerator.prepare(model, optimizer)
        self._loss = nn.CrossEntropyLoss() if loss is None else loss
        classifies = isinstance(self._loss, (nn.CrossEntropyLoss, nn.NLLLoss))
        self._metrics = dict(metrics) if metrics is not None else {"accuracy": self._accuracy} if classifies else {}
        self._train_loader, self._val_loader = _training_share(train_loader, accelerator), val_loader
        self._means = _Means(accelerator)
        components: dict[str, Any] = {} if accelerator.scaler is None else {"scaler": accelerator.scaler}
        if isinstance(self._loss, nn.Module) and self._loss.to(accelerator.device).state_dict():
            components["loss"] = self._loss
        self.run = Run(
            directory,
            model=self._parallel,
            optimizer=self._optimizer,
            lr_scheduler=lr_scheduler,
            components=components,
            per_rank_components={"epoch_means": self._means},
            hooks=hooks,
            processor=processor,
            config=config,
            background=background,
            audit=audit,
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
        """Train the epochs that are left. A preemption raises ``SystemExit``, after the save."""
        with self.run as run:
            if self.accelerator.num_processes > 1 and not run.progress.step:
                # The ranks shared a seed to build the same model. They should not share their dropout masks too.
                set_seed(int(torch.randint(2**31, ())), device_specific=True)
            if run.progress.epoch >= self._max_epochs:
                self._log(f"Nothing to do: {run.progress.epoch} of {self._max_epochs} epochs are done.")
            for epoch in run.epochs(self._max_epochs):
                title = f"Epoch {epoch + 1}/{self._max_epochs}"
                self._train(title)
                trained = self._means.take()
                metrics: dict[str, float | None] = {f"train/{name}": value for name, value in trained.items()}
                if self._val_loader is not None:
                    due = (epoch + 1) % self._validate_every == 0 or epoch + 1 == self._max_epochs
                    validated = self._validate(self._val_loader) if due else dict.fromkeys(trained)
                    metrics |= {f"val/{name}": value for name, value in validated.items()}
                self._step_scheduler(metrics)
                self._log(f"{title}: " + ", ".join(f"{k} {v:.4f}" for k, v in metrics.items() if v is not None))
                run.epoch_end(metrics)

    def _train(self, title: str) -> None:
        if not self.model.training:
            self.model.train()
        replicated = isinstance(self._parallel, DistributedDataParallel)
        losses: list[Tensor] = []
        with self._progress_bar(title) as show:
            for batch in self.run.batches(self._train_loader):
                completes = len(losses) + 1 == self._accumulate
                with self._parallel.no_sync() if replicated and not completes else contextlib.nullcontext():
                    loss = self._measured(self._parallel, batch, self._means)
                    self.accelerator.backward(loss / self._accumulate)
                losses.append(loss.detach())
                if completes:
                    self._step(losses)
                show(loss)
        if losses:
            self._complete_gradients(self._accumulate / len(losses))
            self._step(losses)
        if not self.run.progress.batch and not self.run.should_stop:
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
        if self._max_grad_norm is not None:
            self.accelerator.clip_grad_norm_(self._parallel.parameters(), self._max_grad_norm)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._scheduler is not None and self._interval == "step" and not self._optimizer.step_was_skipped:
            self._scheduler.step()
        loss = torch.stack(losses).mean()
        losses.clear()
        self.run.step_end({"loss": loss})

    def _step_scheduler(self, metrics: Mapping[str, float | None]) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau):
            if self._scheduler_metric not in metrics:
                raise UsageError(f"scheduler_metric is {self._scheduler_metric!r}. Choose from: {', '.join(metrics)}.")
            if (score := metrics[self._scheduler_metric]) is not None:
                self._scheduler.step(score)
        elif self._scheduler is not None and self._interval == "epoch":
            self._scheduler.step()

    def _validate(self, loader: Iterable[Any]) -> dict[str, float]:
        if isinstance(self._parallel, DistributedDataParallel):
            # The score must be that of the model that is saved, which has rank 0's BatchNorm statistics.
            broadcast(list(self.model.buffers()))
        means, modes = _Means(self.accelerator), [(part, part.training) for part in self.model.modules()]
        self.model.eval()
        with torch.no_grad(), _random_state_kept(self.accelerator.device):
            # Not through DDP, whose forward pass waits for ranks that may have a batch fewer.
            for batch in _validation_share(loader, self.accelerator):
                self._measured(self.model, batch, means)
        for part, training in modes:
            part.training = training
        return means.take()

    def _measured(self, model: nn.Module, batch: Any, means: _Means) -> Tensor:
        batch = send_to_device(batch, self.accelerator.device)
        values = self.measure(model, batch)
        means.add(values, find_batch_size(batch))
        return values["loss"]

    def _accuracy(self, scores: Tensor, target: Tensor) -> Tensor:
        classes = target.argmax(1) if target.is_floating_point() else target
        counted = classes != getattr(self._loss, "ignore_index", -100)
        return (scores.argmax(1) == classes).sum() / counted.sum()

    @contextlib.contextmanager
    def _progress_bar(self, title: str) -> Iterator[Callable[[Tensor], None]]:
        if not (self.accelerator.is_main_process and sys.stderr.isatty()):
            yield lambda loss: None
            return
        # No refreshing thread: loader workers are forked while the bar is shown.
        bar = Progress(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False)
        task, shown = bar.add_task(title, total=None), -math.inf
        with contextlib.suppress(TypeError):
            bar.update(task, total=len(self._train_loader))  # type: ignore[arg-type]

        def show(loss: Tensor) -> None:
            nonlocal shown
            if time.monotonic() - shown > 0.1:
                shown, text = time.monotonic(), f"{title}  loss {loss.item():.4f}"
                bar.update(task, completed=self.run.progress.batch, description=text, refresh=True)

        with bar:
            yield show

    def _log(self, message: str) -> None:
        if self.accelerator.is_main_process:
            log.info("%s", message)


class _Means:
    """Means over samples and ranks. It is saved, so that an interrupted epoch reports what an unbroken one does."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self._totals: dict[str, Any] = {}
        self._samples = 0

    def add(self, values: Mapping[str, Tensor], samples: int) -> None:
        self._samples += samples
        for name, value in values.items():
            # Tensors stay on their device, where adding does not wait for it.
            mean = torch.as_tensor(value).detach().float()
            self._totals[name] = self._totals.get(name, 0) + mean * samples

    def take(self) -> dict[str, float]:
        shares = [self.state_dict()] * self._accelerator.num_processes
        if len(shares) > 1:
            torch.distributed.all_gather_object(shares, shares[0])
        self._totals, self._samples = {}, 0
        samples = sum(share["samples"] for share in shares)
        names = dict.fromkeys(name for share in shares for name in share["totals"])
        return {name: sum(share["totals"].get(name, 0.0) for share in shares) / samples for name in names}

    def state_dict(self) -> dict[str, Any]:
        return {"totals": {name: float(total) for name, total in self._totals.items()}, "samples": self._samples}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._totals, self._samples = dict(state["totals"]), state["samples"]


def _accelerator(mixed_precision: object) -> Accelerator:
    # YAML reads a bare `no` as false.
    wanted = "no" if mixed_precision is False else mixed_precision
    precision = None if wanted is None else _choice("mixed_precision", wanted, "no", "bf16", "fp16")
    # Without cpu=True, each of torchrun's CPU processes believes that it is rank 0.
    cpu = not torch.accelerator.is_available()
    if cpu and precision == "fp16":
        raise UsageError("mixed_precision='fp16' needs a GPU, and there is none. Use 'bf16'.")
    # DDP reorders its buckets after a launch's first step, which changes how a sum over three ranks or more rounds.
    # It leaves them alone when it has to look for unused parameters.
    ddp = DistributedDataParallelKwargs(find_unused_parameters=PartialState(cpu=cpu).num_processes > 2)
    return Accelerator(cpu=cpu, mixed_precision=precision, gradient_accumulation_steps=1, kwargs_handlers=[ddp])


def _training_share(loader: Iterable[Any], accelerator: Accelerator) -> Iterable[Any]:
    if accelerator.num_processes == 1 or not isinstance(loader, DataLoader) or isinstance(loader, ResumableLoader):
        return loader
    if isinstance(getattr(loader.batch_sampler, "sampler", loader.sampler), DistributedSampler):
        return loader
    prepared: Iterable[Any] = accelerator.prepare(loader)
    return prepared


def _validation_share(loader: Iterable[Any], accelerator: Accelerator) -> Iterable[Any]:
    """Deal an unshuffled loader's batches to the ranks without padding, so that each sample counts once."""
    batches: Any = getattr(loader, "batch_sampler", None)
    in_order = isinstance(getattr(batches, "sampler", None), SequentialSampler)
    if accelerator.num_processes == 1 or not isinstance(loader, DataLoader) or not in_order:
        return loader
    own = list(batches)[accelerator.process_index :: accelerator.num_processes]
    kept = ("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context")
    return DataLoader(loader.dataset, batch_sampler=own, **{name: getattr(loader, name) for name in kept})


@contextlib.contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    python, numpy = random.getstate(), np.random.get_state(legacy=False)
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield
    random.setstate(python)
    np.random.set_state(numpy)


def _count(name: str, value: Any, least: int = 1) -> int:
    if type(value) not in (int, float) or value < least or value % 1 != 0:
        raise UsageError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)


def _choice(name: str, value: object, *choices: str) -> str:
    if (chosen := str(value).strip().lower()) not in choices:
        raise UsageError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return chosen
