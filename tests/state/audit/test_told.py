"""What cannot be stored is named, once; and what is stored cannot do harm."""

import gc
import itertools
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

import trainhooks as th
from tests.state.audit.loops import Loop, in_pieces, stored
from tests.training import StopAt, alarms, names


class Stepping(nn.Module):
    def __init__(self, make=itertools.count):
        super().__init__()
        self.numbers, self.calls = make(), 0

    def forward(self, x):
        self.calls += 1
        return x + next(self.numbers)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x


class SwapsOnce(Loop):
    def top(self, epoch):
        if epoch == 1:
            self.model[1] = nn.GELU()


@pytest.mark.parametrize(
    "make", [itertools.count, lambda: itertools.cycle([1, 2]), lambda: iter(range(99)), lambda: (n for n in range(99))]
)
def test_an_iterator_is_named_once_after_the_first_step(tmp_path, caplog, make):
    Loop(lambda: Stepping(make)).train(tmp_path)
    (message,) = alarms(caplog)
    assert message.startswith("model.1.numbers has changed") and "trainhooks_ignore" in message


def test_a_swapped_layer_is_named_at_the_next_save_and_at_each_resume(tmp_path, caplog):
    SwapsOnce().train(tmp_path, [StopAt(5)])
    SwapsOnce().train(tmp_path)
    first, second = alarms(caplog)
    assert first.startswith("model.1 has changed") and "GELU" in first
    assert second.startswith("The checkpoint lacks model.1,")


def test_a_hook_that_one_epoch_adds_is_named_at_the_next_save(tmp_path, caplog):
    class Job(Loop):
        def top(self, epoch):
            if epoch == 1:
                self.layer.register_forward_hook(lambda module, inputs, output: 2 * output)

    Job().train(tmp_path)
    assert [message.startswith("model.1.hooks[forward 0] has changed") for message in alarms(caplog)] == [True]


@pytest.mark.parametrize(
    ("make", "use"),
    [(np.random.PCG64, lambda bits: bits.random_raw()), (np.random.SeedSequence, lambda seeds: seeds.spawn(1))],
)
def test_numpy_s_other_sources_of_randomness_are_named(tmp_path, caplog, make, use):
    class Job(Loop):
        def build(self):
            self.model.source = make(0)

        def step(self, x):
            use(self.model.source)

    Job().train(tmp_path)
    assert [message.startswith("model.source has changed") for message in alarms(caplog)] == [True]


def test_a_function_that_only_the_first_epoch_sets_is_missed_at_the_resume(tmp_path, caplog):
    class Job(Loop):
        def top(self, epoch):
            if epoch == 0:
                self.model.activation = torch.tanh

    Job().train(tmp_path, [StopAt(3)])
    Job().train(tmp_path)
    assert ["model.activation" in message for message in alarms(caplog)] == [True]


def test_a_cache_that_comes_out_different_is_named(tmp_path, caplog):
    class FromTheFirstBatch(nn.Module):
        table = None

        def forward(self, x):
            if self.table is None:
                self.table = torch.full((300_000,), x.sum().item())
            return x

    Loop(FromTheFirstBatch).train(tmp_path, [StopAt(3)])
    Loop(FromTheFirstBatch).train(tmp_path)
    assert ["model.1.table was left out" in message for message in alarms(caplog)] == [True]


def test_a_reset_that_a_resume_would_skip_is_named(tmp_path, caplog):
    class Job(Loop):
        def step(self, x):
            self.layer.update(x.mean())

        def bottom(self, run):
            run.epoch_end()
            for metric in [self.layer]:
                metric.reset()

    Job(MeanMetric).train(tmp_path)
    assert ["call run.epoch_end() last" in message for message in alarms(caplog)] == [True]


def test_an_attribute_can_be_left_alone(tmp_path, caplog):
    class Ignoring(Stepping):
        trainhooks_ignore = ("numbers", "calls")

    Loop(Ignoring).train(tmp_path)
    assert alarms(caplog) == stored(th.list_checkpoints(tmp_path)[-1]) == []


def test_error_mode_saves_before_it_raises_and_refuses_the_resume(tmp_path):
    with pytest.raises(th.UsageError, match="model.1.numbers.*audit='warn'.*saved at step 1"):
        Loop(Stepping).train(tmp_path, audit="error")
    with pytest.raises(th.UsageError, match="checkpoint lacks model.1.numbers"):
        Loop(Stepping).train(tmp_path, audit="error")
    assert names(tmp_path) == ["iter_1"]


def test_error_mode_finishes_the_save_that_made_the_finding(tmp_path):
    with pytest.raises(th.UsageError, match="model.1 has changed.*saved at step 4"):
        SwapsOnce().train(tmp_path, audit="error", background=True)
    assert names(tmp_path) == ["epoch_1", "epoch_2"]


def test_the_setting_covers_loaders_too(tmp_path, caplog):
    def launch(audit):
        job = Loop()
        job.loader = DataLoader(torch.randn(8, 4), 4, num_workers=1, persistent_workers=True)
        job.train(tmp_path / audit, audit=audit)

    launch("off")
    assert alarms(caplog) == []
    with pytest.raises(th.UsageError, match="may not be exact.*saved at step 1"):
        launch("error")


@pytest.mark.parametrize("off", ["off", False])
def test_off_neither_looks_nor_restores(tmp_path, caplog, off):
    assert in_pieces(lambda: Loop(Stepping), tmp_path, audit=off).layer.calls == 0
    assert alarms(caplog) == []


def test_another_setting_is_refused(tmp_path):
    with pytest.raises(th.UsageError, match="audit must be 'warn', 'error' or 'off', not 'loud'"):
        th.Run(tmp_path, model=nn.Linear(1, 1), audit="loud")


