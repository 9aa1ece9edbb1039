"""FSDP2 and other DTensor models: the two layouts, skipped parameters and whole outputs."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import trainhooks as th
from tests.ranks.jobs import Gathered, Replicated, Sharded, Tied, bare, from_all, mesh, whole
from tests.training import StopAt, assert_same, names

pytestmark = pytest.mark.ranks(2)
both_processors = pytest.mark.parametrize("kind", [Sharded, Gathered])


def test_each_rank_writes_its_part_and_none_gathers(folder, background, monkeypatch):
    job = Sharded(folder)
    with job.open([th.CheckpointHook(None, every_steps=1, keep_last=1)], background=background) as run:
        monkeypatch.delattr(DTensor, "full_tensor")
        for _ in range(2):
            job.step()
            run.step_end()
        run.wait()
        monkeypatch.undo()
    assert sorted(str(path.relative_to(folder)) for path in folder.glob("iter*/*")) == [
        "iter_2.distcp/.metadata",
        "iter_2.distcp/__0_0.distcp",
        "iter_2.distcp/__1_0.distcp",
        "iter_2.distcp/metadata.pkl",
        "iter_2_trainer_state.distcp/.metadata",
        "iter_2_trainer_state.distcp/__0_0.distcp",
        "iter_2_trainer_state.distcp/__1_0.distcp",
        "iter_2_trainer_state.distcp/metadata.pkl",
        "iter_2_trainer_state.distcp/rest.pth",
        "iter_2_trainer_state.ranks/1.pth",
    ]
    assert torch.load(folder / "iter_2_trainer_state.distcp/rest.pth")["meta"]["ties"] == {
        "second.weight": "first.weight"
    }
    again = Sharded(folder)
    with monkeypatch.context() as patch:
        patch.delattr(DTensor, "full_tensor")
        th.ShardedProcessor().load_checkpoints(folder, again.state, strict=False)
    assert_same(again.shared, job.shared)


@pytest.mark.parametrize(
    ("writer", "reader"), [(Sharded, Gathered), (Gathered, Sharded), (Sharded, Replicated), (Replicated, Sharded)]
)
def test_either_processor_reads_the_others_checkpoint(folder, writer, reader):
    written = writer(folder).train(2, [StopAt(2)])
    read = reader(folder, seed=1)
    with read.open([]):
        assert_same(read.shared, written.shared)
        assert_same(read.weights, written.weights)
    assert reader(folder).train(2).run.progress.step == 6


def test_ddps_pending_gradients_reach_a_sharded_model_as_their_mean(folder):
    written = Replicated(folder, every=2).train(1, [StopAt(1)])
    first, second = from_all(written.model.module.head.weight.grad)
    read = Sharded(folder)
    with read.open([]):
        assert_same(whole(read.model.head.weight.grad), first / 2 + second / 2)


@both_processors
def test_outputs_are_whole_and_the_best_is_restored(folder, kind, background):
    after_one = kind(folder / "one").train(1, []).weights
    hooks = [th.CheckpointHook(keep_last=1), th.BestCheckpointHook("score", restore_best=True)]
    job = kind(folder / "run").train(3, hooks, [3, 1, 2], background=background)
    assert names(folder / "run") == ["epoch_1", "epoch_3"]
    assert_same(job.weights, from_all(after_one)[0])
    stored = torch.load(folder / "run" / "output_best" / "pytorch_model.bin", weights_only=True)
    assert_same(dict(stored), job.weights)
    assert stored["first.weight"].data_ptr() == stored["second.weight"].data_ptr()
    assert job.model.first.weight is job.model.second.weight
    Tied().load_state_dict(torch.load(folder / "run" / "output" / "pytorch_model.bin", weights_only=True))


@both_processors
def test_a_frozen_backbone_is_left_out_checked_and_put_back(folder, kind, background):
    def train(name, *hooks, seed=0):
        job = kind(folder / name, frozen=True, seed=seed)
        return job.train(2, hooks, [2, 1], processor=kind.processor("backbone.*"), background=background)

    expected = train("straight", th.CheckpointHook())
    everything = expected.everything
    train("run", StopAt(2))
    with pytest.raises(th.MismatchError, match="not the same"):
        train("run", seed=1)
    assert_same(train("run", th.CheckpointHook()).everything, everything)
    assert_same(dict(th.load_weights(folder / "run" / "output")), expected.weights)
    best = train("best", th.CheckpointHook(), th.BestCheckpointHook("score", restore_best=True))
    assert_same(dict(th.load_weights(folder / "best" / "output_best")), best.weights)
    if kind is Sharded:
        stored = dcp.FileSystemReader(folder / "run" / "epoch_2.distcp").read_metadata().state_dict_metadata
    else:
        stored = torch.load(folder / "run" / "epoch_2.pth")
    assert "head.bias" in stored
    assert not [name for name in stored if name.startswith("backbone")]


def test_torchs_own_loader_reads_both_folders(folder):
    job, other = Sharded(folder).train(1), Sharded(None, seed=1)
    weights = other.model.state_dict()
    dcp.load(weights, checkpoint_id=folder / "epoch_1.distcp")
    assert_same(whole(dict(weights)), from_all(job.weights)[0])
    moment = job.optimizer.state_dict()["state"][0]["exp_avg"]
    found = {"optimizer": {"state": {"0": {"exp_avg": torch.zeros_like(moment)}}}}
    dcp.load(found, checkpoint_id=folder / "epoch_1_trainer_state.distcp")
    assert_same(whole(found["optimizer"]["state"]["0"]["exp_avg"]), whole(moment))
    assert_same(dict(th.load_weights(folder / "epoch_1")), whole(dict(weights)))


def test_saving_under_the_same_name_replaces_the_checkpoint(folder):
    job, processor = Sharded(None), th.ShardedProcessor()
    for _ in range(2):
        job.step()
        processor.save_checkpoints(job.state, folder / "latest")
    other = Sharded(None, seed=1)
    processor.load_checkpoints(folder / "latest", other.state)
    assert_same(other.shared, job.shared)
    assert names(folder) == ["latest"]


def test_gradients_that_fsdp_has_not_reduced_are_refused_at_the_first_step(folder):
    job = Sharded(folder, every=2)
    job.model.set_requires_gradient_sync(False)
    with pytest.raises(th.UsageError, match="has not reduced"):
        job.train(1)
    assert job.run.progress.step == 1


def test_accumulation_without_sync_resumes_from_an_optimizer_step(folder):
    class Accumulating(Sharded):
        def step(self, x, y):
            self.model.set_requires_gradient_sync(False)
            self.model(x.flip(1)).sum().backward()
            self.model.set_requires_gradient_sync(True)
            super().step(x, y)

    expected = Accumulating(folder / "straight").train(1, []).everything
    Accumulating(folder / "run").train(1, [StopAt(2)])
    assert_same(Accumulating(folder / "run").train(1).everything, expected)


class Wide(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2))


def tensor_parallel(model):
    return parallelize_module(model, mesh(), {"0": ColwiseParallel(), "2": RowwiseParallel()})


def hybrid(model):
    return fully_shard(model, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard")))


def mixed(model):
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, torch.float32)
    return fully_shard(model, mesh=mesh(), mp_policy=policy)


@both_processors
@pytest.mark.parametrize("wrap", [tensor_parallel, hybrid, mixed, bare])
def test_other_placements_resume_exactly(folder, kind, wrap):
    def make(name):
        job = kind(folder / name, model=Wide, wrap=wrap)
        if wrap in (tensor_parallel, bare):
            job.loader = th.ResumableLoader(job.loader.dataset, batch_size=8, shuffle=True, seed=0, shard=False)
        return job

    expected = make("straight").train(1, []).everything
    make("run").train(1, [StopAt(2)])
    assert_same(make("run").train(1).everything, expected)


@both_processors
def test_a_sum_that_is_yet_to_be_taken_is_saved_whole(folder, rank, kind):
    job = kind(None)
    job.average.values = {"sum": DTensor.from_local(torch.tensor([1.0 + rank]), mesh(), [Partial()])}
    kind.processor().save_checkpoints(job.state, folder / "one")
    for placement in (Replicate(), Partial()):
        job.average.values = {"sum": DTensor.from_local(torch.zeros(1), mesh(), [placement])}
        kind.processor().load_checkpoints(folder / "one", job.state)
        assert whole(job.average.values)["sum"].item() == 3


def test_nan_in_one_ranks_shard_marks_the_checkpoint(folder, rank):
    job = Sharded(None)
    if rank == 1:
        job.model.head.weight.detach().to_local().fill_(torch.nan)
    th.ShardedProcessor().save_checkpoints(job.state, folder / "one")
    dist.barrier()
    assert "NaN" in th.ShardedProcessor().load_checkpoints(folder, job.state).caveats[0]


@pytest.mark.ranks(2)
def test_room_for_the_copy_counts_every_rank_of_the_host_without_torchruns_word(folder, monkeypatch, caplog):
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    # Enough for one rank's copy with its slack, and not for two.
    monkeypatch.setattr("trainhooks.saving.staging.available_bytes", lambda: 8 << 20)
    Sharded(folder).train(1)
    assert "in the foreground" in caplog.text


@pytest.mark.ranks(2)
def test_offloaded_shards_are_gathered_on_the_meshs_device(monkeypatch):
    from trainhooks.layouts.pair import gathered
    from trainhooks.ranks import Ranks

    weight, devices = Sharded("unused").model.head.weight, []
    # No second device is at hand, so the meta device stands in for the mesh's, and nothing is really gathered.
    monkeypatch.setattr(type(weight.device_mesh), "device_type", "meta", raising=False)
    monkeypatch.setattr(DTensor, "full_tensor", lambda self: devices.append(self._local_tensor.device) or torch.ones(1))
    gathered([weight], Ranks())
    assert devices == [torch.device("meta")]
