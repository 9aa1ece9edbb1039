"""A processor of the user's says what its outputs hold."""

import pytest
import safetensors.torch
import torch

import trainhooks as th
from tests.training import Job, StopAt, assert_same, contents, flip_bit
from trainhooks.weights import CkptIncludeKernel

PROCESSORS = [th.CheckpointProcessor, th.SafetensorsProcessor, th.ShardedProcessor]
PARTS = {"head.safetensors": CkptIncludeKernel("head.*"), "parts/bias.safetensors": CkptIncludeKernel("head.bias")}


def with_kernels(kernels=PARTS, kind=th.CheckpointProcessor, **arguments):
    return type("Parts", (kind,), {"output_kernels": lambda self, model: kernels})(**arguments)


def launch(folder, stop=None, **arguments):
    job = Job(folder)
    job.model.backbone.requires_grad_(False)
    hooks = [th.CheckpointHook(), th.BestCheckpointHook("score"), StopAt(stop)]
    return job.train(3, hooks, [1, 3, 2], processor=with_kernels(**arguments))


def head_of(path):
    return {name: value for name, value in th.load_weights(path).items() if name.startswith("head.")}


@pytest.mark.parametrize("kind", PROCESSORS)
def test_outputs_hold_parts_of_their_own_checkpoints_while_a_partial_run_goes_on(tmp_path, kind):
    for stop, newest in ((7, "iter_7"), (None, "epoch_3")):
        launch(tmp_path, stop, kind=kind, skip_frozen=True)
        for output, source in (("output", newest), ("output_best", "epoch_2")):
            head = head_of(tmp_path / source)
            assert_same(dict(th.load_weights(tmp_path / output)), head)
            bias = safetensors.torch.load_file(tmp_path / output / "parts/bias.safetensors")
            assert_same(bias, {"head.bias": head["head.bias"]})
            assert not list((tmp_path / output).glob("*model*"))


def test_output_that_is_up_to_date_is_not_written_again(tmp_path):
    calls = []
    launch(tmp_path, kernels={"all.safetensors": lambda state_dict: calls.append(1) or state_dict})
    assert len(calls) == 3 + 2


def test_tensor_under_two_names_is_there_under_both_for_other_readers(tmp_path):
    launch(tmp_path, kernels={"two.safetensors": lambda state_dict: dict.fromkeys("ab", state_dict["head.bias"])})
    assert list(safetensors.torch.load_file(tmp_path / "output/two.safetensors")) == ["a", "b"]


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("harm", [flip_bit, lambda path: path.unlink()], ids=["flipped", "removed"])
def test_each_file_is_checked_and_made_anew(tmp_path, name, harm):
    launch(tmp_path)
    before = contents(tmp_path / "output_best")
    harm(tmp_path / "output_best" / name)
    assert [check.path for check in th.tools.verify(tmp_path).checks if check.status != "ok"] == [
        str(tmp_path / "output_best")
    ]
    launch(tmp_path)
    assert contents(tmp_path / "output_best") == before


def test_update_that_fails_halfway_vouches_for_nothing_and_is_finished_by_the_next_launch(tmp_path):
    def fail(state_dict):
        raise OSError("The disk is full.")

    launch(tmp_path, 4)
    with pytest.raises(OSError, match="disk is full"):
        launch(tmp_path, kernels={**PARTS, "parts/bias.safetensors": fail})
    assert th.tools.verify(tmp_path / "output").checks[0].status == "unchecked"
    launch(tmp_path)
    assert_same(dict(th.load_weights(tmp_path / "output")), head_of(tmp_path / "epoch_3"))
    assert th.tools.verify(tmp_path / "output").checks[0].status == "ok"


def test_such_an_output_stands_for_its_checkpoint_when_a_model_is_loaded_or_exported(tmp_path):
    launch(tmp_path / "run", kernels={"model.safetensors": CkptIncludeKernel("head.*")})
    job, best = Job(tmp_path, seed=1), th.load_weights(tmp_path / "run/epoch_2")
    th.CheckpointProcessor().load_checkpoints(tmp_path / "run/output_best", job.state, load_all_state=False)
    assert_same(job.weights, dict(best))
    th.tools.export(tmp_path / "run/output_best", tmp_path / "best.pth")
    assert_same(torch.load(tmp_path / "best.pth"), best)


def test_file_of_the_users_is_not_replaced(tmp_path):
    (tmp_path / "output").mkdir()
    (tmp_path / "output/head.safetensors").write_text("mine")
    with pytest.raises(th.UsageError, match="head.safetensors, which trainhooks did not write"):
        launch(tmp_path)


@pytest.mark.parametrize(
    ("kernels", "message"),
    [
        (None, "must map file names to kernels"),
        ({"a.safetensors": "head.*"}, "must map file names to kernels"),
        ({"a.pth": dict}, "must map file names to kernels"),
        ({"a.pth": CkptIncludeKernel("*")}, "ends in .safetensors"),
        ({"../a.safetensors": CkptIncludeKernel("*")}, "within the folder"),
    ],
)
def test_wrong_kernels_are_refused_at_the_start(tmp_path, kernels, message):
    with pytest.raises(th.UsageError, match=message):
        launch(tmp_path, kernels=kernels)
    assert th.list_checkpoints(tmp_path) == []
