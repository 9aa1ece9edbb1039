"""Jobs that change their own structure as they train."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.optim.swa_utils import AveragedModel

import trainhooks as th
from tests.state.jobs import Box, Job, assert_exact, resumed, warnings_in
from tests.training import assert_same


class Layer(nn.Module):
    """Has the buffers ``a`` and ``b``, which ``change`` updates at each batch."""

    def __init__(self, start, change):
        super().__init__()
        self.change, self.start = change, start()
        for name, value in zip("ab", self.start, strict=False):
            self.register_buffer(name, value)

    def forward(self, x):
        self.change(self, x.detach())
        return x + sum(buffer.float().mean() for buffer in self.buffers() if buffer.numel())


def tie_then_add(layer, x):
    layer.b = layer.a
    layer.a.add_(x.mean())


def register_late(layer, x):
    if not hasattr(layer, "b"):
        layer.register_buffer("b", torch.zeros(4))
    layer.b.add_(x[0])


BUFFERS = {
    "integer to float": (lambda: [torch.tensor(0)], lambda m, x: setattr(m, "a", m.a * 0.9 + x.mean())),
    "half to double": (lambda: [torch.zeros(4).half()], lambda m, x: setattr(m, "a", m.a + x[0].double() / 3)),
    "starts as None": (lambda: [None], lambda m, x: setattr(m, "a", x.std(0) if m.a is None else m.a + x[0])),
    "becomes None": (lambda: [torch.ones(1), torch.ones(1)], lambda m, x: setattr(m, "b", None)),
    "grows": (lambda: [torch.ones(1, 4)], lambda m, x: setattr(m, "a", torch.cat([m.a, x]))),
    "is resized in place": (lambda: [torch.ones(1)], lambda m, x: m.a.resize_(len(m.a) + 1).fill_(x.mean())),
    "starts shared": (lambda: [torch.zeros(4)] * 2, lambda m, x: setattr(m, "a", m.a + x[0])),
    "starts expanded": (lambda: [torch.zeros(1).expand(4)], lambda m, x: setattr(m, "a", m.a + x[0])),
    "starts as an attribute": (lambda: [torch.ones(4)], lambda m, x: setattr(m, "a", m.a * x[0] + m.start[0])),
    "becomes shared": (lambda: [torch.zeros(4), torch.zeros(4)], tie_then_add),
    "is transposed": (lambda: [torch.zeros(4, 4)], lambda m, x: setattr(m, "a", (m.a.t() + x[:4]).contiguous().t())),
    "is registered late": (lambda: [torch.zeros(1)], register_late),
}


def forms(module):
    return {name: (value, value.stride()) for name, value in module.state_dict().items()}


@pytest.mark.parametrize("name", BUFFERS)
def test_buffer_that_the_model_reshapes_resumes_exactly(tmp_path, caplog, name):
    class Mine(Job):
        def make_model(self):
            return nn.Sequential(Layer(*BUFFERS[name]), nn.Linear(4, 2))

        def result(self):
            return forms(self.model)

    assert_exact(Mine, tmp_path, caplog)


@pytest.mark.parametrize("processor", [th.CheckpointProcessor, th.SafetensorsProcessor, th.ShardedProcessor])
@pytest.mark.parametrize("name", ["grows", "starts shared"])
def test_so_does_one_in_a_component_with_any_processor(tmp_path, caplog, name, processor):
    class Mine(Job):
        def make_model(self):
            return nn.Sequential(Layer(*BUFFERS[name]), nn.Linear(4, 2))

        def prepare(self):
            self.components["memory"] = Layer(*BUFFERS[name])

        def loss(self, x):
            return super().loss(self.components["memory"](x))

    assert_exact(Mine, tmp_path, caplog, processor=processor())


class CopyingBox(Box):
    def load_state_dict(self, state):
        self.queue.copy_(state["queue"])


class Holder:
    """Like most hand-written averages of a model, it is no module itself."""

    def __init__(self, module):
        self.module, self.state_dict, self.load_state_dict = module, module.state_dict, module.load_state_dict


@pytest.mark.parametrize("kind", [Box, CopyingBox])
@pytest.mark.parametrize("change", [lambda queue, x: torch.cat([queue, x]), lambda queue, x: queue[:1] + x[:1]])
def test_tensor_that_any_other_component_resizes_resumes_exactly(tmp_path, caplog, kind, change):
    class Mine(Job):
        def prepare(self):
            self.box = self.components["box"] = kind(queue=torch.ones(2, 4))

        def loss(self, x):
            self.box.queue = change(self.box.queue, x)
            return super().loss(x + self.box.queue.sum(0))

    assert_exact(Mine, tmp_path, caplog)


@pytest.mark.parametrize("hold", [Holder, lambda layer: {"layer": layer}], ids=["wrapper", "dict"])
@pytest.mark.parametrize("name", ["integer to float", "starts as None", "grows", "starts shared", "is registered late"])
def test_so_does_a_buffer_of_a_module_within_a_component(tmp_path, caplog, name, hold):
    class Mine(Job):
        def prepare(self):
            self.layer = Layer(*BUFFERS[name])
            self.components["holder"] = hold(self.layer)

        def loss(self, x):
            return super().loss(self.layer(x))

    assert_exact(Mine, tmp_path, caplog)


def test_best_weights_come_back_although_a_buffer_has_grown_since(tmp_path):
    model = Layer(*BUFFERS["grows"])
    with th.Run(tmp_path, model=model, hooks=[th.BestCheckpointHook("score", restore_best=True)]) as run:
        for epoch in run.epochs(3):
            model(torch.ones(2, 4))
            run.epoch_end({"score": -epoch})
    assert model.a.shape == (3, 4)


def test_buffer_that_a_new_launch_builds_in_another_shape_is_still_refused(tmp_path):
    with th.Run(tmp_path, model=nn.BatchNorm1d(3, affine=False)) as run:
        run.save()
    with pytest.raises(th.MismatchError, match="running_mean"), th.Run(tmp_path, model=nn.BatchNorm1d(4, affine=False)):
        pass


def test_model_that_the_job_casts_midway_resumes_in_that_dtype(tmp_path, caplog):
    class Mine(Job):
        def make_optimizer(self):
            return torch.optim.SGD(self.model.parameters(), lr=0.1)

        def at_top(self, epoch):
            if epoch == 1:
                self.model.double()

    assert_exact(Mine, tmp_path, caplog)


class Unfreezing(Job):
    def make_optimizer(self):
        self.model[0].requires_grad_(False)
        return torch.optim.AdamW(self.model[1].parameters(), lr=0.05)

    def at_top(self, epoch):
        if epoch == 1:
            self.model[0].requires_grad_(True)
            self.optimizer.add_param_group({"params": self.model[0].weight, "lr": 0.01})
            self.optimizer.add_param_group({"params": iter([self.model[0].bias]), "weight_decay": 0.0})


class UnfreezingWhatIsLacking(Unfreezing):
    def at_top(self, epoch):
        if epoch == 1:
            known = {value for group in self.optimizer.param_groups for value in group["params"]}
            lacking = [value.requires_grad_() for value in self.model.parameters() if value not in known]
            self.optimizer.add_param_group({"params": lacking})


class UnfreezingWithSchedule(Unfreezing):
    def prepare(self):
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.9)


@pytest.mark.parametrize("kind", [Unfreezing, UnfreezingWhatIsLacking, UnfreezingWithSchedule])
def test_groups_added_midway_are_added_again(tmp_path, caplog, kind):
    job = assert_exact(kind, tmp_path, caplog)
    assert all(group["params"] for group in job.optimizer.param_groups)
    assert "add_param_group" not in vars(job.optimizer)


def test_refused_resume_takes_back_what_it_had_rebuilt(tmp_path):
    class Mine(Unfreezing):
        def make_model(self):
            return nn.Sequential(nn.Linear(4, 4), nn.Sequential(Layer(*BUFFERS["grows"]), nn.Linear(4, 2)))

    Mine().train(tmp_path, stop=5)
    job = Mine()
    job.components["surplus"] = {}
    with pytest.raises(th.MismatchError, match="surplus"):
        job.train(tmp_path)
    assert_same(job.model.state_dict(), Mine().model.state_dict())
    assert_same(job.optimizer.state_dict(), Mine().optimizer.state_dict())
    assert not job.model[0].weight.requires_grad


def widen(job):
    job.model[1] = nn.Linear(4, 3)


def add_loose_parameter(job):
    job.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(1))]})


def replace_weight(job):
    job.model[0].weight = nn.Parameter(torch.ones(4, 4))


LOST = {
    "0.weight_orig is new": lambda job: prune.l1_unstructured(job.model[0], "weight", 0.5),
    "0.parametrizations.weight.original0 is new": lambda job: parametrizations.weight_norm(job.model[0]),
    "1.weight has gone from shape (2, 4) to (3, 4)": widen,
    "2.weight is new": lambda job: job.model.append(nn.Linear(2, 2)),
    "1.bias is gone": lambda job: setattr(job.model[1], "bias", None),
    "group 1 is new": add_loose_parameter,
    "group 0 has other parameters": replace_weight,
    "components['stats']['best'] is a new Linear": lambda job: job.components["stats"].update(best=nn.Linear(1, 1)),
}


@pytest.mark.parametrize("problem", LOST)
def test_change_that_cannot_be_rebuilt_is_named_once_at_the_next_save(tmp_path, caplog, problem):
    job = Job()
    job.components["stats"] = {}
    with job.open(tmp_path) as run:
        run.save()
        assert not warnings_in(caplog)
        LOST[problem](job)
        for _ in range(2):
            run.save()
            (warning,) = [text for text in warnings_in(caplog) if problem in text]
    assert "before the Run" in warning


def test_job_that_follows_the_remedy_for_pruning_is_exact(tmp_path, caplog):
    class Mine(Job):
        def make_model(self):
            model = super().make_model()
            prune.identity(model[0], "weight")
            return model

        def at_top(self, epoch):
            if epoch:
                prune.random_unstructured(self.model[0], "weight", 0.3)

    assert_exact(Mine, tmp_path, caplog)


def test_weights_that_the_top_of_a_resumed_epoch_changes_again_are_named(tmp_path, caplog):
    class Mine(Job):
        def at_top(self, epoch):
            self.model[1].weight.data.mul_(0.5)

    resumed(Mine, tmp_path, stops=[4])
    (warning,) = warnings_in(caplog)
    assert "1.weight" in warning and "progress.batch == 0" in warning


def test_lazy_layers_and_an_average_of_the_model_are_no_change(tmp_path, caplog):
    class Mine(Job):
        def prepare(self):
            self.components["ema"] = AveragedModel(self.model)

        def make_model(self):
            return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4))

        def step(self, x):
            super().step(x)
            self.components["ema"].update_parameters(self.model)

        def result(self):
            return self.components["ema"].state_dict()

    class Lazy(Job):
        def make_model(self):
            return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d())

    assert_exact(Lazy, tmp_path / "lazy", caplog)
    assert_exact(Mine, tmp_path / "ema", caplog)
