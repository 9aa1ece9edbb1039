"""The state that is saved: a transformer with its AdamW moments."""

import contextlib
from dataclasses import dataclass

import torch
from torch import nn

WIDTH = 768
LAYERS_PER_GB = 11.75


@dataclass(frozen=True)
class Workload:
    model: nn.Module
    optimizer: torch.optim.Optimizer

    @classmethod
    def transformer(cls, gigabytes, *, stepped=True, width=WIDTH):
        layers = [
            nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True)
            for _ in range(max(round(gigabytes * LAYERS_PER_GB * (WIDTH / width) ** 2), 1))
        ]
        return cls.around(nn.Sequential(*layers), stepped)

    @classmethod
    def mostly_frozen(cls, gigabytes, width=WIDTH):
        """Only the last 2% of the model trains, so that the model is nearly all of the state."""
        model = cls.transformer(gigabytes * 2.9, stepped=False, width=width).model
        parameters = list(model.parameters())
        left = 0.02 * sum(parameter.numel() for parameter in parameters)
        for parameter in reversed(parameters):
            parameter.requires_grad_((left := left - parameter.numel()) >= 0)
        return cls.around(model, stepped=False)

    @classmethod
    def small_tensors(cls, count):
        """Each layer is 8 tensors: a weight and a bias, each with a step count and two moments."""
        return cls.around(nn.Sequential(*(nn.Linear(16, 16) for _ in range(count // 8))), stepped=True)

    @classmethod
    def around(cls, model, stepped):
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
        if stepped:
            for parameter in model.parameters():
                parameter.grad = torch.randn_like(parameter)
            optimizer.step()
            optimizer.zero_grad()
        return cls(model, optimizer)

    def state(self):
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def tensors(self):
        moments = self.optimizer.state_dict()["state"]
        flat = {f"{index}.{key}": value for index, values in moments.items() for key, value in values.items()}
        return {**self.model.state_dict(), **flat}

    @property
    def gigabytes(self):
        return sum(tensor.nbytes for tensor in self.tensors().values()) / 1e9

    def step(self, guard=contextlib.nullcontext):
        self.model(torch.randn(2, 64, self.model[0].linear1.in_features)).square().mean().backward()
        with guard():
            self.optimizer.step()
        self.optimizer.zero_grad()
