import json

import peft
import pytest
import torch
import transformers

import trainhooks as th
from tests.stacks.peft_job import CAUSAL, PROBE, adapted, logits, lora, opened, save_base, tune
from tests.training import assert_same
from trainhooks import tools
from trainhooks.cli import main

# PEFT remarks on GPT-2's transposed layers and tied embeddings.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

METHODS = {
    "modules_to_save": lora(modules_to_save=["lm_head", "ln_f"]),
    "dora": lora(use_dora=True, use_rslora=True, rank_pattern={"c_fc": 3}),
    "biases": lora(bias="all"),
    "one of two tied embeddings": lora(target_modules=["wte", "c_attn"]),
    "tokens": lora(trainable_token_indices=[1, 2]),
    "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture(scope="module")
def run(tmp_path_factory, base):
    """A finished run, and its logits after each epoch."""
    folder = tmp_path_factory.mktemp("run")
    return folder, tune(folder, adapted(base))


def assert_gives(folder, expected, kind=CAUSAL):
    model, report = kind.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()) and not hasattr(model, "peft_config")
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=1e-5)
    return model


def test_command_writes_a_plain_model_that_computes_what_the_tuned_one_did(tmp_path, base, run):
    random_state = torch.get_rng_state()
    assert main(["export", str(run[0]), str(tmp_path / "out"), "--base", str(base), "--merge"]) == 0
    assert_same(torch.get_rng_state(), random_state)
    model = assert_gives(tmp_path / "out", run[1][3])
    assert model.lm_head.weight is model.transformer.wte.weight
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "config.json",
        "configuration.json",
        "generation_config.json",
        "model.safetensors",
    ]


def test_merge_goes_with_the_other_options(tmp_path, base, run):
    def export(name, source=run[0], **options):
        return th.load_weights(tools.export(source, tmp_path / name, base=base, merge=True, **options).path)

    best, last = export("best", pick="best"), export("last.pth")
    assert_gives(tmp_path / "best", run[1][2])
    assert_same(export("output", run[0] / "output_best"), best)
    name = "transformer.h.0.mlp.c_fc.weight"
    torch.testing.assert_close(export("mean.pth", average=2, include=name), {name: (best[name] + last[name]) / 2})
    export("half", cast="bf16")
    assert CAUSAL.from_pretrained(tmp_path / "half").dtype == torch.bfloat16


@pytest.mark.parametrize("config", METHODS.values(), ids=METHODS)
def test_each_kind_of_adapter_is_merged(tmp_path, base, config):
    expected = tune(tmp_path / "run", adapted(base, config))[3]
    tools.export(tmp_path / "run", tmp_path / "out", base=base, merge=True)
    model = assert_gives(tmp_path / "out", expected)
    is_tied = model.lm_head.weight is model.transformer.wte.weight
    assert json.loads((tmp_path / "out/config.json").read_text())["tie_word_embeddings"] == is_tied


def test_active_adapter_is_merged_unless_another_is_named(tmp_path, base, caplog):
    model = adapted(base, lora(init_lora_weights=False, modules_to_save=["ln_f"]))
    model.add_adapter("second", lora(r=3, target_modules=["c_proj"]))
    model.set_adapter("second")
    expected = tune(tmp_path / "run", model)[3]
    tools.export(tmp_path / "run", tmp_path / "active", base=base, merge=True)
    assert "this merges ['second']" in caplog.text
    assert_gives(tmp_path / "active", expected)
    assert not (tmp_path / "active/second").exists()
    tools.export(tmp_path / "run", tmp_path / "named", base=base, merge=True, adapter="default")
    assert_gives(tmp_path / "named", logits(opened(base, tmp_path / "run/output")))


def test_classifier_with_a_new_head_and_a_larger_vocabulary(tmp_path, base):
    kind = transformers.AutoModelForSequenceClassification
    model = kind.from_pretrained(base, num_labels=3)
    model.resize_token_embeddings(36, mean_resizing=False)
    expected = tune(tmp_path / "run", peft.get_peft_model(model, lora(task_type="SEQ_CLS")))[3]
    tools.export(tmp_path / "run", tmp_path / "out", base=base, merge=True)
    assert_gives(tmp_path / "out", expected, kind)


