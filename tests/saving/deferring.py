"""A job whose tensors are large enough to be deferred, and a way to hold its writer back."""

import contextlib
import copy
import ctypes
import threading
from unittest import mock

import pytest
import torch
from torch import nn

import trainhooks as th
from tests.training import assert_same
from trainhooks.compat.lazy_copies import SEES_ALIASES, is_marked
from trainhooks.saving.pending import Pending

needs_deferral = pytest.mark.skipif(not SEES_ALIASES, reason="this torch cannot count a storage's users")


class Wide:
    def __init__(self, directory, optimizer=torch.optim.AdamW, *, frozen=False, device="cpu", **options):
        torch.manual_seed(0)
        self.directory, self.device = directory, device
        self.model = nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 256)).to(device)
        self.model[0].requires_grad_(not frozen)
        self.optimizer = optimizer(self.model.parameters(), **options)
        self.processor = th.CheckpointProcessor(skip_frozen=frozen)

    def open(self, *hooks, every=2, save_last=False, **arguments):
        hooks = [th.CheckpointHook(None, every, save_last=save_last), *hooks]
        objects = {"model": self.model, "optimizer": self.optimizer, "processor": self.processor}
        self.run = th.Run(self.directory, hooks=hooks, **{**objects, **arguments})
        return self.run

    def steps(self, count):
        """Returns the state as it was at the last step's end."""
        state = None
        for _ in range(count):
            self.model(torch.randn(2, 256, device=self.device)).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            state = self.state
            self.run.step_end()
        return state

    @property
    def state(self):
        return copy.deepcopy(self.model.state_dict()), copy.deepcopy(self.optimizer.state_dict())

    @property
    def moment(self):
        return self.optimizer.state[self.model[1].weight]["exp_avg"]

    @property
    def is_deferred(self):
        return is_marked(self.moment)

    def assert_stored(self, name, state):
        weights = torch.load(self.directory / f"{name}.pth", self.device)
        trainer = torch.load(self.directory / f"{name}_trainer_state.pth")
        assert weights.keys() | trainer["skipped"].keys() == state[0].keys()
        assert_same(weights, {key: state[0][key] for key in weights})
        assert_same(trainer["optimizer"], torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cpu, state[1]))


@contextlib.contextmanager
def writer_held():
    """No writer reads a deferred tensor before this block has ended."""
    released, finish = threading.Event(), Pending.finish

    def held(pending):
        assert threading.current_thread() is threading.main_thread() or released.wait(60)
        finish(pending)

    with mock.patch.object(Pending, "finish", held):
        try:
            yield
        finally:
            released.set()


def raw_eraser(tensor):
    """Zeroes the tensor through an address that was taken now, as a C extension might."""
    address, size = tensor.data_ptr(), tensor.nbytes
    return lambda: ctypes.memset(address, 0, size)
