"""torchao's tensor subclasses, and bitsandbytes' layers and optimizers."""

import threading

import bitsandbytes as bnb
import pytest
import torch
import torchao.optim
from torch import nn
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import trainhooks as th
from tests.state.jobs import Job, assert_exact
from tests.training import assert_same
from trainhooks.tensors.fingerprints import fingerprint
from trainhooks.weights import load_state_dict_into_model

PROCESSORS = [th.CheckpointProcessor, th.SafetensorsProcessor, th.ShardedProcessor]


@pytest.fixture(autouse=True)
def _steps_are_not_compiled(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)


class Wide(Job):
    """Smaller tensors are not quantized."""

    width = 64

    def make_model(self):
        return nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 2))

    def loss(self, x):
        return self.model(x.to(self.model[1].weight.dtype)).square().mean()

    def result(self):
        return {name: fingerprint(value) for name, value in self.model.state_dict().items()}


@pytest.mark.parametrize(
    ("kind", "dtype", "processor"),
    [
        (torchao.optim.AdamW8bit, torch.float32, th.CheckpointProcessor),
        (torchao.optim.AdamW4bit, torch.bfloat16, th.SafetensorsProcessor),
        (torchao.optim.AdamWFp8, torch.bfloat16, th.ShardedProcessor),
        (bnb.optim.AdamW8bit, torch.bfloat16, th.CheckpointProcessor),
    ],
)
def test_low_bit_optimizer_resumes_exactly(tmp_path, caplog, kind, dtype, processor):
    class Mine(Wide):
        def make_optimizer(self):
            return kind(self.model.to(dtype).parameters(), lr=0.01)

    assert_exact(Mine, tmp_path, caplog, processor=processor())


class Quantized(Wide):
    def make_model(self):
        model = super().make_model()
        quantize_(model[0], Int8WeightOnlyConfig())
        model[0].requires_grad_(False)
        return model


def test_background_save_holds_the_subclasses_of_its_own_step(tmp_path):
    trained_on = threading.Event()

    class SlowDisk(th.CheckpointProcessor):
        def save_checkpoints(self, state, prefix):
            assert trained_on.wait(60)
            return super().save_checkpoints(state, prefix)

    class Mine(Quantized):
        def make_model(self):
            return super().make_model().insert(1, nn.Linear(64, 64))

        def make_optimizer(self):
            return torchao.optim.AdamW8bit(self.model[1:].parameters())

        def result(self):
            return fingerprint([self.model.state_dict(), self.optimizer.state_dict()])

    job, later = Mine(), Mine()
    with job.open(tmp_path, processor=SlowDisk()) as run:
        job.step(torch.ones(2, 64))
        run.save()
        saved = job.result()
        job.step(torch.ones(2, 64))
        job.model[0].weight.scale.mul_(2)
        trained_on.set()
    with later.open(tmp_path):
        assert later.result() == saved


def test_model_with_subclass_weights_resumes_exactly(tmp_path, caplog):
    assert_exact(Quantized, tmp_path, caplog)


@pytest.mark.parametrize("processor", PROCESSORS[1:])
def test_processor_that_cannot_hold_subclass_weights_says_so_at_the_start(tmp_path, processor):
    with pytest.raises(th.UsageError, match="cannot hold '0.weight'"):
        Quantized().open(tmp_path, processor=processor()).__enter__()


LAYERS = {
    "nf4": lambda: bnb.nn.Linear4bit(64, 64, quant_type="nf4", compute_dtype=torch.float32),
    "fp4": lambda: bnb.nn.Linear4bit(64, 64, compress_statistics=False, compute_dtype=torch.float32),
    "int8": lambda: bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False),
}


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("processor", PROCESSORS)
@pytest.mark.parametrize("layer", LAYERS)
def test_adapter_on_a_quantized_layer_resumes_exactly(tmp_path, caplog, layer, processor):
    class Mine(Wide):
        def make_model(self):
            # The move is what quantizes.
            return nn.Sequential(LAYERS[layer]().to("cpu").requires_grad_(False), nn.Linear(64, 2))

    assert_exact(Mine, tmp_path, caplog, processor=processor())


def test_4_bit_layer_takes_the_scales_that_belong_to_the_weights():
    source, layer = (LAYERS["fp4"]().to("cpu") for _ in range(2))
    load_state_dict_into_model(source.state_dict(), layer)
    assert_same(layer(x := torch.ones(2, 64)), source(x))


def test_4_bit_layer_that_cannot_take_them_is_refused_and_left_as_it_was():
    source, layer = (LAYERS["nf4"]().to("cpu") for _ in range(2))
    before = fingerprint(layer.state_dict())
    with pytest.raises(th.MismatchError, match="weight.quant_state"):
        load_state_dict_into_model(source.state_dict(), layer)
    assert fingerprint(layer.state_dict()) == before
