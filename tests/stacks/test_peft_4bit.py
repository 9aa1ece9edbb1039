"""QLoRA: adapters on a base that bitsandbytes holds in 4 bits."""

import peft
import pytest
import torch
import transformers

import trainhooks as th
from tests.stacks.peft_job import CAUSAL, logits, lora, tune
from tests.training import assert_same
from trainhooks import tools
from trainhooks.integrations.peft import PeftProcessor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

CONFIGS = {
    "gpt2": transformers.GPT2Config(vocab_size=32, n_embd=64, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0),
    "llama": transformers.LlamaConfig(
        vocab_size=32, hidden_size=64, intermediate_size=128, num_hidden_layers=1, num_attention_heads=2
    ),
}
SETTINGS = {
    "gpt2": {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)},
    "llama": {
        "dtype": torch.bfloat16,
        "quantization_config": transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
        ),
    },
}


def in_4_bits(folder, name):
    model = peft.prepare_model_for_kbit_training(CAUSAL.from_pretrained(folder, **SETTINGS[name]), False)
    for layer in model.modules():
        # On a CPU that has these instructions, bitsandbytes rounds the base's scales at the first evaluation.
        layer.support_avx512bf16_for_cpu = False
    return model


def qlora(folder, name, seed=0):
    torch.manual_seed(seed)
    return peft.get_peft_model(in_4_bits(folder, name), lora(task_type="CAUSAL_LM", target_modules="all-linear"))


@pytest.mark.parametrize("name", CONFIGS)
def test_qlora_job_resumes_exactly_and_its_output_opens_and_merges(tmp_path, name):
    base = tmp_path / "base"
    CAUSAL.from_config(CONFIGS[name]).save_pretrained(base)
    expected = tune(tmp_path / "a", qlora(base, name))
    tune(tmp_path / "b", qlora(base, name), stop=3)
    assert all("lora_" in key for key in th.load_weights(tmp_path / "b/iter_3"))
    assert_same(tune(tmp_path / "b", qlora(base, name, seed=1))[3], expected[3])
    assert_same(logits(peft.PeftModel.from_pretrained(in_4_bits(base, name), tmp_path / "b/output_best")), expected[2])

    CAUSAL.from_pretrained(base, **SETTINGS[name]).save_pretrained(tmp_path / "packed")
    for source in ("base", "packed"):
        tools.export(tmp_path / "b", tmp_path / f"from_{source}", base=tmp_path / source, merge=True)
        merged = CAUSAL.from_pretrained(tmp_path / f"from_{source}")
        assert not hasattr(merged.config, "quantization_config")
        torch.testing.assert_close(logits(merged), expected[3], rtol=0, atol=1e-4)


def test_base_that_bitsandbytes_rounds_for_a_cpu_is_warned_of(tmp_path, caplog):
    CAUSAL.from_config(CONFIGS["gpt2"]).save_pretrained(tmp_path / "base")
    model = qlora(tmp_path / "base", "gpt2")
    with th.Run(tmp_path / "run", model=model, processor=PeftProcessor()) as run:
        scales = model.get_base_model().transformer.h[0].mlp.c_fc.base_layer.weight.quant_state
        scales.absmax = scales.absmax.bfloat16().float()
        run.save()
    assert "support_avx512bf16_for_cpu = False" in caplog.text


def test_another_base_is_refused_for_a_resume_and_for_a_merge(tmp_path):
    model = CAUSAL.from_config(CONFIGS["gpt2"])
    model.save_pretrained(tmp_path / "base")
    model.transformer.h[0].mlp.c_fc.weight.data.neg_()
    model.save_pretrained(tmp_path / "other")
    tune(tmp_path / "run", qlora(tmp_path / "base", "gpt2"), stop=1)
    with pytest.raises(th.MismatchError, match="c_fc"):
        tune(tmp_path / "run", qlora(tmp_path / "other", "gpt2"))
    with pytest.raises(th.MismatchError, match="not the base.*c_fc"):
        tools.export(tmp_path / "run", tmp_path / "out", base=tmp_path / "other", merge=True)
