"""Metrics as lightning-hydra-template keeps them, with a reset in on_train_start; and the setting of the audit."""

import itertools

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader
from torchmetrics import MaxMetric, MeanMetric

import trainhooks as th
from tests.integrations.lightning_job import StopEverywhere, quiet_trainer
from tests.training import alarms
from trainhooks.integrations.lightning import TrainhooksCallback


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
        self.train_loss, self.val_score, self.val_score_best = MeanMetric(), MeanMetric(), MaxMetric()

    def on_train_start(self):
        # The sanity check has left its results in them.
        self.val_score.reset()
        self.val_score_best.reset()

    def training_step(self, x):
        self.train_loss(loss := self.net(x).square().mean())
        self.log("train/loss", self.train_loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, x):
        # The first epoch stays the best.
        self.val_score(self.net(x).mean() - 10 * self.current_epoch)
        self.log("val/score", self.val_score, on_step=False, on_epoch=True)

    def on_validation_epoch_end(self):
        self.val_score_best(self.val_score.compute())
        self.log("val/score_best", self.val_score_best.compute(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


class Record(L.Callback):
    best = None

    def on_train_start(self, trainer, module):
        self.best = None

    def on_train_epoch_end(self, trainer, module):
        score = trainer.callback_metrics["val/score"].item()
        self.best = score if self.best is None else max(self.best, score)

    def state_dict(self):
        return {"best": self.best}

    def load_state_dict(self, state):
        self.best = state["best"]


class Counting(Module):
    def __init__(self):
        super().__init__()
        self.numbers = itertools.count()

    def training_step(self, x):
        return super().training_step(x + next(self.numbers))


def fit(folder, *hooks, module=Module, **arguments):
    """The best values that the module and the callback end with, or None after a stop."""
    torch.manual_seed(0)
    loader, record = DataLoader(torch.randn(8, 4), 4), Record()
    ours = TrainhooksCallback(folder, hooks=[th.CheckpointHook(), *hooks], **arguments)
    try:
        quiet_trainer(callbacks=[ours, record]).fit(model := module(), loader, loader)
    except SystemExit:
        return None
    return model.val_score_best.compute().item(), record.best


@pytest.mark.parametrize("audit", ["warn", "off"])
def test_a_best_value_that_on_train_start_resets_outlasts_every_stop(tmp_path, caplog, audit):
    results = [fit(tmp_path / "stopped", StopEverywhere(), audit=audit) for _ in range(7)]
    assert results == [None] * 6 + [fit(tmp_path / "unbroken", audit=audit)]
    assert alarms(caplog) == []


def test_the_callback_passes_the_setting_on(tmp_path, caplog):
    fit(tmp_path / "off", module=Counting, audit="off")
    assert alarms(caplog) == []
    with pytest.raises(th.UsageError, match="model.numbers has changed"):
        fit(tmp_path / "error", module=Counting, audit="error")
