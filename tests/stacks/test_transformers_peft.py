"""The processor that attach picks for a model that has, or once had, PEFT adapters."""

from functools import partial

import pytest
from peft import PeftModel

import trainhooks as th
from tests.stacks.peft_job import CAUSAL, adapted, logits, lora, opened, save_base
from tests.stacks.test_peft_4bit import CONFIGS, in_4_bits, qlora
from tests.stacks.test_transformers_attach import BEST, finish, left_by_the_plain_trainer
from tests.stacks.trainer_job import Tokens, assert_exact_at_every_stop, outcome, trainer_for, until_done
from tests.training import assert_same

# PEFT remarks on GPT-2's transposed layers and tied embeddings.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base(tmp_path_factory.mktemp("base"))


def test_checkpoints_hold_the_adapter_and_the_best_is_loaded_opened_and_merged(tmp_path, base):
    build = partial(trainer_for, model=lambda: adapted(base, lora(modules_to_save=["ln_f"])), max_steps=6, **BEST)
    model, run = assert_exact_at_every_stop(build, tmp_path).model, tmp_path / "resumed"

    assert set(th.load_weights(run / "iter_6")) == {
        name for name, value in model.named_parameters() if value.requires_grad
    }
    assert_same(logits(opened(base, run / "output_best")), logits(model))
    th.tools.export(run / "output_best", tmp_path / "merged", base=base, merge=True)
    assert logits(CAUSAL.from_pretrained(tmp_path / "merged")).allclose(logits(model), atol=1e-5)


def test_a_4_bit_base(tmp_path):
    CAUSAL.from_config(CONFIGS["gpt2"]).save_pretrained(base := tmp_path / "base")
    model = assert_exact_at_every_stop(
        partial(trainer_for, model=lambda: qlora(base, "gpt2"), max_steps=3), tmp_path
    ).model

    assert_same(logits(PeftModel.from_pretrained(in_4_bits(base, "gpt2"), tmp_path / "resumed/output")), logits(model))


def test_the_trainers_own_checkpoint_of_an_adapter_is_carried_on_from(tmp_path, base):
    build = partial(trainer_for, model=lambda: adapted(base), data=lambda: Tokens(9), max_steps=6)
    expected = left_by_the_plain_trainer(build, tmp_path, 4)

    trainer, _ = until_done(lambda: build(tmp_path), 5)

    assert_same(outcome(trainer)["weights"], expected["weights"])


def test_a_model_whose_adapter_was_merged_is_saved_whole(tmp_path, base):
    model = finish(tmp_path, model=lambda: adapted(base).merge_and_unload().requires_grad_(), max_steps=2).model

    assert_same(logits(CAUSAL.from_pretrained(tmp_path / "output")), logits(model))
