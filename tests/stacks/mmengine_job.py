"""A tiny mmengine job that draws on every source of randomness, with schedulers, accumulation and stateful hooks."""

import copy
import itertools
import random

import torch
from mmengine.evaluator import BaseMetric
from mmengine.hooks import Hook
from mmengine.model import BaseModel, MMDistributedDataParallel
from mmengine.runner import Runner
from torch.nn.functional import mse_loss

from tests.training import Augmented, Net, StopEverywhere
from trainhooks.integrations.mmengine import TrainhooksHook

EPOCHS = {"by_epoch": True, "max_epochs": 3}
ITERATIONS = {"by_epoch": False, "max_iters": 7, "val_interval": 2}
_launches = itertools.count()


class Model(BaseModel):
    def __init__(self):
        super().__init__()
        self.net = Net()

    def forward(self, x, y, mode):
        loss = mse_loss(self.net(x), y)
        return {"loss": loss} if mode == "loss" else [{"error": loss.item()}]


def parallel_model():
    """The runner's own wrapper names a GPU."""
    return MMDistributedDataParallel(Model())


class Error(BaseMetric):
    default_prefix = "fit"

    def process(self, data_batch, data_samples):
        self.results += [sample["error"] for sample in data_samples]

    def compute_metrics(self, results):
        return {"error": sum(results) / len(results)}


class Diary(Hook):
    """Notes stages with a random draw, so one that is missed, repeated or out of order shows."""

    def __init__(self):
        self.entries = []

    def note(self, runner, *values):
        self.entries.append([runner.epoch, runner.iter, random.random(), runner.optim_wrapper.get_lr(), *values])

    def before_train_epoch(self, runner):
        self.note(runner, "start")
        next(runner.model.parameters()).data.add_(random.random() / 10)

    def after_train_iter(self, runner, batch_idx, data_batch=None, outputs=None):
        self.note(runner, batch_idx, runner.message_hub.get_info("epoch"), runner.message_hub.get_info("iter"))

    def after_val_epoch(self, runner, metrics=None):
        self.note(runner, metrics)

    def after_train_epoch(self, runner):
        self.note(runner, "end")

    after_train = after_train_epoch

    def state_dict(self):
        return {"entries": self.entries}

    def load_state_dict(self, state):
        self.entries = state["entries"]


def loader(sampler="DefaultSampler", size=12, **arguments):
    sampler, collate = {"type": sampler, "shuffle": True}, {"type": "default_collate"}
    return {"dataset": Augmented(size), "batch_size": 4, "sampler": sampler, "collate_fn": collate, **arguments}


class Launch:
    """One launch of the same command. With ``hooks=False`` it is plain mmengine. Functions give fresh arguments."""

    def __init__(self, folder, hooks=(), *, loop=EPOCHS, patience=9, more_hooks=list, model=Model, run=(), **arguments):
        torch.manual_seed(0)
        self.diary, self.exit_code, network = Diary(), None, model()
        ours = [] if hooks is False else [TrainhooksHook(hooks=hooks, **{"background": False, **dict(run)})]
        stopping = {"type": "EarlyStoppingHook", "monitor": "fit/error", "rule": "less", "min_delta": 9}
        theirs = [self.diary, {"type": "EMAHook", "momentum": 0.2}, {**stopping, "patience": patience}]
        defaults = {
            "train_dataloader": loader(),
            "val_dataloader": loader(size=4),
            "optim_wrapper": {
                "optimizer": {"type": "AdamW", "lr": 0.05},
                "accumulative_counts": 2,
                "paramwise_cfg": {"bias_lr_mult": 2},
            },
            "param_scheduler": [
                {"type": "LinearLR", "start_factor": 0.1, "by_epoch": False, "end": 5},
                {"type": "ExponentialLR", "gamma": 0.8},
                {"type": "ReduceOnPlateauLR", "monitor": "fit/error", "patience": 0, "threshold": 0.9, "factor": 0.5},
                {"type": "CosineAnnealingMomentum", "T_max": 9, "by_epoch": False},
            ],
            "randomness": {"seed": 0},
            "default_hooks": {"checkpoint": None, "logger": {"type": "LoggerHook", "interval": 2}},
        }
        given = {name: value() if callable(value) else copy.deepcopy(value) for name, value in arguments.items()}
        self.runner = QuickRunner(
            network,
            str(folder),
            train_cfg=dict(loop),
            val_cfg={},
            val_evaluator=[Error()],
            custom_hooks=[*ours, *theirs, *more_hooks()],
            log_level="ERROR",
            experiment_name=f"launch{next(_launches)}",
            **defaults | given,
        )

    def train(self):
        try:
            self.runner.train()
        except SystemExit as stop:
            self.exit_code = stop.code
        # As at the end of a process. The runner is in a cycle, whose collection would wait for them in vain.
        self.runner.val_dataloader._iterator = None
        return self

    @property
    def outcome(self):
        runner, hooks = self.runner, {type(hook).__name__: hook for hook in self.runner.hooks}
        return copy.deepcopy(
            {
                # Every rank gets back what the first one stored.
                "diary": self.diary.entries if runner.rank == 0 else None,
                "weights": runner.model.state_dict(),
                "ema": hooks["EMAHook"].ema_model.state_dict(),
                "stopping": [hooks["EarlyStoppingHook"].wait_count, hooks["EarlyStoppingHook"].best_score],
                "optimizer": runner.optim_wrapper.state_dict(),
            }
        )


class QuickRunner(Runner):
    def _log_env(self, env_cfg):
        """This asks compilers for their versions, at every launch."""


def in_pieces(folder, hooks=list, **arguments):
    """Launch until the training ends, stopping wherever it can. Returns the last launch and the number of stops."""
    for stops in range(40):
        launch = Launch(folder, [StopEverywhere(), *hooks()], **arguments).train()
        if launch.exit_code is None:
            return launch, stops
    raise AssertionError("The runner makes no progress.")
