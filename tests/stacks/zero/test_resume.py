"""A job that is stopped after every batch and epoch ends as one that ran without a Run, on real ranks."""

import pytest

import trainhooks as th
from tests.ranks.jobs import from_all
from tests.stacks.zero.installation import has_cpu_adam, import_deepspeed
from tests.stacks.zero.jobs import BF16, FP16, OFFLOAD, WARMUP, WIDE_GRADIENTS, Job, assert_exact, weights_of
from tests.training import assert_same
from trainhooks.hooks.observation import state_by_key
from trainhooks.state.training import live_state

# An epoch has three batches, so with accumulation most stops fall between two optimizer steps.
SETUPS = {
    "1": (1, {}),
    "1-bf16": (1, {"accumulation": 2, **BF16, **WARMUP}),
    "1-wide_gradients": (1, {"accumulation": 2, **WIDE_GRADIENTS}),
    "1-offload": (1, {"accumulation": 2, **WIDE_GRADIENTS, "zero": OFFLOAD}),
    "2-bf16": (2, {"accumulation": 3, **BF16, "zero": {"round_robin_gradients": True, "parameter_alignment": True}}),
    "2-fp16": (2, {**FP16, **WARMUP}),
    "2-wide_gradients": (2, {"accumulation": 2, **WIDE_GRADIENTS}),
    "2-offload": (2, {"accumulation": 3, **BF16, "zero": OFFLOAD}),
    "3": (3, {"accumulation": 2, "zero": {"sub_group_size": 10}}),
    "3-bf16": (3, {"accumulation": 3, **BF16, **WARMUP}),
    "3-fp16": (3, FP16),
    "3-offload": (3, {"accumulation": 2, **BF16, "zero": {**OFFLOAD, "offload_param": {"device": "cpu"}}}),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("setup", SETUPS)
def test_a_stop_at_every_point_changes_no_bit(folder, caplog, setup):
    stage, config = SETUPS[setup]
    job = assert_exact(folder, caplog, stage, background="-" in setup, **config)

    assert bool(job.engine.skipped_steps) == ("fp16" in setup)
    leaders = from_all(weights_of(job.engine))[0]
    for source in (folder, folder / "output"):
        assert_same(dict(weights := th.weights.load_weights(source)), leaders)
        assert weights["first.weight"] is weights["second.weight"]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("setup", ["2-bf16", "3"])
def test_three_ranks_sum_in_the_same_order_after_a_resume(folder, caplog, setup):
    stage, config = SETUPS[setup]
    assert_exact(folder, caplog, stage, **config)


@pytest.mark.ranks(2)
def test_check_resume_sees_this_ranks_weights_and_moments(folder):
    job, seen = Job(folder, 3), []
    with job.open() as run:
        for batch in run.batches(job.loader):
            job.step(*batch)
            seen.append(state_by_key(live_state(run._state))[0])

    for section, key in (("weights", "first.weight"), ("optimizer", "partitions.0.state.exp_avg")):
        assert len({keys[section][key] for keys in seen}) == 3


# Without the marker, so that the launch does not wait for an outcome that is skipped.
@(pytest.mark.ranks(2) if has_cpu_adam() else pytest.mark.skip("python -m tests.stacks.zero.installation builds it"))
def test_the_cpu_kernel_of_adam_gets_its_bias_correction_back(folder):
    def cpu_adam(model):
        trained = [value for value in model.parameters() if value.requires_grad]
        return import_deepspeed().ops.adam.DeepSpeedCPUAdam(trained, lr=0.05)

    def build(directory):
        return Job(directory, 2, optimizer=cpu_adam, zero=OFFLOAD, **WARMUP)

    build(folder).train(6)
    assert_same(build(folder).train(7).outcome(), build(None).train_without_a_run(7).outcome())
