"""State that is in no state dict comes back, through a stop at every step and every epoch's end."""

import copy
import enum
import functools
import random
from collections import OrderedDict, defaultdict, deque, namedtuple
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torchmetrics import MaxMetric, MeanMetric, MetricCollection
from torchmetrics.classification import BinaryAUROC, BinaryPrecision, BinaryRecall

import trainhooks as th
from tests.state import jobs
from tests.state.audit.loops import Loop, assert_exact, in_pieces
from tests.training import assert_same

Pair = namedtuple("Pair", "low high")
Phase = enum.Enum("Phase", "ONE TWO THREE")


class Slotted:
    __slots__ = ("count",)

    def __init__(self):
        self.count = 0


class Holder(nn.Module):
    """``use`` changes what the layer holds, and returns a number that training depends on."""

    def __init__(self, make, use):
        super().__init__()
        self.held, self.use = make(), use

    def forward(self, x):
        return x * (1 + 0.1 * float(self.use(self, x.detach())))


def replacing(new, read=float):
    def use(layer, x):
        layer.held = new(layer.held, x)
        return read(layer.held)

    return use


def counting(get):
    def use(layer, x):
        get(layer.held).count += 1
        return get(layer.held).count

    return use


def tallying(layer, x):
    layer.held[int(x.sum() > 0)] += 1
    return max(layer.held.values())


def least_recently_used(layer, x):
    layer.held.move_to_end(next(iter(layer.held)))
    return next(iter(layer.held))


def through_data(layer, x):
    layer.held.data[0] += 1
    return layer.held[0]


def lazily(make, draw):
    return replacing(lambda held, x: make() if held is None else held, draw)


def closing_over(generator):
    return lambda: generator.random()


def on_the_parameter(layer, x):
    layer.held.shadow = getattr(layer.held, "shadow", 0) + x.mean()
    return layer.held.shadow


class CountingHook:
    def __init__(self):
        self.calls = 0

    def __call__(self, module, inputs, output):
        self.calls += 1
        return self.calls


def hooked():
    (layer := nn.Identity()).register_forward_hook(CountingHook())
    return layer


