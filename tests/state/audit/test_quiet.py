"""A job that is exact without the audit stays exact, hears nothing, and gets no larger checkpoints."""

import functools
import logging
import threading
import time

import pytest
import torch
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.optim.swa_utils import SWALR, AveragedModel

import trainhooks as th
from tests.state.audit.loops import Loop, assert_exact, stored
from tests.training import StopAt, alarms, assert_same


class KeepsAttention(nn.Module):
    def forward(self, x):
        self.attention = x.repeat(100_000, 1).detach()
        self.output = x.repeat(100_000, 1)
        self.distribution = torch.distributions.Normal(x, 1)
        return self.distribution.rsample()

    def latest(self):
        return self.output


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = self.calls = 0

    def grow(self, length):
        self.length = length
        self.register_buffer("cos", torch.arange(length * 4.0).view(-1, 4).cos(), persistent=False)

    def forward(self, x):
        self.calls += 1
        if self.length < 200_000:
            self.grow(200_000)
        return x * self.cos[self.calls]


class Timed(nn.Module):
    started = None

    def forward(self, x):
        self.started = self.started or time.monotonic()
        self.wall = time.time()
        return x


class SetsItselfUp(nn.Module):
    is_open = is_hooked = False

    def forward(self, x):
        if not self.is_open:
            self.lock, self.scale, self.is_open = threading.Lock(), lambda x: 2 * x, True
        with self.lock:
            return self.hooked(self.scale(x))

    def hooked(self, x):
        if not self.is_hooked:
            self.register_forward_hook(lambda module, inputs, output: output.tanh())
            self.is_hooked = True
        return x


class Logs(nn.Module):
    def __init__(self):
        super().__init__()
        self.log = logging.getLogger("a layer")

    @functools.cached_property
    def noise(self):
        return torch.distributions.Normal(0.0, 1.0)

    def forward(self, x):
        self.log.debug("forward")
        return x + self.noise.sample()


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTM(4, 4)

    def forward(self, x):
        return self.cell(x)[0]


def weight_norm():
    with pytest.warns(FutureWarning):
        return nn.Sequential(nn.utils.weight_norm(nn.Linear(4, 20)), nn.utils.spectral_norm(nn.Linear(20, 4)))


@pytest.mark.parametrize("layer", [KeepsAttention, Rotary, Timed, Logs, Remembering, weight_norm])
def test_caches_and_bookkeeping_are_passed_over(tmp_path, caplog, layer):
    assert_exact(lambda: Loop(layer), tmp_path, caplog)
    assert max(item.size for item in th.list_checkpoints(tmp_path / "unbroken")) < 200_000


def test_a_cache_that_was_left_out_is_built_again(tmp_path, caplog):
    Loop(Rotary).train(tmp_path / "stopped", [StopAt(3)])
    (resumed := Loop(Rotary)).train(tmp_path / "stopped")
    (unbroken := Loop(Rotary)).train(tmp_path / "unbroken")
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert stored(th.list_checkpoints(tmp_path / "stopped")[-1]) == [("model", "1", "calls")]
    assert alarms(caplog) == []


def test_a_flag_for_what_this_process_has_set_up_is_not_restored(tmp_path, caplog):
    Loop(SetsItselfUp).train(tmp_path, [StopAt(3)])
    assert (job := Loop(SetsItselfUp)).train(tmp_path)
    assert job.layer(torch.full((1,), 9.0)) == 1
    assert alarms(caplog) == []


def test_a_clock_starts_again(tmp_path):
    Loop(Timed).train(tmp_path, [StopAt(3)])
    between = time.monotonic()
    (job := Loop(Timed)).train(tmp_path)
    assert job.layer.started >= between


def test_an_average_that_hands_out_clones_is_stored_once(tmp_path):
    class Average:
        def __init__(self):
            self.shadow = [torch.zeros(5000)]

        def state_dict(self):
            return {"weights": [value.clone() for value in self.shadow]}

        def load_state_dict(self, state):
            self.shadow = state["weights"]

    class Job(Loop):
        def step(self, x):
            average.shadow[0] += 1

    Job().train(tmp_path, components={"average": (average := Average())})
    assert stored(th.list_checkpoints(tmp_path)[-1]) == []


SCHEDULERS = [
    lambda optimizer: schedulers.LambdaLR(optimizer, lambda step: 1 / (1 + step)),
    lambda optimizer: schedulers.MultiplicativeLR(optimizer, lambda step: 0.9),
    lambda optimizer: schedulers.StepLR(optimizer, 2),
    lambda optimizer: schedulers.MultiStepLR(optimizer, [2, 4]),
    lambda optimizer: schedulers.ExponentialLR(optimizer, 0.9),
    lambda optimizer: schedulers.CosineAnnealingLR(optimizer, 6),
    lambda optimizer: schedulers.CosineAnnealingWarmRestarts(optimizer, 2),
    lambda optimizer: schedulers.CyclicLR(optimizer, 0.01, 0.1, 2, cycle_momentum=False),
    lambda optimizer: schedulers.OneCycleLR(optimizer, 0.1, 9, cycle_momentum=False),
    lambda optimizer: schedulers.ReduceLROnPlateau(optimizer, patience=0),
    lambda optimizer: schedulers.ChainedScheduler([schedulers.ConstantLR(optimizer), schedulers.LinearLR(optimizer)]),
    lambda optimizer: schedulers.SequentialLR(
        optimizer, [schedulers.LinearLR(optimizer), schedulers.PolynomialLR(optimizer)], [2]
    ),
    lambda optimizer: SWALR(optimizer, 0.01),
]
# The other optimizers of torch take only sparse gradients, or only matrices.
OPTIMIZERS = [
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "ASGD"),
    *("LBFGS", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"),
]


@pytest.mark.parametrize(("name", "scheduler"), list(zip(OPTIMIZERS, SCHEDULERS, strict=True)), ids=OPTIMIZERS)
def test_torch_s_own_objects_leave_the_audit_nothing_to_say(tmp_path, caplog, name, scheduler):
    class Job(Loop):
        def make_optimizer(self):
            return getattr(torch.optim, name)(self.model.parameters(), lr=0.01)

        def build(self):
            self.scheduler, self.average = scheduler(self.optimizer), AveragedModel(self.model)
            self.arguments = {"lr_scheduler": self.scheduler, "components": {"average": self.average}}

        def step(self, x):
            def loss():
                self.optimizer.zero_grad()
                (value := self.model(x).square().mean()).backward()
                return value

            value = self.optimizer.step(loss).item()
            self.scheduler.step(*[value] * isinstance(self.scheduler, schedulers.ReduceLROnPlateau))
            self.average.update_parameters(self.model)

    if callable(Job().scheduler.state_dict().get("anneal_func")):
        pytest.skip("In this torch, SWALR keeps a function in its state, and is refused by name.")
    assert_exact(Job, tmp_path, caplog, lambda job: job.average.state_dict())


def test_a_compiled_model_hears_nothing_and_resumes_without_its_wrapper(tmp_path, caplog):
    class Job(Loop):
        def bottom(self, run):
            self.model.eval()

    compiled = Job()
    compiled.model = torch.compile(compiled.model, backend="eager")
    compiled.train(tmp_path / "stopped", [StopAt(3)])
    (resumed := Job()).train(tmp_path / "stopped")
    (unbroken := Job()).train(tmp_path / "unbroken")
    assert_same(resumed.model.state_dict(), unbroken.model.state_dict())
    assert alarms(caplog) == []
