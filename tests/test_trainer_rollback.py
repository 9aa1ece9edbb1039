"""The history and rollbacks, through EpochTrainer."""

import pytest
import torch
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, TensorDataset

import trainhooks as th
from tests import test_trainer
from tests.rollbacks import Echo, column, history_despite_stops, steps_with, values

fresh_accelerate = test_trainer.fresh_accelerate


def fit(data, **arguments):
    def launch(folder, hooks):
        model = Echo()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        th.EpochTrainer(
            folder,
            model=model,
            optimizer=optimizer,
            train_loader=DataLoader(TensorDataset(data, data)),
            val_loader=DataLoader(TensorDataset(values(1), values(1))),
            loss=lambda output, target: output,
            lr_scheduler=ReduceLROnPlateau(optimizer, patience=0),
            scheduler_metric="train/loss",
            hooks=hooks,
            background=False,
            **{"max_epochs": 2, **arguments},
        ).fit()
        return model.state_dict()

    return launch


@pytest.mark.parametrize(
    ("bad", "options", "arguments", "losses", "validated"),
    [
        ([3], {"watch": "loss"}, {}, [1, 2, 1, 2], [2, 4]),
        ([1], {"watch": "grad_norm"}, {"accumulate_batches": 2, "max_grad_norm": 1}, [3, 3], [1, 2]),
        ([3], {"watch": "loss"}, {"accumulate_batches": 2, "max_steps": 3}, [1.5] * 3, [1, 2, 3]),
        ([], {"skip": (2, 5)}, {"max_epochs": 3}, [1, 2, 2, 3], [2, 2, 4]),
    ],
)
def test_skipped_batches_make_no_step(tmp_path, bad, options, arguments, losses, validated):
    history = history_despite_stops(fit(values(3, bad), **arguments), tmp_path, **options)
    assert (column(history, "loss"), steps_with(history, "val/loss")) == (losses, validated)
