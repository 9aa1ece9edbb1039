"""An mmengine runner that resumes by itself. Stop it at any moment, and run the same command again.

python examples/mmengine_runner.py --out runs/mmengine
"""

import argparse
import logging
from typing import Any

import torch
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.runner import Runner
from torch import nn
from torch.utils.data import TensorDataset

import trainhooks as th
from trainhooks.integrations.mmengine import TrainhooksHook


class Regressor(BaseModel):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 1))

    def forward(self, x: torch.Tensor, y: torch.Tensor, mode: str) -> Any:
        errors = (self.net(x) - y).square()
        return {"loss": errors.mean()} if mode == "loss" else errors.flatten().tolist()


class MeanLoss(BaseMetric):
    default_prefix = "squares"

    def process(self, data_batch: Any, data_samples: list[float]) -> None:
        self.results += data_samples

    def compute_metrics(self, results: list[float]) -> dict[str, float]:
        return {"mean": sum(results) / len(results)}


def loader(count: int, *, shuffle: bool) -> dict[str, Any]:
    x = torch.randn(count, 8)
    return {
        "dataset": TensorDataset(x, x.sum(1, keepdim=True).tanh()),
        "batch_size": 32,
        "sampler": {"type": "DefaultSampler", "shuffle": shuffle},
        "collate_fn": {"type": "default_collate"},
    }


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--out", default="runs/mmengine")
    parser.add_argument("--epochs", type=int, default=5)
    arguments = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("trainhooks").setLevel(logging.INFO)

    torch.manual_seed(0)
    hooks = [
        th.CheckpointHook(every_epochs=1, every_minutes=10, keep_last=2),
        th.BestCheckpointHook("val/squares/mean", rule="min", restore_best=True),
        th.PreemptionHook(),
    ]
    runner = Runner(
        Regressor(),
        f"{arguments.out}/logs",
        train_dataloader=loader(256, shuffle=True),
        val_dataloader=loader(64, shuffle=False),
        train_cfg={"by_epoch": True, "max_epochs": arguments.epochs},
        val_cfg={},
        val_evaluator=[MeanLoss()],
        optim_wrapper={"optimizer": {"type": "AdamW", "lr": 0.02}},
        param_scheduler={"type": "StepLR", "step_size": 2, "gamma": 0.5, "end": 100},
        randomness={"seed": 0},
        default_hooks={"checkpoint": None},
        custom_hooks=[TrainhooksHook(arguments.out, hooks=hooks)],
        log_level="WARNING",
    )
    runner.train()
    print(f"Best val/squares/mean: {runner.val()['squares/mean']:.4f}")


if __name__ == "__main__":
    main()