def test_t5_keeps_its_scale_when_its_head_is_no_longer_tied(tmp_path):
    config = transformers.T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "base")
    adapter = lora(target_modules=["q", "lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "base"), adapter).eval()
    with th.Run(tmp_path / "run", model=model, processor=th.CheckpointProcessor()) as run:
        run.save()
    tools.export(tmp_path / "run", tmp_path / "out", merge=True)
    merged = transformers.AutoModelForSeq2SeqLM.from_pretrained(tmp_path / "out")
    inputs = {"input_ids": PROBE, "decoder_input_ids": PROBE}
    torch.testing.assert_close(merged(**inputs).logits, model(**inputs).logits, rtol=0, atol=1e-5)


@pytest.mark.parametrize("processor", [th.CheckpointProcessor(), th.ShardedProcessor(skip_frozen=True)], ids=type)
def test_run_of_another_processor_is_merged_too(tmp_path, base, processor):
    expected = tune(tmp_path / "run", adapted(base), processor=processor)[3]
    for source in ("run", "run/output"):
        tools.export(tmp_path / source, tmp_path / "out", base=base, merge=True, force=True)
        assert_gives(tmp_path / "out", expected)


def test_adapter_put_into_a_model_that_is_part_of_a_larger_one(tmp_path, base):
    class Task(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = CAUSAL.from_pretrained(base)
            self.net.add_adapter(lora())
            self.net.transformer.ln_f.requires_grad_(True)

        def forward(self, **inputs):
            return self.net(**inputs)

    expected = tune(tmp_path / "run", Task())[3]
    tools.export(tmp_path / "run", tmp_path / "out", base=base, merge=True)
    assert_gives(tmp_path / "out", expected)


def test_export_without_merge_does_not_open_as_a_random_model(tmp_path, base, run, caplog):
    tools.export(run[0], tmp_path / "out", base=base)
    assert "Pass merge=True" in caplog.text
    assert "base_model.model.transformer.wte.weight" in th.load_weights(tmp_path / "out")
    for loader in (CAUSAL, transformers.GPT2LMHeadModel):
        with pytest.raises(OSError, match="adapter_model"):
            loader.from_pretrained(tmp_path / "out")
    with pytest.raises(th.UsageError, match="on top of the merged model"):
        tools.export(run[0], tmp_path / "out", base=base, merge=True, force=True)


def test_export_that_takes_the_adapter_off_by_hand_opens_as_the_base(tmp_path, base, run):
    renames = {r"^base_model\.model\.|base_layer\.": ""}
    tools.export(run[0], tmp_path / "out", base=base, exclude="*lora_*", rename_regex=renames)
    assert_gives(tmp_path / "out", logits(CAUSAL.from_pretrained(base)))


def test_mistakes_are_named_and_nothing_is_written(tmp_path, base, run):
    other = CAUSAL.from_pretrained(base)
    other.transformer.wpe.weight.data[0, 0] += 1e-6
    other.save_pretrained(tmp_path / "other")
    tune(tmp_path / "prompt", adapted(base, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)))
    for source, options, error, message in [
        (run[0], {}, th.UsageError, "Pass base="),
        (run[0], {"base": tmp_path / "other"}, th.MismatchError, "not the base.*wpe"),
        (run[0], {"base": base, "adapter": "nope"}, th.UsageError, "no adapter 'nope'. It has 'default'"),
        (run[0], {"partial": True}, th.UsageError, "needs the whole model"),
        (run[0], {"merge": False, "adapter": "default"}, th.UsageError, "Add merge=True"),
        (base, {}, th.UsageError, "for a run of a PEFT model"),
        (tmp_path / "prompt", {"base": base}, th.UsageError, "learnt prompt"),
    ]:
        with pytest.raises(error, match=message):
            tools.export(source, tmp_path / "out", **{"merge": True, **options})
    assert not (tmp_path / "out").exists()
