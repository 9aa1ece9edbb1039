"""Sharded tensors, on two real ranks. Run as a script, this file is one of them."""

import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.versions import fsdp_on_cpu
from trainhooks.tensors.fingerprints import fingerprints, local_fingerprint
from trainhooks.tensors.identity import Ties
from trainhooks.tensors.names import unwrapped_state_dict
from trainhooks.weights import FrozenChangedError, load_state_dict_into_model, with_check_parameter_frozen
from trainhooks.weights.loading import like


@fsdp_on_cpu
def test_ranks_load_their_slices_alone_and_agree_on_fingerprints(tmp_path):
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, __file__, str(tmp_path)]
    ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(timeout=240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


def build(seed):
    torch.manual_seed(seed)
    # Rank 1 gets an uneven shard of the first layer and empty ones of the others.
    return nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 1), nn.Linear(1, 1), nn.Linear(1, 1))


def one_rank(folder, rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group(
        "gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2, timeout=timedelta(seconds=120)
    )
    mesh = init_device_mesh("cpu", (2,))
    whole, x = build(1).state_dict(), torch.ones(2, 4)
    for hooked in (False, True):
        model = fully_shard(build(0), mesh=mesh)
        if hooked:
            model[0].register_load_state_dict_post_hook(lambda module, keys: None)
        with torch.no_grad():
            model(x)  # leaves the root's parameters gathered
        for turn in range(2):  # a collective in the load would meet the other rank's barrier
            if turn == rank:
                load_state_dict_into_model(whole, model)
            dist.barrier()
        assert fingerprints(unwrapped_state_dict(model), whole) == fingerprints(whole, whole)
        assert torch.equal(model(x), build(1)(x))

    state = unwrapped_state_dict(model)
    mine = whole["0.weight"].chunk(2)[rank]
    assert local_fingerprint(state["0.weight"]) == local_fingerprint(mine)
    assert torch.equal(like(whole["0.weight"], state["0.weight"]).to_local(), mine)
    other = load_state_dict_into_model(state, fully_shard(build(2), mesh=mesh))
    assert torch.equal(other(x), build(1)(x))

    with pytest.raises(FrozenChangedError, match="0.bias"), with_check_parameter_frozen(model, "0.*"):
        state["0.bias"].to_local().add_(rank)
    dist.destroy_process_group()


if __name__ == "__main__":
    one_rank(sys.argv[1], int(sys.argv[2]))


def test_ties_are_those_of_identity_among_views_of_one_storage():
    flat, ties = torch.ones(8), Ties()
    tensors = {"a": flat[:4], "b": flat[4:], "c": torch.ones(4), "d": flat[4:], "e": flat[:4].detach(), "f": flat}
    assert [ties.earlier(*item) for item in tensors.items()] == [None, None, None, "b", "a", None]
