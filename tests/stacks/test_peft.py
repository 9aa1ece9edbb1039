import logging

import peft
import pytest
import safetensors.torch
import torch
import transformers

import trainhooks as th
from tests.ranks.launching import torchrun
from tests.stacks.peft_job import CAUSAL, adapted, logits, lora, opened, save_base, tune
from tests.training import assert_same, contents, flip_bit
from trainhooks.integrations.peft import PeftProcessor

# PEFT remarks on GPT-2's transposed layers and tied embeddings.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 3}
METHODS = {
    "lora": lora(task_type="CAUSAL_LM"),
    "modules_to_save": lora(modules_to_save=["lm_head", "ln_f"]),
    "dora": lora(use_dora=True, use_rslora=True, rank_pattern={"c_fc": 3}),
    "biases": lora(bias="all"),
    "embeddings": lora(target_modules=["wte", "c_attn"]),
    "tokens": lora(trainable_token_indices=[1, 2]),
    "ia3": peft.IA3Config(task_type="CAUSAL_LM"),
    "prompt": peft.PromptTuningConfig(**PROMPT),
    "p_tuning": peft.PromptEncoderConfig(**PROMPT, encoder_hidden_size=8),
    "prefix": peft.PrefixTuningConfig(**PROMPT, prefix_projection=True, encoder_hidden_size=8),
}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


@pytest.fixture
def warnings(caplog):
    def heard():
        ours = [item for item in caplog.records if item.name.startswith("trainhooks")]
        texts = [item.getMessage() for item in ours if item.levelno >= logging.WARNING]
        return [text for text in texts if not text.startswith(("Stopped by", "Got SIG"))]

    return heard


@pytest.mark.parametrize("config", METHODS.values(), ids=METHODS)
def test_stopped_job_resumes_exactly_and_each_output_is_the_adapter_of_its_checkpoint(tmp_path, base, config, warnings):
    def check(output, epoch):
        # The live model projects a prefix once for each row of a batch, which rounds otherwise.
        slack = 1e-6 if config is METHODS["prefix"] else 0
        torch.testing.assert_close(logits(opened(base, tmp_path / "b" / output)), expected[epoch], rtol=0, atol=slack)

    expected = tune(tmp_path / "a", model := adapted(base, config))
    assert not torch.equal(expected[2], expected[3])
    tune(tmp_path / "b", adapted(base, config, seed=0), stop=3)
    check("output_best", 1)
    assert_same(tune(tmp_path / "b", adapted(base, config, seed=7))[3], expected[3])
    check("output", 3)
    check("output_best", 2)
    assert warnings() == []
    model.save_pretrained(tmp_path / "own", save_embedding_layers=False)
    own = safetensors.torch.load_file(tmp_path / "own/adapter_model.safetensors")
    assert_same(dict(th.load_weights(tmp_path / "b/output")), own)


@pytest.mark.parametrize("method", ["lora", "modules_to_save"])
def test_checkpoint_holds_only_what_trains(tmp_path, base, method):
    tune(tmp_path, model := adapted(base, METHODS[method]))
    trains = {name for name, value in model.named_parameters() if value.requires_grad}
    assert set(th.load_weights(tmp_path / "epoch_3")) == trains


def test_auto_classes_open_the_output_by_themselves(tmp_path, base):
    expected = tune(tmp_path, adapted(base))[3]
    assert_same(logits(CAUSAL.from_pretrained(tmp_path / "output")), expected)
    assert_same(logits(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "output")), expected)


def test_another_alpha_is_told_since_it_changes_what_the_outputs_compute(tmp_path, base, warnings):
    tune(tmp_path, adapted(base, lora(lora_alpha=8)), stop=1)
    tune(tmp_path, adapted(base, lora(lora_alpha=64)))
    (message,) = warnings()
    assert "(lora_alpha: 8 -> 64)" in message


def test_another_base_is_refused(tmp_path, base):
    tune(tmp_path, adapted(base), stop=1)
    other = adapted(base)
    other.get_input_embeddings().weight.data[0, 0] += 1e-6
    with pytest.raises(th.MismatchError, match="not the same.*wte.weight"):
        tune(tmp_path, other)


def test_adapter_at_rest_is_kept_and_each_has_its_own_folder(tmp_path, base):
    def build(seed):
        model = adapted(base, lora(init_lora_weights=False, modules_to_save=["ln_f"]), seed)
        model.add_adapter("second", lora(r=3, target_modules=["c_proj"]))
        model.set_adapter("second")
        return model

    tune(tmp_path, first := build(0), stop=3)
    expected = tune(tmp_path, build(1))[3]
    assert_same(logits(opened(base, tmp_path / "output/second")), expected)
    first.set_adapter("default")
    assert_same(logits(opened(base, tmp_path / "output")), logits(first))


def test_classifier_resumes_though_its_head_starts_at_random(tmp_path, base):
    def classifier(seed):
        torch.manual_seed(seed)
        return transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=3)

    tune(tmp_path, peft.get_peft_model(classifier(0), lora(task_type="SEQ_CLS")), stop=3)
    expected = tune(tmp_path, peft.get_peft_model(classifier(1), lora(task_type="SEQ_CLS")))[3]
    assert_same(logits(peft.PeftModel.from_pretrained(classifier(2), tmp_path / "output")), expected)


