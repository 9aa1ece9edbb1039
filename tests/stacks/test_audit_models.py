"""Real models, each with a scheduler, a scaler and an average: the audit has nothing to say."""

import pytest
import torch
import transformers
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch.utils.data import DataLoader

import trainhooks as th
from tests.state.audit.loops import Loop, stored
from tests.training import StopAt, alarms, assert_same, seed_everything

SIZES = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def distilgpt2():
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    except OSError as error:
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")
    # Moments for all of it would make each checkpoint 1 GB.
    model.requires_grad_(False).transformer.h[-1].requires_grad_(True)
    return model


def llama(**more):
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **more))


def llama_with_activation_checkpoints():
    model = llama(use_cache=False, attention_dropout=0.1)
    model.activation_checkpointing_enable()
    return model


def bert():
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES))


def resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 2])
    return transformers.ResNetForImageClassification(config)


class Job(Loop):
    def __init__(self, build, wrap=lambda model: model):
        seed_everything(0)
        self.model = build().train()
        self.has_images = build is resnet
        self.loader = DataLoader(torch.randn(4, 3, 16, 16) if self.has_images else torch.randint(32, (4, 6)), 2, True)
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], lr=1e-3)
        self.scheduler = transformers.get_cosine_schedule_with_warmup(self.optimizer, 2, 6)
        self.scaler = torch.amp.GradScaler("cpu", growth_interval=2)
        self.averaged = self.model.transformer.h[-1] if build is distilgpt2 else self.model
        self.ema = AveragedModel(self.averaged, multi_avg_fn=get_ema_multi_avg_fn(0.5))
        self.model = wrap(self.model)
        self.arguments = {
            "lr_scheduler": self.scheduler,
            "components": {"scaler": self.scaler, "ema": self.ema},
            "processor": th.CheckpointProcessor(skip_frozen=True),
            "audit": "error",
        }

    def loss(self, x):
        return self.model(x, labels=(x.mean((1, 2, 3)) > 0).long() if self.has_images else x).loss

    def top(self, epoch):
        self.model.train()

    def step(self, x):
        self.scaler.scale(self.loss(x)).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.optimizer.zero_grad()
        self.scheduler.step()
        self.ema.update_parameters(self.averaged)

    def bottom(self, run):
        self.model.eval()
        with torch.no_grad():
            loss = self.loss(self.loader.dataset[:2])
        self.model.train()
        run.epoch_end({"val/loss": loss})


def compiled(model):
    return torch.compile(model, backend="aot_eager")


@pytest.mark.parametrize(
    "recipe",
    [(distilgpt2,), (llama,), (llama_with_activation_checkpoints,), (bert,), (resnet,), (resnet, compiled)],
    ids=lambda recipe: " ".join(part.__name__ for part in recipe),
)
def test_a_real_model_resumes_exactly_and_hears_nothing(tmp_path, caplog, recipe):
    assert not Job(*recipe).train(tmp_path / "stopped", [StopAt(3)])
    # A classifier notes the kind of its labels in its config, at the first batch.
    assert {path[-1] for path in stored(th.list_checkpoints(tmp_path / "stopped")[-1])} <= {"problem_type"}
    results = []
    for folder in ("stopped", "unbroken"):
        job = Job(*recipe)
        assert job.train(tmp_path / folder)
        results.append([job.averaged.state_dict(), job.ema.state_dict(), job.scaler.state_dict()])
    assert_same(*results)
    assert alarms(caplog) == []
