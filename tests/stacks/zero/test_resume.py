"""A job that is stopped after every batch and epoch ends as one that ran without a Run, on real ranks."""

import pytest

import trainhooks as th
from tests.ranks.jobs import from_all
from tests.stacks.zero.installation import has_cpu_adam, import_deepspeed
from tests.stacks.zero.jobs import (
    BF16,
    FP16,
    OFFLOAD,
    WARMUP,
    WIDE_GRADIENTS,
    Job,
    Net,
    assert_exact,
    config_for,
    state_of,
    warnings_in,
    weights_of,
)
from tests.training import assert_same
from trainhooks.hooks.observation import state_by_key
from trainhooks.integrations.deepspeed import DeepSpeedProcessor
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
    "3-second_copy": (3, {"zero": {"zero_hpz_partition_size": 2}}),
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


@pytest.mark.ranks(2)
def test_a_model_that_is_partitioned_as_it_is_built_and_has_a_load_hook(folder, caplog):
    def model():
        with import_deepspeed().zero.Init(config_dict_or_path=config_for(3, **BF16)):
            net = Net()
        net.head.register_load_state_dict_pre_hook(lambda *_: None)
        return net

    assert_exact(folder, caplog, 3, model=model, **BF16)


@pytest.mark.ranks(2)
def test_saving_and_loading_without_a_run(folder):
    saved, other = Job(None, 3, **BF16).train_without_a_run(1), Job(None, 3, seed=1, **BF16).train_without_a_run(2)
    DeepSpeedProcessor().save_checkpoints(th.TrainingState(saved.engine), folder / "by_hand")
    report = DeepSpeedProcessor().load_checkpoints(folder / "by_hand", th.TrainingState(other.engine))

    assert not report.caveats
    assert_same(state_of(other.engine), state_of(saved.engine))
    assert other.engine.get_lr() == saved.engine.get_lr()


@pytest.mark.ranks(2)
def test_a_checkpoint_without_the_optimizer_gives_the_master_weights_the_models(folder, caplog):
    job = Job(folder, 2, **BF16)
    job.saves = th.CheckpointHook(save_optimizers=False)
    weights = weights_of(job.train(1).engine)
    state = state_of(Job(folder, 2, seed=1, **BF16).train(1).engine, keys=())

    assert_same(state, {"weights": weights, "master": {name: weights[name].float() for name in state["master"]}})
    assert "the optimizer starts afresh" in "".join(warnings_in(caplog))
