"""Ranks that do not share a disk: ``disk://`` leads to another folder on each."""

import os
import shutil

import pytest
import torch.distributed as dist
from iopath.common.file_io import PathHandler, g_pathmgr

import trainhooks as th
from tests.ranks.jobs import Gathered, Replicated, Sharded
from tests.training import StopAt, assert_same, flip_bit, names
from trainhooks.ranks import agreement

pytestmark = pytest.mark.ranks(2)
RUN = "disk://host/run"


class Disk(PathHandler):
    def __init__(self, root):
        super().__init__()
        self.root = root

    def _get_supported_prefixes(self):
        return ["disk://"]

    def _local(self, path):
        return self.root / path.removeprefix("disk://host").lstrip("/")

    def _open(self, path, mode="r", buffering=-1, **_):
        return self._local(path).open(mode)

    def _exists(self, path, **_):
        return self._local(path).exists()

    def _isdir(self, path, **_):
        return self._local(path).is_dir()

    def _ls(self, path, **_):
        return os.listdir(self._local(path))

    def _mkdirs(self, path, **_):
        self._local(path).mkdir(parents=True, exist_ok=True)

    def _rm(self, path, **_):
        self._local(path).unlink()


def mount(root):
    g_pathmgr.register_handler(Disk(root), allow_override=True)


@pytest.mark.parametrize("kind", [Replicated, Gathered])
def test_the_writer_sends_its_files_to_a_rank_that_lacks_them(folder, rank, kind, background, monkeypatch):
    monkeypatch.setattr(agreement, "_CHUNK", 20_000)
    mount(folder / str(rank))
    expected = kind(folder / "straight").train(2, []).everything
    kind(RUN).train(2, [StopAt(2)], background=background)
    assert_same(kind(RUN).train(2, background=background).everything, expected)
    assert not (folder / "1").exists()


def test_a_stale_copy_on_another_disk_is_not_used(folder, rank):
    mount(folder / str(rank))
    Replicated(folder / "1" / "run", seed=1).train(1)
    expected = Replicated(folder / "0" / "run").train(1).everything
    assert_same(Replicated(RUN).train(1).everything, expected)


def test_a_writer_that_moved_to_an_empty_disk_does_not_start_afresh(folder, rank):
    Replicated(folder / "1" / "run").train(1)
    mount(folder / str(rank))
    with pytest.raises(th.UsageError, match="none on the disk of rank 0"):
        Replicated(RUN).train(2)


def test_sharded_saving_says_that_it_needs_a_shared_disk(folder, rank):
    mount(folder / str(rank))
    with pytest.raises(th.UsageError, match=r"Ranks \[1\] do not see"):
        Sharded(RUN).train(1)
    Sharded(folder / "0" / "run").train(1)
    assert_same(Gathered(RUN).train(2).everything, Gathered(folder / "straight").train(2, []).everything)


def test_sharded_saving_works_on_a_shared_remote_prefix(folder, background):
    mount(folder)
    expected = Sharded(folder / "straight").train(2, []).everything
    Sharded(RUN).train(2, [StopAt(2)], background=background)
    assert_same(Sharded(RUN).train(2, [th.CheckpointHook(keep_last=1)], background=background).everything, expected)
    assert names(RUN) == ["epoch_2"]


@pytest.mark.parametrize("part", [0, 1])
def test_one_ranks_faulty_view_does_not_condemn_a_sharded_checkpoint(folder, rank, part):
    Sharded(folder / "0" / "run").train(2)
    if rank == 1:
        shutil.copytree(folder / "0", folder / "1")
        flip_bit(folder / "1" / "run" / "epoch_2.distcp" / f"__{part}_0.distcp")
    dist.barrier()
    mount(folder / str(rank))
    with pytest.raises(th.StorageError, match="Rank 1 cannot read a file that another rank finds whole"):
        Gathered(RUN).train(3)
    assert names(folder / "0" / "run") == ["epoch_1", "epoch_2"]
