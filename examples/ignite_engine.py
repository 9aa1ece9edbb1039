"""An Ignite engine that resumes by itself. Stop it at any moment, and run the same command again.

python examples/ignite_engine.py --out runs/ignite
"""

import argparse
import logging

import torch
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import LRScheduler
from ignite.metrics import Loss
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import trainhooks as th
from trainhooks.integrations.ignite import attach


def samples(count: int) -> TensorDataset:
    x = torch.randn(count, 8)
    return TensorDataset(x, x.sum(1, keepdim=True).tanh())


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs/ignite")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trainhooks").setLevel(logging.INFO)

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
    train, validation = DataLoader(samples(256), 32, shuffle=True), DataLoader(samples(64), 32)
    trainer = create_supervised_trainer(model, optimizer, nn.MSELoss())
    evaluator = create_supervised_evaluator(model, {"loss": Loss(nn.MSELoss())})
    trainer.add_event_handler(Events.EPOCH_STARTED, LRScheduler(torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)))
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(validation))

    hooks = [
        th.CheckpointHook(every_epochs=1, every_minutes=10, keep_last=2),
        th.BestCheckpointHook("val/loss", rule="min", restore_best=True),
        th.PreemptionHook(),
    ]
    attach(trainer, arguments.out, model=model, optimizer=optimizer, evaluator=evaluator, hooks=hooks)
    trainer.run(train, max_epochs=arguments.epochs)
    print(f"Best val/loss: {evaluator.run(validation).metrics['loss']:.4f}")


if __name__ == "__main__":
    main()