def test_a_launch_whose_objects_lack_the_attribute_is_told_and_trains_on(tmp_path, caplog):
    Loop(Counting).train(tmp_path, [StopAt(3)])
    assert (job := Loop()).train(tmp_path)
    assert not hasattr(job.layer, "calls")
    assert ["holds model.1.calls" in message for message in alarms(caplog)] == [True]


def test_a_refused_load_restores_nothing(tmp_path):
    Loop(Counting).train(tmp_path, [StopAt(3)])
    with pytest.raises(th.MismatchError):
        (job := Loop(Counting)).train(tmp_path, components={"new": nn.Linear(1, 1)})
    assert job.layer.calls == 0


def rewriting(audit):
    class Rewriting(th.CheckpointProcessor):
        def load_trainer_state(self, file):
            state = super().load_trainer_state(file)
            state["ranks"][0]["audit"] = audit
            return state

    return Rewriting()


def test_a_stored_path_reaches_no_code(tmp_path, caplog):
    class Guarded(Counting):
        @property
        def door(self):
            raise AssertionError("A property was called.")

        @door.setter
        def door(self, value):
            raise AssertionError("A property was set.")

    paths = [("door", "x"), ("__class__", "calls"), ("__class__",), ("forward",), ("_forward_hooks",)]
    Loop(Guarded).train(tmp_path, [StopAt(3)])
    processor = rewriting({"stored": [(("model", "1", *path), ("value", 1), True) for path in paths]})
    assert Loop(Guarded).train(tmp_path, processor=processor)
    assert len(alarms(caplog)) == len(paths)


@pytest.mark.parametrize("audit", [{"stored": [1]}, {"other": []}, {"stored": [(("model", 1), ("value", 1), True)]}])
def test_a_record_that_cannot_be_read_is_refused(tmp_path, audit):
    Loop().train(tmp_path, [StopAt(1)])
    with pytest.raises(th.FormatError, match="audit stored"):
        Loop().train(tmp_path, processor=rewriting(audit))


def test_an_optimizer_that_is_left_out_is_not_stored_by_the_audit(tmp_path):
    job = Loop(Counting)
    job.arguments["hooks"] = [th.CheckpointHook(save_optimizers=False)]
    job.train(tmp_path / "light")
    assert stored(th.list_checkpoints(tmp_path / "light")[-1]) == [("model", "1", "calls")]


def test_no_sample_of_a_data_set_is_looked_into(tmp_path):
    class OwnDataset:
        def __init__(self):
            self.samples = [torch.zeros(4) for _ in range(8)]

        def __getitem__(self, index):
            return self.samples[index]

    class Job(Loop):
        def build(self):
            self.model.data, self.model.own = TensorDataset(torch.zeros(3)), OwnDataset()
            self.model.long_list = [SimpleNamespace(uses=0) for _ in range(5000)]
            self.model.loader = self.loader = DataLoader([torch.zeros(4) for _ in range(8)], 4)

        def step(self, x):
            for sample in (self.model.data.tensors[0], self.model.own[0], self.loader.dataset[0]):
                sample.add_(1)
            self.model.long_list[0].uses += 1

    Job().train(tmp_path)
    assert stored(th.list_checkpoints(tmp_path)[-1]) == []


def test_the_model_is_freed_without_a_collection(tmp_path):
    Loop(Stepping).train(tmp_path, [StopAt(3)])
    gc.disable()
    try:
        (job := Loop(Stepping)).train(tmp_path)
        alive = [weakref.ref(item) for item in (job.model, job.layer, job.model[0].weight, job.optimizer)]
        del job
        assert [item() for item in alive] == [None] * 4
    finally:
        gc.enable()


@pytest.mark.parametrize("switches", [False, True])
def test_an_optimizer_with_weights_for_evaluation_is_asked_for_them(tmp_path, caplog, switches):
    class Averaging(torch.optim.SGD):
        def eval(self):
            self.param_groups[0]["train_mode"] = False

    class Job(Loop):
        def make_optimizer(self):
            return Averaging(self.model.parameters())

        def top(self, epoch):
            self.optimizer.param_groups[0]["train_mode"] = True

        def bottom(self, run):
            if switches:
                self.optimizer.eval()

    Job().train(tmp_path)
    assert ["Averaging is in training mode" in message for message in alarms(caplog)] == ([] if switches else [True])


def test_setting_that_is_made_within_the_block_follows_the_new_launch(tmp_path, caplog):
    def launch(rate, trains, stop):
        job = Loop(nn.Dropout)
        job.before_the_loop = lambda: (setattr(job.layer, "p", rate), job.model[0].requires_grad_(trains))
        job.train(tmp_path, [StopAt(stop)])
        return job.layer.p, job.model[0].weight.requires_grad

    assert launch(0.1, False, 1) == launch(0.1, False, 2) == (0.1, False) and not alarms(caplog)
    assert launch(0.2, True, 3) == launch(0.2, True, 4) == (0.2, True)
    (message,) = alarms(caplog)
    assert "model.1.p" in message and "goes on with the new" in message


def test_constant_that_is_set_after_step_end_is_stored_in_advance(tmp_path):
    def launch(steps):
        model, seen = nn.Linear(1, 1), []
        model.warm, model.total = True, 0
        with th.Run(tmp_path, model=model, hooks=[th.CheckpointHook(every_steps=1)]) as run:
            while run.progress.step < steps:
                seen.append((model.warm, model.total))
                model.total += 1
                run.step_end()
                model.warm = False
                model.total = 0
        return seen

    assert [launch(1), launch(2), launch(3)] == [[(True, 0)], [(False, 0)], [(False, 0)]]
