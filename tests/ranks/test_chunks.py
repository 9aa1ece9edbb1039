"""The leader's work in a sharded save: who writes which chunk, worked out once for as long as nothing changes."""

import io
import pickle

import pytest
import torch
from torch.distributed.tensor import Shard, distribute_tensor

import trainhooks as th
from benchmarks.scaling import held_by, manifest_of
from tests.ranks.jobs import Sharded, mesh
from tests.training import assert_same
from trainhooks.formats import manifest as manifests
from trainhooks.formats.dcp import read_metadata
from trainhooks.layouts import chunks, sharded
from trainhooks.layouts.chunks import Chunk


def square(row, column, sizes=(2, 2), whole=(4, 4)):
    return Chunk("weight", (row, column), sizes, whole, torch.float32)


def test_replicas_share_the_writing_and_each_chunk_is_written_once():
    held = [held_by(rank % 2, 2, [(4, 3)] * 6) for rank in range(4)]
    masks = chunks.assign(held)
    assert [mask.bit_count() for mask in masks] == [3] * 4
    assert masks[0] | masks[2] == masks[1] | masks[3] == 0b111111


def test_empty_shards_are_left_out_but_not_an_empty_tensor():
    assert chunks.assign([held_by(rank, 3, [(1, 2), (0, 2)]) for rank in range(3)]) == [0b01, 0b10, 0]


@pytest.mark.parametrize(
    "held",
    [
        [square(0, 0), square(0, 2), square(2, 0)],
        [square(0, 0), square(0, 2), square(2, 0), square(1, 2)],
        [square(0, 0, (2, 4)), square(3, 0, (2, 4))],
        [square(0, 0, (4, 4)), square(0, 0, (2, 4)), square(2, 0, (2, 4))],
        [square(0, 0, (2, 4)), square(2, 0, (2, 4), whole=(6, 4))],
        [square(0, 0, (0, 4))],
    ],
    ids=["gap", "overlap", "outside", "cut_twice", "two_shapes", "only_empty"],
)
def test_shards_that_are_not_one_tensor_are_refused(held):
    with pytest.raises(th.UsageError, match="shards of 'weight' do not make up one tensor"):
        chunks.assign([[chunk] for chunk in held])


def test_a_thousand_ranks_fit_the_limits_on_the_manifest_and_the_metadata():
    manifest = manifest_of(1024)
    assert manifests.decode(manifests.encode(manifest), "the manifest") == manifest
    files = [(f"__{rank}_0.distcp", [(held_by(rank, 1024, [(2048, 8)])[0], 0, 64)]) for rank in range(1024)]
    pickled = chunks.pickled_metadata([], files)
    ours, torchs = read_metadata(io.BytesIO(pickled), "the metadata"), pickle.loads(pickled)
    assert len(ours.storage_data) == 1024 and ours.storage_data == torchs.storage_data


@pytest.mark.ranks(2)
def test_the_leader_plans_again_only_when_a_rank_holds_something_else(folder, rank, monkeypatch, background):
    calls, grown = [], {}
    for module, name in ((chunks, "assign"), (sharded, "pickled_metadata")):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *given, real=real: calls.append(real.__name__) or real(*given))
    job, counts = Sharded(folder), []
    with job.open([], components={"grown": grown}, background=background) as run:
        # From one row to two, the leader's own shard stays as it is.
        for rows in (1, 1, 1, 2, 2):
            grown["values"] = distribute_tensor(torch.arange(rows * 3.0).view(rows, 3), mesh(), [Shard(0)])
            job.step()
            run.step_end()
            run.save()
            run.wait()
            counts.append(calls.count("assign"))
    assert counts == ([2, 2, 2, 3, 3] if rank == 0 else [0] * 5)
    assert calls.count("pickled_metadata") == 3
    grown.clear()
    with (resumed := Sharded(folder, seed=1)).open([], components={"grown": grown}):
        assert_same([grown["values"], resumed.weights], [torch.arange(6.0).view(2, 3), job.weights])
