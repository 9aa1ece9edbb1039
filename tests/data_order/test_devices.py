"""The generators of accelerators, with CPU generators standing in for them."""

import pytest
import torch

import trainhooks as th
from tests.data_order.loop import stored
from trainhooks.data import random_state


class Devices:
    """Takes the place of the random functions of `torch.cuda`, `torch.xpu` or `torch.mps`."""

    def __init__(self, monkeypatch, kind, count):
        self.generators = [torch.Generator().manual_seed(index) for index in range(count)]
        self.current = self.writes = 0
        functions = {
            "is_available": lambda: True,
            "device_count": lambda: len(self.generators),
            "get_rng_state": lambda device=None: self.generator(device).get_state(),
            "set_rng_state": self.set_state,
            "manual_seed": lambda seed: self.generator().manual_seed(seed),
        }
        if kind == "mps":
            monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
        else:
            functions |= {
                "init": lambda: None,
                "synchronize": lambda device=None: None,
                "is_initialized": lambda: True,
                "current_device": lambda: self.current,
            }
        for name, function in functions.items():
            monkeypatch.setattr(getattr(torch, kind), name, function)

    def generator(self, device=None):
        return self.generators[self.current if device is None else device]

    def set_state(self, state, device=None):
        self.writes += 1
        self.generator(device).set_state(state)

    def draw(self):
        return [torch.rand((), generator=generator).item() for generator in self.generators]


@pytest.fixture(params=[("cuda", 3), ("xpu", 2), ("mps", 1)], ids=lambda param: param[0])
def devices(request, monkeypatch):
    return Devices(monkeypatch, *request.param)


def test_every_device_draws_the_same_after_a_restore(devices):
    state = stored(random_state.capture())
    expected = devices.draw()
    random_state.restore(state)
    assert devices.draw() == expected


def test_resumable_loader_seeds_the_devices_for_each_batch_and_leaves_them_as_they_were(devices):
    def loader():
        return th.ResumableLoader(range(4), seed=0, collate_fn=lambda _: devices.draw())

    with random_state.preserved():
        next_draws = devices.draw()
    batches = list(loader())
    assert len({number for batch in batches for number in batch}) == 4 * len(devices.generators)
    assert devices.draw() == next_draws
    assert list(loader()) == batches


def test_saving_never_writes_to_a_device(devices, tmp_path):
    """Any write, even of the same state, makes cuDNN seed the dropout of its RNNs anew."""
    with th.Run(tmp_path, model=torch.nn.Linear(1, 1), hooks=[th.CheckpointHook(every_steps=1)]) as run:
        for _ in run.epochs(2):
            for _ in run.batches(range(2)):
                devices.draw()
                run.step_end()
    random_state.restore(random_state.capture())
    assert devices.writes == 0


def test_the_current_device_gets_its_state_back_under_another_number(monkeypatch):
    cuda = Devices(monkeypatch, "cuda", 3)
    cuda.current = 2
    state = stored(random_state.capture())
    expected = cuda.draw()[2]
    cuda.current, cuda.generators = 0, cuda.generators[:1]
    random_state.restore(state)
    assert cuda.draw() == [expected]


def test_the_state_of_one_device_from_format_1_goes_to_the_current_one(monkeypatch):
    cuda = Devices(monkeypatch, "cuda", 2)
    cuda.current = 1
    random_state.restore({"cuda": torch.Generator().manual_seed(0).get_state()})
    first, second = cuda.draw()
    assert first == second
