"""What the objects hold after a resume is what was stored, or the resume says where it is not."""

import collections
import copy
import pickle
import time

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel

import trainhooks as th
from tests.state.jobs import Box, Job, assert_exact, resumed, warnings_in
from tests.training import assert_same


class Copying(Box):
    """Loads as a module does, into the tensors that it has."""

    def load_state_dict(self, state):
        for name, value in state.items():
            getattr(self, name).copy_(value)


class Cloning(Box):
    def load_state_dict(self, state):
        for name, value in state.items():
            setattr(self, name, value.clone() if isinstance(value, torch.Tensor) else copy.deepcopy(value))


class Odd(torch.optim.Optimizer):
    """Its state has all that torch's load_state_dict harms."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            if not (state := self.state[p]):
                state.update(
                    sign="minus", recent=collections.deque(maxlen=2), counts=np.zeros(2), steps=torch.tensor(0)
                )
                state["full"] = collections.defaultdict(list, master=[p.float().clone()])
            state["recent"].append(p.grad.float() / 3)
            state["counts"] += 1
            state["steps"] += 1
            change = sum(state["recent"]) * {"minus": -0.1}[state["sign"]] / state["counts"][0]
            p.copy_(state["full"]["master"][0].add_(change))


def test_optimizer_state_of_any_form_outlasts_torchs_load(tmp_path, caplog):
    class Mine(Job):
        def make_optimizer(self):
            return Odd(self.model.bfloat16().parameters())

        def result(self):
            return [(state["full"], state["steps"], list(state["recent"])) for state in self.optimizer.state.values()]

    assert_exact(Mine, tmp_path, caplog)


def test_wrapper_still_shares_its_groups_with_the_optimizer_inside(tmp_path, caplog):
    class Wrapper(torch.optim.Optimizer):
        def __init__(self, parameters):
            super().__init__(parameters, {"lr": 0.05})
            self.inner = torch.optim.Adam(self.param_groups)
            self.param_groups, self.state = self.inner.param_groups, self.inner.state

        def step(self):
            self.inner.step()

    class Mine(Job):
        def make_optimizer(self):
            return Wrapper(self.model.parameters())

        def prepare(self):
            self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.8)

    assert_exact(Mine, tmp_path, caplog)


@pytest.mark.parametrize("start", [torch.int64, torch.float16])
def test_dtype_that_a_component_would_cast_away_is_put_right(tmp_path, caplog, start):
    class Mine(Job):
        def prepare(self):
            self.box = self.components["box"] = Copying(mean=torch.zeros(4, dtype=start))

        def loss(self, x):
            self.box.mean = self.box.mean * 0.9 + x[0]
            return super().loss(x - self.box.mean)

    assert_exact(Mine, tmp_path, caplog)


@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("kind", [Box, Cloning])
def test_views_of_one_buffer_are_views_again(tmp_path, caplog, kind, background):
    class Mine(Job):
        def prepare(self):
            self.box = self.components["box"] = kind()

        def loss(self, x):
            if not vars(self.box):
                self.box.flat = torch.zeros(4, 4)
                self.box.row, self.box.column = self.box.flat[1], self.box.flat[:, 2]
                self.box.weight = self.model[0].weight.detach()[1]
            self.box.row.add_(x[0])
            return super().loss(x + self.box.flat.sum(0) + self.box.column + self.box.weight.clone())

    job = assert_exact(Mine, tmp_path, caplog, background=background)
    assert job.box.column.stride() == (4,)


@pytest.mark.parametrize("kind", [Box, Cloning])
def test_values_that_the_script_holds_too_stay_the_same_objects(tmp_path, caplog, kind):
    class Mine(Job):
        def prepare(self):
            self.history, self.total, self.counts = [], torch.zeros(4), np.zeros(1)
            self.components["box"] = kind(history=self.history, total=self.total, more={"counts": self.counts})

        def loss(self, x):
            self.history.append(x[0, 0].item())
            self.total += x[0]
            self.counts += 1
            return super().loss(x)

        def result(self):
            box = self.components["box"]
            return self.history, self.total, self.counts.tolist(), box.history, box.total

    assert_exact(Mine, tmp_path, caplog)


def test_list_that_two_components_come_to_share_is_one_again(tmp_path, caplog):
    class Mine(Job):
        def prepare(self):
            self.components = {"writer": Box(losses=None), "reader": Cloning(losses=None)}

        def loss(self, x):
            writer, reader = self.components.values()
            if writer.losses is None:
                writer.losses = reader.losses = []
            writer.losses.append(1.0)
            return super().loss(x * len(reader.losses))

    assert_exact(Mine, tmp_path, caplog)


def test_value_that_the_job_replaced_does_not_overwrite_the_one_it_began_with(tmp_path, caplog):
    class Mine(Job):
        def prepare(self):
            self.start = torch.ones(4)
            self.components["stats"] = {"mean": self.start}

        def loss(self, x):
            stats = self.components["stats"]
            stats["mean"] = stats["mean"] + x[0]
            return super().loss(x * self.start + stats["mean"])

    assert_exact(Mine, tmp_path, caplog)


class Forgetful(Box):
    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("start", "saved", "problem"),
    [
        (0, 3, "['value'] is 0, and was 3"),
        ([], [1], "['value'] has 0 items, and had 1"),
        ({}, {"a": 1}, "['value']['a'] is gone"),
        (None, 1.5, "['value'] is None, and was of type float"),
        (torch.zeros(2), torch.ones(2), "['value'] has other values"),
        (torch.zeros(2), torch.zeros(3), "['value'] has shape (2,), and had (3,)"),
    ],
)
def test_what_a_load_leaves_out_is_named(tmp_path, start, saved, problem):
    model, processor = nn.Linear(1, 1), th.CheckpointProcessor()
    processor.save_checkpoints(th.TrainingState(model, components={"box": Box(value=saved)}), tmp_path / "one")
    report = processor.load_checkpoints(tmp_path, th.TrainingState(model, components={"box": Forgetful(value=start)}))
    (caveat,) = report.caveats
    assert f"components['box']{problem}" in caveat


def test_state_with_a_clock_resumes_with_a_warning(tmp_path, caplog):
    class Clock:
        def state_dict(self):
            return {"saved_at": time.time_ns()}

        def load_state_dict(self, state):
            pass

    class Mine(Job):
        def prepare(self):
            self.components["clock"] = Clock()

    assert resumed(Mine, tmp_path, stops=[4]).run.progress.step == 9
    (warning,) = warnings_in(caplog)
    assert "components['clock']['saved_at']" in warning


def test_extra_state_that_a_layer_does_not_take_back_is_named(tmp_path, caplog):
    class Counting(nn.Linear):
        calls = 0

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            pass

    for calls in (5, 0):
        model = Counting(1, 1)
        model.calls = calls
        with th.Run(tmp_path, model=model) as run:
            run.save()
    assert "model['_extra_state']['calls'] is 0, and was 5" in caplog.text


@pytest.mark.parametrize(("first", "then"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)])
def test_launch_that_chooses_another_dtype_trains_on_in_it(tmp_path, caplog, first, then):
    class Mine(Job):
        def __init__(self, dtype):
            self.dtype = dtype
            super().__init__()

        def make_model(self):
            return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(self.dtype)

        def prepare(self):
            self.components = {"ema": AveragedModel(self.model), "box": Copying(mean=torch.ones(1, dtype=self.dtype))}

    Mine(first).train(tmp_path, stop=4)
    job = Mine(then).train(tmp_path)
    moments = [state["exp_avg"] for state in job.optimizer.state.values()]
    tensors = [*job.model.parameters(), job.model[1].running_mean, *moments, job.components["box"].mean]
    assert {tensor.dtype for tensor in tensors} == {then}
    (warning,) = warnings_in(caplog)
    assert "stored in another dtype" in warning


def test_refused_load_leaves_components_with_the_objects_that_they_had(tmp_path):
    class Refusing(Box):
        def load_state_dict(self, state):
            raise ValueError("no")

    def state(history, last):
        components = {"box": Box(history=history), "ema": nn.BatchNorm1d(1), "last": last}
        return th.TrainingState(nn.Linear(1, 1), components=components)

    saved, live = state([1, 2], Box()), state(history := [0], Refusing())
    saved.components["ema"].running_mean += 1
    th.CheckpointProcessor().save_checkpoints(saved, tmp_path / "one")
    with pytest.raises(th.MismatchError, match="components\\['last'\\]"):
        th.CheckpointProcessor().load_checkpoints(tmp_path, live)
    assert live.components["box"].history is history and history == [0]
    assert live.components["ema"].running_mean == 0


def test_resume_writes_into_the_tensors_that_a_captured_graph_would_hold(tmp_path):
    class Mine(Job):
        def make_optimizer(self):
            return torch.optim.AdamW(self.model.parameters(), lr=torch.tensor(0.05))

        def tensors(self):
            moments = [value for state in self.optimizer.state.values() for value in state.values()]
            return [*moments, *(value.grad for value in self.model.parameters()), self.optimizer.param_groups[0]["lr"]]

    saved, job = Mine(), Mine()
    with saved.open(tmp_path) as run:
        saved.step(torch.ones(2, 4))
        saved.optimizer.param_groups[0]["lr"].mul_(0.5)
        saved.loss(torch.ones(2, 4)).backward()
        run.save()
    job.loss(torch.zeros(2, 4)).backward()
    job.optimizer.step()
    warmed_up = job.tensors()
    with job.open(tmp_path):
        assert [tensor.data_ptr() for tensor in job.tensors()] == [tensor.data_ptr() for tensor in warmed_up]
        assert_same(job.tensors(), saved.tensors())


@pytest.mark.parametrize("has_stepped", [True, False])
def test_gradients_that_overflowed_are_stored_only_until_the_scaler_has_seen_them(tmp_path, has_stepped):
    job, scaler = Job(), torch.amp.GradScaler("cpu")
    job.components["scaler"] = scaler
    with job.open(tmp_path) as run:
        scaler.scale(job.loss(torch.ones(2, 4)) * torch.inf).backward()
        if has_stepped:
            scaler.step(job.optimizer)
            scaler.update()
            assert pickle.loads(pickle.dumps(scaler)).get_scale() == scaler.get_scale()
        run.save()
    (own,) = torch.load(tmp_path / "iter_0_trainer_state.pth", weights_only=True)["ranks"]
    assert len(own["gradients"]) == (0 if has_stepped else 4)
    assert "step" not in vars(scaler)


def test_a_difference_that_cannot_be_put_right_is_an_error_if_the_audit_says_so(tmp_path):
    class Forgetful(dict):
        def state_dict(self):
            return {"count": self["count"] + 1}

        def load_state_dict(self, state):
            self["count"] = state["count"]

    class Counting(Job):
        def prepare(self):
            self.components["meter"] = Forgetful(count=0)

    Counting().train(tmp_path, 4, audit="error")
    with pytest.raises(th.UsageError, match=r"components\['meter'\]\['count'\] is 2, and was 1"):
        Counting().train(tmp_path, audit="error")
    assert Counting().train(tmp_path).run.progress.step == 9