KINDS = {
    "number": (int, replacing(lambda held, x: held + 1)),
    "flag": (bool, replacing(lambda held, x: not held)),
    "tensor": (lambda: torch.zeros(()), replacing(lambda held, x: 0.5 * held + x.mean())),
    "tensor from None": (lambda: None, replacing(lambda held, x: x.mean() + (0 if held is None else held))),
    "tensor in place": (lambda: torch.zeros(()), lambda layer, x: layer.held.add_(x.mean())),
    "tensor through data": (lambda: torch.zeros(10_000), through_data),
    "array": (lambda: np.zeros(2), lambda layer, x: np.add(layer.held, 1, out=layer.held)[0]),
    "list of tensors": (list, lambda layer, x: layer.held.append(x.mean()) or sum(layer.held)),
    "long list": (lambda: [0] * 5000, lambda layer, x: layer.held.insert(7, 1) or sum(layer.held)),
    "shrinking dict": (lambda: dict.fromkeys(range(9)), lambda layer, x: layer.held.popitem()[0]),
    "deque": (lambda: deque(maxlen=3), lambda layer, x: layer.held.append(x.mean()) or sum(layer.held)),
    "set": (set, lambda layer, x: layer.held.add(len(layer.held)) or len(layer.held)),
    "defaultdict": (lambda: defaultdict(lambda: 0), tallying),
    "order of a dict": (lambda: OrderedDict.fromkeys(range(4)), least_recently_used),
    "named tuple": (lambda: Pair(0, 1), replacing(lambda held, x: Pair(held.high, sum(held)), sum)),
    "enum": (lambda: Phase.ONE, replacing(lambda held, x: Phase(held.value % 3 + 1), lambda held: held.value)),
    "slots": (Slotted, counting(lambda held: held)),
    "deep": (lambda: {"a": [(SimpleNamespace(count=0),)]}, counting(lambda held: held["a"][0][0])),
    "torch generator": (torch.Generator, lambda layer, x: torch.rand((), generator=layer.held)),
    "python generator": (lambda: random.Random(1), lambda layer, x: layer.held.gauss(0, 1)),
    "legacy generator": (lambda: np.random.RandomState(1), lambda layer, x: layer.held.randn()),
    "generator from None": (lambda: None, lazily(lambda: np.random.default_rng(1), lambda held: held.random())),
    "generator in a closure": (lambda: closing_over(random.Random(1)), lambda layer, x: layer.held()),
    "generator in a partial": (
        lambda: functools.partial(torch.rand, (), generator=torch.Generator()),
        lambda layer, x: layer.held(),
    ),
    "generator behind a method": (lambda: np.random.default_rng(1).normal, lambda layer, x: layer.held()),
    "attribute of a parameter": (lambda: nn.Parameter(torch.ones(())), on_the_parameter),
    "attribute of a class": (lambda: type("Shared", (), {"count": 0})(), counting(type)),
    "hook with state": (hooked, lambda layer, x: layer.held(1)),
    "scaler": (
        lambda: torch.amp.GradScaler("cpu", init_scale=1.0),
        lambda layer, x: layer.held.update(layer.held.scale(torch.ones(())).item() + 1) or layer.held.get_scale(),
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_what_a_layer_keeps_in_an_attribute_comes_back(tmp_path, caplog, kind):
    assert_exact(lambda: Loop(functools.partial(Holder, *KINDS[kind])), tmp_path, caplog)


class Recurrent(nn.Module):
    def forward(self, x):
        if not hasattr(self, "steps"):
            self.register_buffer("steps", torch.zeros(()), persistent=False)
            self.hidden = torch.zeros(20_000, 4)
        self.steps += 1
        self.hidden = self.hidden.detach() + x.mean(0) / self.steps
        return x + self.hidden.mean(0)


class Bank(nn.Module):
    def __init__(self):
        super().__init__()
        self.queue = torch.zeros(100_000, 4)

    def forward(self, x):
        self.queue = torch.cat([x.detach(), self.queue[:-4]])
        return x + self.queue.sum(0)


class Projection(nn.Module):
    matrix = None

    def forward(self, x):
        if self.matrix is None:
            self.matrix = torch.randn(100_000, 4)
        return x + self.matrix[0]


@pytest.mark.parametrize("layer", [Recurrent, Bank, Projection])
def test_large_state_is_not_taken_for_a_cache(tmp_path, caplog, layer):
    assert_exact(lambda: Loop(layer), tmp_path, caplog)


class Momentum(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.by_parameter, self.by_id, self.next, self.done = {}, {}, None, set()
        self.inner = torch.optim.Adam(self.param_groups[0]["params"][:2])

    @torch.no_grad()
    def step(self):
        self.inner.step()
        self.inner.param_groups[0]["lr"] *= 0.9
        parameters = self.param_groups[0]["params"]
        for p in parameters:
            p -= 0.01 * self.by_parameter.setdefault(p, torch.zeros_like(p)).mul_(0.9).add_(p.grad)
            p -= 0.01 * self.by_id.setdefault(id(p), torch.zeros_like(p)).add_(p.grad)
        if self.next is not None:
            self.next.mul_(0.5)
            self.done.add(self.next)
        self.next = next(p for p in parameters if p not in self.done)


def test_an_optimizer_that_keys_by_parameter_and_hides_another_comes_back(tmp_path, caplog):
    class Job(Loop):
        def make_optimizer(self):
            return Momentum(self.model.parameters())

    assert_exact(Job, tmp_path, caplog)


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature, self.is_fresh, self.dice = 1.0, False, random.Random(0)

    def forward(self, x):
        factor, self.is_fresh = 2 if self.is_fresh else 1, False
        return x.tanh() * factor + x.square() * self.temperature


class TopOfTheEpoch(Loop):
    def top(self, epoch):
        self.layer.temperature *= 0.5
        self.layer.is_fresh = True
        self.shift = self.layer.dice.random()

    def step(self, x):
        super().step(x + self.shift)


class FrozenInTheBlock(Loop):
    def before_the_loop(self):
        self.model[0].requires_grad_(False)
        self.layer.temperature += 1

    def top(self, epoch):
        if epoch == 1:
            self.model[0].requires_grad_(True)
            self.model[2].eval()


class MadeInTheBlock(Loop):
    def before_the_loop(self):
        self.model.counter = Slotted()
        self.model.shape = lambda x: x * 2

    def top(self, epoch):
        self.model.turns = SimpleNamespace(count=0)

    def step(self, x):
        self.model.counter.count += 1
        self.model.turns.count += 1
        super().step(self.model.shape(x) + self.model.counter.count**self.model.turns.count)


class StaysInEval(Loop):
    def bottom(self, run):
        self.model.eval()


class ResetsAfterTheEpoch(Loop):
    def build(self):
        self.model.total, self.model.values = 0.0, []
        self.loss, self.best = MeanMetric(), MaxMetric()
        self.arguments["components"] = {"loss": self.loss, "best": self.best}

    def step(self, x):
        self.loss.update(x.mean())
        self.best.update(x.max())
        self.model.total += 1
        self.model.values.append(1)
        super().step(x * self.loss.compute() + self.best.compute() * self.model.total + len(self.model.values))

    def bottom(self, run):
        self.model.eval()
        run.epoch_end()
        self.model.train()
        self.loss.reset()
        self.model.values.clear()
        self.model.total = 0.0
        if run.should_stop:
            self.best.reset()


@pytest.mark.parametrize("loop", [TopOfTheEpoch, FrozenInTheBlock, MadeInTheBlock, StaysInEval, ResetsAfterTheEpoch])
def test_code_that_a_resume_repeats_or_skips_does_no_harm(tmp_path, caplog, loop):
    assert_exact(lambda: loop(Annealed), tmp_path, caplog)


def test_metrics_that_share_their_sums_or_keep_lists_come_back(tmp_path, caplog):
    class Job(Loop):
        def build(self):
            self.metrics = MetricCollection([BinaryPrecision(), BinaryRecall(), BinaryAUROC()])
            self.arguments["per_rank_components"] = {"metrics": self.metrics}

        def step(self, x):
            self.metrics.update(x[:, 0].sigmoid(), (x[:, 1] > 0).long())
            super().step(x)

    assert_exact(Job, tmp_path, caplog, lambda job: job.metrics.compute())


def test_a_hook_and_a_component_get_back_what_their_state_leaves_out(tmp_path, caplog):
    class Forgetful(th.Hook):
        saved = forgotten = 0

        def after_step(self, context):
            self.saved, self.forgotten = self.saved + 1, self.forgotten + 1

        def state_dict(self):
            return {"saved": self.saved}

        def load_state_dict(self, state):
            self.saved = state["saved"]

    class Job(Loop):
        def train(self, directory, hooks=()):
            self.hook, self.part = Forgetful(), Forgetful()
            return super().train(directory, [self.hook, *hooks], components={"part": self.part})

        def step(self, x):
            self.part.after_step(None)

    assert_exact(Job, tmp_path, caplog, lambda job: [vars(job.hook), vars(job.part)])


def test_a_setting_that_the_job_never_changed_is_the_new_launch_s(tmp_path):
    class Job(Loop):
        def step(self, x):
            self.model.settings["calls"] += 1

    def launch(rate):
        job = Job(lambda: nn.Dropout(rate))
        job.model.settings = {"calls": 0, "rate": rate}
        return job

    in_pieces(lambda: launch(0.1), tmp_path)
    (later := launch(0.5)).train(tmp_path)
    assert (later.layer.p, later.model.settings) == (0.5, {"calls": 6, "rate": 0.5})


def test_a_class_that_collates_gets_back_its_own_counter(tmp_path, caplog):
    class Job(Loop):
        def build(self):
            class Batch:
                made = 0

                def __init__(self, samples):
                    Batch.made += 1
                    self.x = torch.stack(samples) * Batch.made

            self.loader.collate_fn = Batch

        def step(self, batch):
            super().step(copy.copy(batch).x)

    assert_exact(Job, tmp_path, caplog)


def test_a_loop_without_epochs_keeps_a_layer_that_it_unfroze(tmp_path):
    def launch(folder, until):
        job = Loop()
        with th.Run(tmp_path / folder, model=job.model, optimizer=job.optimizer) as run:
            job.model[0].requires_grad_(False)
            for x in run.batches(list(job.loader.dataset.split(2))):
                if run.progress.step == 1:
                    job.model[0].requires_grad_(True)
                job.step(x)
                run.step_end()
                if run.progress.step == until:
                    run.save()
                    break
        return job.model.state_dict()

    launch("stopped", 2)
    assert_same(launch("stopped", 4), launch("unbroken", 4))


@pytest.mark.parametrize("begins_as_none", [False, True])
def test_a_saved_tensor_that_the_job_hands_to_a_layer_is_shared_again(tmp_path, caplog, begins_as_none):
    class Masked(jobs.Job):
        def prepare(self):
            self.components["masks"] = self.masks = jobs.Box(mask=torch.ones(4))
            vars(self.model).update({"mask": None} if begins_as_none else {})

        def loss(self, x):
            shared = getattr(self.model, "mask", None)
            return super().loss(x if shared is None else x * shared)

        def step(self, x):
            super().step(x)
            self.model.mask = self.masks.mask = self.masks.mask * torch.rand(4)

    jobs.assert_exact(Masked, tmp_path, caplog)
