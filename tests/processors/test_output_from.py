"""``output_from``: a component's weights in the outputs, under the model's names."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import trainhooks as th
from tests.training import Job, Net, StopAt, assert_same
from trainhooks import tools
from trainhooks.weights import CkptIncludeKernel


class Wrapper(nn.Module):
    def __init__(self, **parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)
        self.register_buffer("updates", torch.tensor(0))


def averaged_model(model):
    ema = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5), use_buffers=True)
    ema.n_averaged += 1
    return ema, ema.module.state_dict()


def plain_copy(model):
    return (ema := copy.deepcopy(model)), ema.state_dict()


def timm_style(model):
    return (ema := Wrapper(module=copy.deepcopy(model))), ema.module.state_dict()


def beside_the_model(model):
    return (ema := Wrapper(online_model=model, ema_model=copy.deepcopy(model))), ema.ema_model.state_dict()


def copy_of_ddp(model):
    return (ema := Wrapper(module=nn.DataParallel(copy.deepcopy(model)))), ema.module.module.state_dict()


def by_name(model):
    values = {name: value.detach().clone() for name, value in model.named_parameters() if value.requires_grad}
    return {"decay": 0.5, "shadow": values}, values


def in_a_list(model):
    values = by_name(model)[1]
    return {"decay": 0.5, "shadow_params": list(values.values())}, values


class Averaging(Job):
    """``expected`` has what the output must hold after each epoch."""

    def __init__(self, directory, kind=averaged_model, frozen=False):
        super().__init__(directory)
        self.model.backbone[0].requires_grad_(not frozen)
        self.ema, self.values = kind(self.model)
        self.expected = []

    def step(self, x=None, y=None):
        super().step(x, y)
        for name, value in self.model.state_dict().items():
            if name in self.values and value.is_floating_point():
                self.values[name].lerp_(value, 0.25)
        self.expected.append(self.weights | copy.deepcopy(dict(self.values)))

    def go(self, processor, epochs=2, hooks=(), **best):
        hooks = [th.CheckpointHook(), th.BestCheckpointHook("score", **best), *hooks]
        return self.train(epochs, hooks, [2, 1, 0], components={"ema": self.ema}, processor=processor)


def check_outputs(job):
    for name, expected in (("output", job.expected[-1]), ("output_best", job.expected[2])):
        found = th.load_weights(job.directory / name)
        assert list(found) == list(job.weights)
        assert_same(dict(found), expected)
    assert not torch.equal(job.expected[-1]["head.weight"], job.weights["head.weight"])


@pytest.mark.parametrize(
    "kind", [averaged_model, plain_copy, timm_style, beside_the_model, copy_of_ddp, by_name, in_a_list]
)
def test_each_kind_of_average(tmp_path, kind):
    check_outputs(Averaging(tmp_path, kind).go(th.CheckpointProcessor(output_from="ema")))


@pytest.mark.parametrize("kind", [averaged_model, in_a_list])
@pytest.mark.parametrize("skips", [False, True])
@pytest.mark.parametrize("processor", [th.SafetensorsProcessor, th.ShardedProcessor])
def test_each_layout_whole_and_partial(tmp_path, processor, skips, kind):
    check_outputs(Averaging(tmp_path, kind, frozen=True).go(processor(skip_frozen=skips, output_from="ema")))


def test_outputs_follow_each_save_and_a_change_of_the_argument(tmp_path):
    job = Averaging(tmp_path).go(th.CheckpointProcessor(output_from="ema"), hooks=[StopAt(step=5)])
    assert job.exit_code == 75
    check_outputs(job)
    job = Averaging(tmp_path).go(th.CheckpointProcessor())
    assert_same(dict(th.load_weights(tmp_path / "output")), job.weights)
    Averaging(tmp_path).go(th.CheckpointProcessor(output_from="ema"))
    assert_same(dict(th.load_weights(tmp_path / "output")), job.expected[-1])
    assert_same(dict(th.load_weights(tmp_path)), job.weights)


def test_restore_best_and_export(tmp_path):
    job = Averaging(tmp_path / "run").go(th.CheckpointProcessor(output_from="ema"), restore_best=True)
    assert_same(job.weights, dict(th.load_weights(tmp_path / "run/epoch_1")))
    tools.export(tmp_path / "run", tmp_path / "own.safetensors", pick="best")
    assert_same(dict(th.load_weights(tmp_path / "own.safetensors")), job.weights)
    tools.export(tmp_path / "run/output_best", tmp_path / "ema.safetensors")
    assert_same(dict(th.load_weights(tmp_path / "ema.safetensors")), job.expected[2])


def test_an_output_without_its_weights_does_not_stand_for_the_models_own(tmp_path):
    Averaging(tmp_path / "run").go(th.ShardedProcessor(output_from="ema"), hooks=[StopAt(epoch=1)])
    with pytest.raises(th.UsageError, match="weights of 'ema'"):
        tools.export(tmp_path / "run/output", tmp_path / "ema.safetensors")
    with pytest.raises(th.UsageError, match="output_from"):
        th.CheckpointProcessor(output_from="ema").link(tmp_path / "run", tmp_path / "linked")


def test_output_kernels_get_the_components_weights(tmp_path):
    class Heads(th.CheckpointProcessor):
        def output_kernels(self, model):
            return {"head.safetensors": CkptIncludeKernel("head.weight")}

    job = Averaging(tmp_path).go(Heads(output_from="ema"))
    assert_same(dict(th.load_weights(tmp_path / "output")), {"head.weight": job.expected[-1]["head.weight"]})


def test_tied_weights_stay_tied_and_one_of_several_sets_can_be_named(tmp_path):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    both = {"fast": by_name(model)[1], "slow": {name: value + 1 for name, value in by_name(model)[1].items()}}
    processor = th.CheckpointProcessor(output_from="ema.slow")
    with th.Run(tmp_path, model=model, components={"ema": both}, processor=processor) as run:
        run.save()
    found = th.load_weights(tmp_path / "output")
    assert_same(found["1.weight"], both["slow"]["0.weight"])
    assert found["1.weight"].data_ptr() == found["0.weight"].data_ptr()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda model: {"emma": Net()}, r"'ema' names none .* \['emma'\]"),
        (lambda model: {"ema": nn.Linear(2, 2)}, "none of its tensors"),
        (lambda model: {"ema": Wrapper(module=model)}, "the model's own tensors"),
        (lambda model: {"ema": Wrapper(head=nn.Linear(6, 2))}, r"lacks .*backbone\.0\.weight"),
        (lambda model: {"ema": by_name(model)[1] | {"head.bias": torch.ones(3)}}, r"other shapes for .*head\.bias"),
        (lambda model: {"ema": by_name(model)[1] | {"tail.bias": torch.ones(3)}}, r"no place for .*tail\.bias"),
        (lambda model: {"ema": Wrapper(fast=Net(), slow=Net())}, "'ema.fast' or 'ema.slow'"),
    ],
)
def test_what_cannot_be_mapped_is_refused_at_the_start(tmp_path, build, message):
    job, processor = Job(tmp_path), th.CheckpointProcessor(output_from="ema")
    with pytest.raises(th.UsageError, match=message), job.open(components=build(job.model), processor=processor):
        pytest.fail("The run started.")


def test_warnings_for_an_average_that_is_empty_or_came_later(tmp_path, caplog):
    first = Job(tmp_path).train(1, [th.CheckpointHook(), th.BestCheckpointHook("score")], [2])
    job = Averaging(tmp_path, lambda model: (AveragedModel(model), {}))
    job.go(th.CheckpointProcessor(output_from="ema"), hooks=[th.LoadCheckpointHook(strict=False)])
    assert "epoch_1 was saved without components['ema']" in caplog.text and "averaged nothing yet" in caplog.text
    assert_same(dict(th.load_weights(tmp_path / "output_best")), first.weights)
