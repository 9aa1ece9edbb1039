"""DeepSpeed's own folders, against its own converter. WRITE_SAMPLES=1 makes tests/data/samples/deepspeed."""

import os
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file

from tests.ranks.jobs import from_all
from tests.stacks.zero.jobs import BF16, Job, state_of, weights_of
from tests.stacks.zero.test_changes import on_leader
from tests.stacks.zero.test_resume import SETUPS
from tests.training import assert_same
from trainhooks.weights import load_weights

SAMPLES = Path(__file__).parents[2] / "data" / "samples" / "deepspeed"


def keep_as_sample(name, folder, expected):
    def copy():
        shutil.copytree(
            folder, SAMPLES / name / "saved", ignore=shutil.ignore_patterns("*.py", "output", "journal", ".*")
        )
        save_file({key: value.clone() for key, value in expected.items()}, SAMPLES / name / "expected.safetensors")

    if os.environ.get("WRITE_SAMPLES"):
        on_leader(copy)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", ["1", "1-wide_gradients", "2-bf16", "3", "3-bf16"])
def test_a_folder_gives_the_master_weights(folder, setup):
    stage, config = SETUPS[setup]
    engine = Job(None, stage, **config).train_without_a_run().engine
    engine.save_checkpoint(folder)
    weights = dict(load_weights(folder))

    assert list(weights) == list(engine.module.state_dict())
    if setup == "1-wide_gradients":
        # The converter cannot read this optimizer's files.
        expected = (state := state_of(engine))["master"]
        assert_same({name: weights[name] for name in expected}, expected)
        assert_same(weights["frozen.weight"], state["weights"]["frozen.weight"])
    else:
        from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

        expected = get_fp32_state_dict_from_zero_checkpoint(folder)
        # Under ZeRO-1 the converter leaves out what is frozen.
        frozen = dict(engine.module.frozen.state_dict(prefix="frozen.")) if stage == 1 else {}
        assert_same(weights, {name: (frozen | expected)[name] for name in weights})
    if setup in ("2-bf16", "3"):
        keep_as_sample(f"zero_{stage}", folder, expected)


@pytest.mark.ranks(2)
def test_our_own_parts_give_the_models_weights(folder):
    expected = from_all(weights_of(Job(folder, 3, **BF16).train(1).engine))[0]
    assert_same(dict(load_weights(folder)), expected)
    keep_as_sample("parts", folder, expected)
