"""Pipelines, tensor parallelism within FSDP2, and FSDP1, on real ranks."""

import signal
from functools import partial

import pytest

import trainhooks as th
from tests.stacks import mesh_checks as checks
from tests.stacks.forked_ranks import launch, on_ranks
from tests.stacks.mesh_jobs import Fsdp1, Fsdp2, Mesh, Pipeline
from tests.training import flip_bit, names

Sharded, Gathered = th.ShardedProcessor, th.CheckpointProcessor
JOBS = {
    "pipeline": (2, Pipeline),
    "interleaved": (2, partial(Pipeline, each=2)),
    "pipeline_fsdp2": (4, Pipeline),
    "pipeline_fsdp2_accumulating": (4, partial(Pipeline, every=2)),
    "mesh": (4, Mesh),
    "fsdp1": (2, Fsdp1),
    "fsdp1_orig_params": (2, partial(Fsdp1, use_orig_params=True)),
    "fsdp1_hybrid": (4, partial(Fsdp1, hybrid=True)),
    "fsdp1_bf16": (2, partial(Fsdp1, bf16=True, strategy="SHARD_GRAD_OP")),
    "fsdp1_unsharded": (2, partial(Fsdp1, strategy="NO_SHARD", use_orig_params=True)),
    "fsdp1_accumulating": (2, partial(Fsdp1, every=2)),
    "fsdp1_orig_accumulating": (2, partial(Fsdp1, every=2, use_orig_params=True)),
}
CLASHING = {
    "pipeline": (2, partial(Pipeline, same_names=True)),
    "pipeline_fsdp2": (4, partial(Pipeline, same_names=True)),
    "mesh": (4, partial(Mesh, dropout=True)),
}
ALSO_GATHERED = ("interleaved", "pipeline_fsdp2", "mesh", "fsdp1_orig_params")


@pytest.mark.parametrize(
    ("name", "processor"), [*((name, Sharded) for name in JOBS), *((name, Gathered) for name in ALSO_GATHERED)]
)
def test_a_stop_at_each_step_changes_no_bit_and_the_output_is_one_whole_model(tmp_path, name, processor):
    count, job = JOBS[name]
    on_ranks(count, checks.exact_and_whole, job, tmp_path, processor)


@pytest.mark.parametrize("processor", [Sharded, Gathered])
@pytest.mark.parametrize("name", CLASHING)
def test_different_layers_under_one_name_resume_exactly_and_are_told_of(tmp_path, name, processor):
    count, job = CLASHING[name]
    on_ranks(count, checks.exact_and_told, job, tmp_path, processor)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("pipeline", "iter_2_trainer_state.ranks/1.pth"),
        ("mesh", "iter_2.distcp/__3_0.distcp"),
        ("fsdp1", "iter_2_trainer_state.distcp/__1_0.distcp"),
    ],
)
def test_a_killed_rank_and_then_a_flipped_bit_each_cost_one_checkpoint(tmp_path, name, part):
    (count, job), run = JOBS[name], tmp_path / "run"
    codes, errors = launch(count, checks.killed_in_the_third_save, job, run)
    assert codes == [1] * (count - 1) + [-signal.SIGKILL], errors
    assert "Lost contact with another rank" in errors
    assert names(run) == ["iter_1", "iter_2"]
    flip_bit(run / part)
    on_ranks(count, checks.exact_from, job, tmp_path, "iter_1")


def test_a_mesh_is_resharded_to_other_meshes(tmp_path):
    on_ranks(4, checks.save, Mesh, tmp_path)
    on_ranks(4, checks.resharded, [partial(Mesh, tp=1), partial(Mesh, tp=4)], tmp_path)
    on_ranks(2, checks.resharded, [Mesh], tmp_path)


def test_fsdp1_is_resharded_and_changes_places_with_fsdp2(tmp_path):
    on_ranks(2, checks.save, Fsdp1, tmp_path / "flat")
    on_ranks(4, checks.resharded, [Fsdp1, partial(Fsdp1, use_orig_params=True), Fsdp2], tmp_path / "flat")
    on_ranks(2, checks.save, Fsdp2, tmp_path / "second")
    on_ranks(2, checks.resharded, [Fsdp1], tmp_path / "second")


def test_fsdp1_refuses_the_gradients_that_it_cannot_carry_over(tmp_path):
    on_ranks(2, checks.flat_gradients_are_refused, tmp_path)
    on_ranks(4, checks.refused, Fsdp1, tmp_path / "pending", "within gradient accumulation")


def test_a_pipeline_that_is_split_otherwise_takes_the_weights_alone(tmp_path):
    on_ranks(2, checks.save, Pipeline, tmp_path)
    on_ranks(2, checks.refused, partial(Pipeline, each=2), tmp_path / "run", "Cannot load")
    on_ranks(4, checks.refused, Pipeline, tmp_path / "run", "cannot be resumed on 4.*load_all_state=False")
    on_ranks(4, checks.weights_alone, partial(Pipeline, each=2), tmp_path)


def test_output_from_is_refused_for_a_pipeline(tmp_path):
    on_ranks(2, checks.output_from_is_refused, tmp_path)


def test_offloaded_shards_meet_no_collective_before_they_are_on_the_meshs_device(tmp_path):
    on_ranks(2, checks.offloaded, tmp_path)


@pytest.mark.parametrize("check", [checks.through_accelerate, checks.through_lightning])
def test_fsdp1_under_other_trainers(tmp_path, check):
    on_ranks(2, check, tmp_path)
