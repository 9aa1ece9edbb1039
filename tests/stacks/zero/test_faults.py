"""Kills, damage and the files themselves."""

import contextlib
import io

import pytest
import torch

import trainhooks as th
from tests.ranks.jobs import from_all
from tests.ranks.launching import torchrun
from tests.ranks.test_mirror import RUN, move  # noqa: F401
from tests.stacks.zero import memory
from tests.stacks.zero.jobs import BF16, Job, StopAt, weights_of
from tests.stacks.zero.test_changes import on_leader
from tests.training import assert_same, flip_bit, names
from trainhooks import tools
from trainhooks.integrations.deepspeed import DeepSpeedProcessor
from trainhooks.weights import load_weights


def test_a_rank_that_is_killed_during_a_save_costs_only_that_save(tmp_path):
    killed = torchrun(2, "-m", "tests.stacks.zero.killed", folder := tmp_path / "run")
    assert killed.returncode and "SIGKILL" in killed.stdout, killed.stdout
    assert "epoch_1" in names(folder) and "iter_4" not in names(folder)

    again = torchrun(2, "-m", "tests.stacks.zero.killed", folder)
    assert again.stdout.count("Exact, from epoch_1.") == 2, again.stdout
    assert tools.verify(folder).ok and not list(folder.glob("iter_4*"))


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("stage", "file"), [(3, ".parts/1.safetensors"), (2, ".parts/1.safetensors"), (3, "_trainer_state.parts/1.pth")]
)
def test_a_flipped_bit_in_one_ranks_part_sends_all_ranks_back(folder, stage, file):
    expected = Job(folder, stage, **BF16).train().outcome()
    on_leader(lambda: flip_bit(folder / f"epoch_2{file}"))
    job = Job(folder, stage, seed=3, **BF16).train()

    assert job.run.resumed_from.endswith("epoch_1")
    assert_same(job.outcome(), expected)
    assert list((folder / "damaged").rglob(file.rpartition("/")[2]))


@pytest.mark.ranks(2)
def test_retention_removes_every_ranks_files_and_the_tools_read_the_rest(folder):
    weights = from_all(weights_of(Job(folder, 3).train(3).engine))[0]

    assert {path.name.partition(".")[0].removesuffix("_trainer_state") for path in folder.glob("epoch_*")} == {
        "epoch_2",
        "epoch_3",
    }
    assert [check.name for check in tools.verify(folder).checks if check.status == "ok"] == [
        *("epoch_2", "epoch_3", "output")
    ]
    on_leader(lambda: tools.export(folder / "epoch_3", folder / "whole.safetensors"))
    assert_same(dict(load_weights(folder / "whole.safetensors")), weights)


@pytest.mark.ranks(2)
def test_the_mirror_carries_the_job_from_one_pair_of_disks_to_another(folder, move):  # noqa: F811
    config = {"accumulation": 2, **BF16}
    for disks, stop in [("ab", 2), ("ab", 1), ("cd", 2), ("ba", None)]:
        move(*disks)
        with contextlib.suppress(SystemExit):
            job = Job(RUN, 3, **config).train(2, [StopAt(stop)], mirror=folder / "safe")

    assert job.run.resumed_from.endswith("iter_4")
    assert_same(job.outcome(), Job(None, 3, **config).train_without_a_run().outcome())
    assert_same(dict(load_weights(folder / "safe" / "output")), from_all(weights_of(job.engine))[0])


class Scrambled(DeepSpeedProcessor):
    model_suffix = ".bin"

    def save_model_state(self, state_dict, file):
        torch.save(state_dict, buffer := io.BytesIO())
        file.write(buffer.getvalue()[::-1])

    def load_model_state(self, file):
        return torch.load(io.BytesIO(file.read()[::-1]))

    save_trainer_state, load_trainer_state = save_model_state, load_model_state


@pytest.mark.ranks(2)
def test_a_format_of_the_users_applies_to_every_part(folder):
    Job(folder, 3).train(1, processor=Scrambled())
    job = Job(folder, 3, seed=3).train(2, processor=Scrambled())

    assert_same(job.outcome(), Job(None, 3).train_without_a_run().outcome())
    assert_same(dict(load_weights(folder / "output", processor=Scrambled())), from_all(weights_of(job.engine))[0])
    parts = [path for path in folder.glob("epoch_2*/*") if path.name != "index.json"]
    assert len(parts) == 7 and all(path.read_bytes().endswith(b"\4\3KP") for path in parts)
    with pytest.raises(th.FormatError, match="Scrambled"):
        load_weights(folder)


@pytest.mark.ranks(3)
def test_no_rank_holds_more_than_its_share(folder):
    grown, buffer = memory.measure(folder), 32

    assert (folder / "output" / "model.safetensors").stat().st_size > memory.WEIGHTS << 20
    assert grown["save"] < grown["share"] + buffer, grown
    assert grown["resume"] < grown["share"] + buffer, grown
    assert grown["output"] < buffer, grown
