"""Seq2SeqTrainer and TRL's trainers, stopped at every step."""

from functools import partial

import datasets
import pytest
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    PreTrainedTokenizerFast,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
    set_seed,
)
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tests.stacks.trainer_job import SETTINGS, Tokens, assert_exact_at_every_stop, tiny_gpt2
from tests.training import assert_same

SHORT = SETTINGS | {"max_steps": 5, "eval_strategy": "epoch", "bf16": False}
TEXTS = [" ".join(f"w{token}" for token in row) for row in Tokens(6).rows.clamp(min=1).tolist()]


@pytest.fixture(autouse=True)
def _no_telemetry_and_no_alarm(monkeypatch, caplog):
    monkeypatch.setenv("CI", "1")
    yield
    said = [record.getMessage() for record in caplog.get_records("call") if record.name.startswith("trainhooks")]
    assert [message for message in said if not message.startswith(("Stopped by SIGTERM", "Got SIGTERM"))] == []


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{token}": token for token in range(32)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w0", pad_token="w0")


def assert_opens_as(folder, model, kind=AutoModelForCausalLM):
    assert_same(dict(kind.from_pretrained(folder).state_dict()), dict(model.state_dict()))


def test_seq2seq_with_sampling_in_its_evaluation(tmp_path):
    def build(folder):
        set_seed(0)
        config = T5Config(vocab_size=32, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, decoder_start_token_id=0)
        model = T5ForConditionalGeneration(config)
        model.generation_config.do_sample = True
        return Seq2SeqTrainer(
            model,
            Seq2SeqTrainingArguments(str(folder), predict_with_generate=True, generation_max_length=4, **SHORT),
            train_dataset=Tokens(6),
            eval_dataset={"near": Tokens(2), "far": Tokens(2, seed=1)},
            compute_metrics=lambda result: {"mean": result.predictions.mean(), "first": result.predictions[0].tolist()},
        )

    trainer = assert_exact_at_every_stop(build, tmp_path)

    assert_opens_as(tmp_path / "resumed" / "output", trainer.model, AutoModelForSeq2SeqLM)


def sft_trainer(folder, **arguments):
    set_seed(0)
    texts, settings = datasets.Dataset.from_dict({"text": TEXTS}), SFTConfig(str(folder), max_length=16, **SHORT)
    return SFTTrainer(tiny_gpt2(), settings, None, texts, texts, tokenizer(), **arguments)


def test_sft(tmp_path):
    trainer = assert_exact_at_every_stop(sft_trainer, tmp_path)

    assert "mean_token_accuracy" in trainer.state.log_history[0]
    assert AutoTokenizer.from_pretrained(tmp_path / "resumed" / "output")("w3 w5").input_ids == [3, 5]
    assert_opens_as(tmp_path / "resumed" / "output", trainer.model)


def test_sft_with_lora_leaves_an_adapter(tmp_path):
    def build(folder):
        return sft_trainer(folder, peft_config=LoraConfig(r=2, lora_dropout=0.1, target_modules=["c_attn"]))

    trainer = assert_exact_at_every_stop(build, tmp_path)

    set_seed(0)
    opened = PeftModel.from_pretrained(tiny_gpt2(), tmp_path / "resumed" / "output")
    assert_same(dict(opened.state_dict()), dict(trainer.model.state_dict()))


def dpo_trainer(folder, model=tiny_gpt2, reference=tiny_gpt2, **settings):
    set_seed(0)
    answers = [f" {text}" for text in TEXTS]
    pairs = datasets.Dataset.from_dict({"prompt": ["w1 w2"] * 6, "chosen": answers, "rejected": answers[::-1]})
    arguments = DPOConfig(str(folder), max_length=16, disable_dropout=False, **SHORT, **settings)
    return DPOTrainer(model(), reference(), arguments, None, pairs, pairs, tokenizer())


@pytest.mark.parametrize("settings", [{}, {"sync_ref_model": True, "ref_model_sync_steps": 2}], ids=["fixed", "synced"])
def test_dpo(tmp_path, settings):
    trainer = assert_exact_at_every_stop(partial(dpo_trainer, **settings), tmp_path)

    assert "rewards/margins" in trainer.state.log_history[0]
    assert_opens_as(tmp_path / "resumed" / "output", trainer.model)


def test_dpo_of_an_adapter_against_its_own_first_weights(tmp_path):
    def model():
        return get_peft_model(tiny_gpt2(), LoraConfig(r=2, target_modules=["c_attn"], init_lora_weights=False))

    trainer = assert_exact_at_every_stop(partial(dpo_trainer, model=model, reference=lambda: None), tmp_path)

    set_seed(0)
    opened = PeftModel.from_pretrained(tiny_gpt2(), tmp_path / "resumed" / "output")
    assert_same(get_peft_model_state_dict(opened), get_peft_model_state_dict(trainer.model))
