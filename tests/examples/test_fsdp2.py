import torch

from tests.ranks.launching import torchrun
from tests.training import audit_findings, names


def test_two_ranks_leave_sharded_checkpoints_and_a_whole_model(tmp_path):
    done = torchrun(2, "examples/fsdp2.py", tmp_path, CUDA_VISIBLE_DEVICES="")
    assert (done.returncode, audit_findings(done.stdout)) == (0, []), done.stdout
    assert names(tmp_path) == ["epoch_2", "epoch_3"]
    assert (tmp_path / "epoch_3.distcp" / "__1_0.distcp").exists()
    assert torch.load(tmp_path / "output" / "pytorch_model.bin", weights_only=True)["0.weight"].shape == (32, 8)
