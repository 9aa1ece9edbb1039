"""A tiny Lightning job that draws on every source of randomness and keeps state everywhere that Lightning allows."""

import copy
import logging
import random
import warnings

import lightning as L
import torch
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

import trainhooks as th
from tests.training import Augmented, Net, StopEverywhere, seed_everything
from trainhooks.integrations.lightning import TrainhooksCallback


class Module(L.LightningModule):
    """Its learning rate follows a per-step, a per-epoch and three plateau schedulers."""

    def __init__(self):
        super().__init__()
        self.net = Net()
        self.mean = MeanMetric()
        self.register_buffer("noise", torch.zeros(()))
        self.diary = []

    def note(self, event, *values):
        self.diary.append([event, self.current_epoch, self.global_step, random.random(), *map(float, values)])

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[0] * self.scale), batch[1])

    def on_fit_start(self):
        self.scale = 1.0

    def on_train_start(self):
        torch.rand(())

    def on_train_epoch_start(self):
        self.scale = 1 + random.random()  # Stored nowhere, so it has to be set again.
        self.noise += torch.rand(())  # Stored, so it must not be added twice.
        self.note("start")

    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.mean(loss.detach())
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=True, batch_size=len(batch[0]))
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.note("batch", batch_idx, self.trainer.is_last_batch)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val/loss", self.loss(batch), sync_dist=True)

    def test_step(self, batch, batch_idx):
        self.log("test/loss", self.loss(batch))

    def on_validation_end(self):
        self.note("validated")

    def on_train_epoch_end(self):
        metrics = self.trainer.callback_metrics
        self.note("end", torch.rand(()), *(metrics[name] for name in sorted(metrics)))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["diary"] = self.diary

    def on_load_checkpoint(self, checkpoint):
        self.diary = checkpoint["diary"]

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)

        def plateau(monitor, interval):
            scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0.3)
            return {"scheduler": scheduler, "monitor": monitor, "interval": interval, "strict": False}

        return [optimizer], [
            {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.97), "interval": "step"},
            {"scheduler": lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "epoch"},
            plateau("val/loss", "epoch"),
            plateau("loss_epoch", "epoch"),
            plateau("loss_step", "step"),
        ]


class Data(L.LightningDataModule):
    """Three batches an epoch, unless ``loader`` makes another."""

    def __init__(self, loader=None, **validation):
        super().__init__()
        self.loader, self.validation, self.transfers = loader or ordinary, validation, 0

    def train_dataloader(self):
        return self.loader()

    def val_dataloader(self):
        return DataLoader(Augmented(4), batch_size=4, **self.validation)

    def test_dataloader(self):
        return self.val_dataloader()

    def on_after_batch_transfer(self, batch, dataloader_idx):
        self.transfers += 1
        return batch

    def state_dict(self):
        return {"transfers": self.transfers}

    def load_state_dict(self, state):
        self.transfers = state["transfers"]


def ordinary(size=12, **arguments):
    return DataLoader(Augmented(size), batch_size=4, shuffle=True, **arguments)


def resumable(size=12, **arguments):
    return th.ResumableLoader(Augmented(size), batch_size=4, shuffle=True, **arguments)


def quiet_trainer(**arguments):
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", module=r"lightning\.")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return L.Trainer(**{"accelerator": "cpu", "max_epochs": 2, **quiet, **arguments})


class Launch:
    """One launch of the same command. Arguments that hold state are given as functions that make them."""

    def __init__(self, directory, hooks=(), *, module=Module, data=Data, callbacks=list, plugins=list, **arguments):
        seed_everything(arguments.pop("seed", 0))
        self.module, self.data, self.exit_code = module(), data(), None
        ours = [TrainhooksCallback(directory, hooks=hooks, **arguments.pop("run", {}))] if directory else []
        arguments = {"enable_checkpointing": False, **arguments}
        self.trainer = quiet_trainer(callbacks=[*ours, *callbacks()], plugins=plugins(), **arguments)

    def fit(self, **arguments):
        try:
            self.trainer.fit(self.module, self.data, **arguments)
        except SystemExit as stop:
            self.exit_code = stop.code
        return self

    @property
    def outcome(self):
        trainer = self.trainer
        return copy.deepcopy(
            {
                # As in Lightning's own checkpoints, every rank gets back what the first one stored.
                "diary": self.module.diary if trainer.is_global_zero else None,
                "counts": [trainer.global_step, trainer.current_epoch, trainer.fit_loop.total_batch_idx],
                "logger_step": trainer.fit_loop.epoch_loop._batches_that_stepped,
                "weights": self.module.state_dict(),
                "optimizers": [optimizer.state_dict() for optimizer in trainer.optimizers],
                "schedulers": [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs],
                "callbacks": [callback.state_dict() for callback in trainer.callbacks if callback.state_dict()],
                "precision": trainer.precision_plugin.state_dict(),
                "data": self.data.state_dict(),
                "metrics": dict(trainer.callback_metrics),
                "random": [torch.get_rng_state(), random.getstate()],
            }
        )


def in_pieces(directory, hooks=list, **arguments):
    """Launch until the fit ends, stopping wherever a run can. Returns the last launch and the number of stops."""
    for stops in range(40):
        launch = Launch(directory, [StopEverywhere(), *hooks()], **arguments).fit()
        if launch.exit_code is None:
            return launch, stops
    raise AssertionError("The fit makes no progress.")