def test_embeddings_that_were_resized_go_with_the_adapter(tmp_path, base):
    def resized(seed):
        torch.manual_seed(seed)
        model = CAUSAL.from_pretrained(base)
        model.resize_token_embeddings(36, mean_resizing=False)
        return model

    tune(tmp_path, peft.get_peft_model(resized(0), lora()), stop=3)
    expected = tune(tmp_path, peft.get_peft_model(resized(1), lora()))[3]
    assert_same(logits(peft.PeftModel.from_pretrained(resized(2), tmp_path / "output")), expected)


def test_adapter_that_transformers_put_into_the_model(tmp_path, base):
    model = CAUSAL.from_pretrained(base)
    model.add_adapter(lora())
    expected = tune(tmp_path, model)[3]
    assert_same(logits(opened(base, tmp_path / "output")), expected)


def test_peft_model_inside_a_compiled_module_of_the_user(tmp_path, base):
    class Task(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = torch.compile(adapted(base), backend="eager")

        def forward(self, **inputs):
            with torch.compiler.set_stance("force_eager"):
                return self.net(**inputs)

    expected = tune(tmp_path, Task())[3]
    assert_same(logits(opened(base, tmp_path / "output")), expected)


def test_training_outside_the_adapter_is_stored_and_warned_of_once(tmp_path, base, warnings):
    model = adapted(base)
    model.get_base_model().transformer.ln_f.requires_grad_(True)
    tune(tmp_path, model)
    (warning,) = warnings()
    assert "ln_f.bias" in warning and "modules_to_save" in warning
    assert "base_model.model.transformer.ln_f.bias" in th.load_weights(tmp_path / "epoch_3")


def test_damaged_adapter_is_refused_and_the_job_makes_it_anew(tmp_path, base):
    tune(tmp_path, adapted(base))
    before = contents(tmp_path / "output")
    flip_bit(tmp_path / "output/adapter_model.safetensors", -1)
    for path in ("output", "output/adapter_model.safetensors"):
        with pytest.raises(th.DamageError):
            th.load_weights(tmp_path / path)
    tune(tmp_path, adapted(base))
    assert contents(tmp_path / "output") == before


def test_new_run_starts_from_the_weights_of_an_output(tmp_path, base):
    expected = tune(tmp_path, adapted(base))[2]
    model = adapted(base, seed=1)
    PeftProcessor().load_checkpoints(tmp_path / "output_best", th.TrainingState(model), load_all_state=False)
    assert_same(logits(model), expected)


def test_mistakes_are_refused_at_the_start(tmp_path, base):
    with pytest.raises(th.UsageError, match="GPT2LMHeadModel has no adapters"):
        tune(tmp_path, CAUSAL.from_pretrained(base))
    with pytest.raises(th.UsageError, match="lora_A.*part of an adapter"):
        tune(tmp_path, adapted(base), processor=PeftProcessor("*lora_A*"))
    assert th.list_checkpoints(tmp_path) == []


@pytest.mark.parametrize("skip_frozen", [False, True])
@pytest.mark.parametrize("kind", [th.CheckpointProcessor, th.SafetensorsProcessor, th.ShardedProcessor])
def test_output_of_another_processor_has_all_the_weights_and_does_not_open_as_a_random_model(
    tmp_path, base, kind, skip_frozen
):
    tune(tmp_path, model := adapted(base), processor=kind(skip_frozen=skip_frozen))
    assert_same(dict(th.load_weights(tmp_path / "output")), dict(model.state_dict()))
    for loader in (CAUSAL, transformers.GPT2LMHeadModel):
        with pytest.raises(OSError, match="adapter_model"):
            loader.from_pretrained(tmp_path / "output")


def test_run_that_changes_to_this_processor_keeps_only_adapters_in_its_outputs(tmp_path, base):
    tune(tmp_path, adapted(base), processor=th.CheckpointProcessor(), stop=5)
    expected = tune(tmp_path / "unbroken", adapted(base))
    tune(tmp_path, adapted(base))
    assert not list(tmp_path.glob("output*/pytorch_model.bin"))
    assert_same(logits(opened(base, tmp_path / "output_best")), expected[2])


def test_two_ranks_under_ddp_and_fsdp2(tmp_path):
    base = save_base(tmp_path / "base")
    done = torchrun(2, "-m", "tests.stacks.peft_ranks", tmp_path)
    assert done.returncode == 0, done.stdout
    for name in ("ddp", "gathered", "sharded"):
        expected = torch.load(tmp_path / f"{name}.pth")
        assert_same(logits(opened(base, tmp_path / name / "output_best")), expected[2])
        th.tools.export(tmp_path / name, tmp_path / f"{name}_merged", base=base, merge=True)
        torch.testing.assert_close(logits(CAUSAL.from_pretrained(tmp_path / f"{name}_merged")), expected[3])
