"""A rank with much state of its own writes it itself."""

import shutil

import pytest
import torch
import torch.distributed as dist

import trainhooks as th
from tests.processors.own_formats import Scrambled, ScrambledShards, scrambled
from tests.ranks.jobs import Replicated, Sharded
from tests.ranks.test_disks import RUN, mount
from tests.training import StopAt, assert_same, flip_bit, names
from trainhooks import storage


class Replay(Replicated):
    """Each rank keeps 2 MB of its own, which training changes. Gradients are pending at every other step."""

    def __init__(self, directory):
        super().__init__(directory, every=2)
        self.memory = torch.zeros(1 << 19)

    def open(self, hooks=None, **arguments):
        return super().open(hooks, per_rank_components={"seen": self.seen, "memory": self.memory}, **arguments)

    def step(self, x=None, y=None):
        super().step(x, y)
        self.memory += self.seen[-1]

    @property
    def everything(self):
        return [*super().everything, self.memory]


def on_rank_0(action):
    dist.barrier()
    if dist.get_rank() == 0:
        action()
    dist.barrier()


@pytest.mark.ranks(2)
def test_large_state_is_written_by_its_rank_and_resumes_exactly(folder, rank, background, monkeypatch):
    written, write = [], storage.write
    monkeypatch.setattr(storage, "write", lambda path, *more: written.append(path) or write(path, *more))
    Replay(folder / "run").train(2, [th.CheckpointHook(None, 1, keep_last=1), StopAt(3)], background=background)
    own = folder / "run/iter_3_trainer_state.ranks/1.pth"
    assert (str(own) in written) == (rank == 1)
    assert torch.load(folder / "run/iter_3_trainer_state.pth", weights_only=True)["ranks"][1] is None
    assert "memory" in torch.load(own, weights_only=True)["components"]
    assert not list((folder / "run").glob("iter_2*"))
    assert_same(Replay(folder / "run").train(2).everything, Replay(folder / "straight").train(2, []).everything)


@pytest.mark.ranks(2)
def test_flipped_bit_in_a_ranks_file_sets_the_checkpoint_aside(folder):
    expected = Replay(folder).train(2).everything
    on_rank_0(lambda: flip_bit(folder / "epoch_2_trainer_state.ranks/1.pth"))
    job = Replay(folder).train(2)
    assert job.run.resumed_from.endswith("epoch_1")
    assert_same(job.everything, expected)
    assert list(folder.glob("damaged/*/*.ranks/1.pth"))


@pytest.mark.ranks(2)
def test_rank_without_the_folder_sends_its_state_and_is_sent_its_file(folder, rank):
    mount(folder / str(rank))
    expected = Replay(folder / "straight").train(2, []).everything
    Replay(folder / "0/run").train(2, [StopAt(1)])
    Replay(RUN).train(2, [StopAt(3)])
    assert_same(Replay(RUN).train(2).everything, expected)
    assert not (folder / "1").exists()


@pytest.mark.ranks(2)
def test_copied_pair_needs_the_ranks_files_and_says_so(folder):
    expected = Replay(folder / "run").train(1).everything
    on_rank_0(lambda: (folder / "run/epoch_1.json").unlink())
    hooks = [th.LoadCheckpointHook(resume_from=folder / "run/epoch_1")]
    assert_same(Replay(folder / "a").train(1, hooks).everything, expected)
    on_rank_0(lambda: shutil.rmtree(folder / "run/epoch_1_trainer_state.ranks"))
    with pytest.raises(th.DamageError, match=r"Copy its folder epoch_1_trainer_state\.ranks"):
        Replay(folder / "b").train(1, hooks)


@pytest.mark.ranks(2)
def test_saves_with_pending_gradients(folder):
    Replay(folder).train(2, [StopAt(3)])
    assert names(folder) == ["iter_3"]


@pytest.mark.ranks(3, after="test_saves_with_pending_gradients")
def test_another_number_of_ranks_gets_the_mean_of_all_pending_gradients(folder, earlier):
    saved = [
        torch.load(earlier / "iter_3_trainer_state.pth")["ranks"][0],
        torch.load(earlier / "iter_3_trainer_state.ranks/1.pth"),
    ]
    job = Replay(folder)
    with job.open([th.LoadCheckpointHook(resume_from=earlier)]):
        mean = sum(own["gradients"]["head.bias"] / 2 for own in saved)
        assert_same(job.model.module.head.bias.grad, mean)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("kind", "processor"), [(Replay, Scrambled), (Sharded, ScrambledShards)])
def test_no_ranks_state_gets_past_a_processors_own_format(folder, kind, processor):
    kind(folder / "run").train(2, [StopAt(4)], processor=processor())
    for file in (folder / "run").glob("iter_4*/**/*"):
        assert "metadata" in file.name or scrambled(file.read_bytes()).startswith(b"PK")
    assert bool(list((folder / "run").glob("*.ranks"))) == (kind is Sharded)
    resumed = kind(folder / "run").train(2, processor=processor()).everything
    assert_same(resumed, kind(folder / "straight").train(2, []).everything)
