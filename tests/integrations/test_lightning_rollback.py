"""The history and rollbacks, through Lightning."""

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

import trainhooks as th
from tests.integrations.lightning_job import quiet_trainer
from tests.rollbacks import Echo, column, history_despite_stops, steps_with, values
from trainhooks.integrations.lightning import TrainhooksCallback


class Module(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.echo = Echo()

    def training_step(self, batch):
        loss = self.echo(batch)
        self.log("own", loss, on_step=True, on_epoch=True)
        return loss

    def validation_step(self, batch):
        self.log("val/weight", self.echo.weight.detach().clone())

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def fit(data, module=Module, **arguments):
    def launch(folder, hooks):
        callback = TrainhooksCallback(folder, hooks=hooks, background=False)
        trainer, model = quiet_trainer(callbacks=[callback], num_sanity_val_steps=0, **arguments), module()
        trainer.fit(model, data, DataLoader(values(1)))
        assert trainer.optimizers[0].param_groups[0]["lr"] == 0.5**trainer.max_epochs
        assert trainer.global_step == trainer.fit_loop.epoch_loop._batches_that_stepped
        return model.state_dict()

    return launch


@pytest.mark.parametrize(
    ("bad", "watch", "arguments", "losses", "validated"),
    [
        (2, "loss", {}, [1, 3, 4], [3, 6]),
        (4, "own_step", {}, [1, 2, 3], [3, 6]),
        (3, "own_step", {"accumulate_grad_batches": 2}, [1.5], [1, 2]),
        (1, "loss", {"accumulate_grad_batches": 3}, [4], [1, 2]),
        (2, "loss", {"val_check_interval": 2}, [1, 3, 4], [2, 3, 5, 6]),
        (3, "loss", {"limit_train_batches": 3}, [1, 2, 4], [3, 6]),
    ],
)
def test_hook_skips_the_bad_step_and_each_validation_runs(tmp_path, bad, watch, arguments, losses, validated):
    history = history_despite_stops(fit(DataLoader(values(4, [bad])), **arguments), tmp_path, watch=watch)
    assert column(history, "loss") == column(history, "own_step") == losses * 2
    assert steps_with(history, "val/weight") == validated


@pytest.mark.parametrize(
    ("skip", "arguments", "losses", "validated"),
    [
        ((1, 1), {"accumulate_grad_batches": 2}, [1.5, 4, 1.5, 3.5], [2, 4]),
        ((3, 6), {"max_epochs": 3}, [1, 2, 3, 2, 3, 4], [3, 3, 6]),
    ],
)
def test_skip_by_hand(tmp_path, skip, arguments, losses, validated):
    history = history_despite_stops(fit(DataLoader(values(4)), **arguments), tmp_path, skip=skip)
    assert (column(history, "loss"), steps_with(history, "val/weight")) == (losses, validated)


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(values(4))


class Fetching(Module):
    def training_step(self, dataloader_iter):
        return self.echo(next(dataloader_iter)[0])


@pytest.mark.parametrize(
    ("data", "module", "cause"), [(Stream(), Module, "no length"), (values(4), Fetching, "dataloader_iter")]
)
def test_what_cannot_skip_is_refused_before_it_trains(tmp_path, data, module, cause):
    launch = fit(DataLoader(data), module)
    with pytest.raises(th.UsageError, match=cause):
        launch(tmp_path, [th.CheckpointHook(), th.RollbackHook("loss")])
    assert th.tools.history(tmp_path) == []

    weights = launch(tmp_path, [th.CheckpointHook()])
    th.tools.rollback(tmp_path, "epoch_1", skip_batches=1)
    with pytest.raises(th.UsageError, match=cause):
        launch(tmp_path, [th.CheckpointHook()])
    th.tools.rollback(tmp_path, "epoch_1")
    assert launch(tmp_path, [th.CheckpointHook()]) == weights
