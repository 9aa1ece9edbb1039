"""``EpochTrainer``: a small trainer on Accelerate, written with the library's public names alone."""

from trainhooks.trainer.epoch_trainer import EpochTrainer

__all__ = ["EpochTrainer"]
