"""torch still keeps these facts where compat/training.py looks for them."""

import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.versions import fsdp_on_cpu
from trainhooks.compat import training


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def test_a_backward_pass_raises_a_gradients_write_count():
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    before = training.write_count(weight.grad)
    weight.sum().backward()
    assert training.write_count(weight.grad) > before


def test_only_an_initialized_optimizer_takes_step_hooks():
    assert training.takes_step_hooks(torch.optim.SGD(nn.Linear(1, 1).parameters()))
    assert not training.takes_step_hooks(torch.optim.SGD.__new__(torch.optim.SGD))


@pytest.mark.parametrize("marked", [False, True])
def test_marked_optimizer_lets_its_scheduler_step_first(marked):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    if marked:
        training.mark_as_stepped(optimizer)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        scheduler.step()
    assert bool(said) != marked


@fsdp_on_cpu
def test_fsdp_holds_gradients_only_while_its_sync_is_off(one_rank):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(nn.Linear(2, 2), mesh=dist.init_device_mesh("cpu", (1,)))
    for syncs in (False, True):
        model.set_requires_gradient_sync(syncs)
        model(torch.ones(1, 2)).sum().backward()
        assert training.holds_unreduced_gradients(model) != syncs
    copy = training.with_local_part(model.weight, torch.ones(2, 2))
    assert copy.placements == model.weight.placements and copy.full_tensor().sum() == 4


def stepped_in_two_groups():
    first, second = nn.Linear(2, 2), nn.Linear(2, 2)
    optimizer = torch.optim.Adam([{"params": first.parameters()}, {"params": second.parameters(), "lr": 0.5}])
    second(first(torch.ones(2))).sum().backward()
    optimizer.step()
    return optimizer


def test_an_optimizer_loads_the_same_from_ranges_as_from_lists():
    saved, optimizer = stepped_in_two_groups(), stepped_in_two_groups()
    training.spare_the_search(optimizer, state := saved.state_dict())
    assert [group["params"] for group in state["param_groups"]] == [range(2), range(2, 4)]
    optimizer.load_state_dict(state)
    torch.testing.assert_close(optimizer.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("own_code", ["a hook", "a method"])
def test_the_users_loading_code_is_given_lists(own_code):
    optimizer = stepped_in_two_groups()
    if own_code == "a hook":
        optimizer.register_load_state_dict_pre_hook(lambda *_: None)
    else:
        optimizer.load_state_dict = lambda state: None
    training.spare_the_search(optimizer, state := optimizer.state_dict())
    assert [group["params"] for group in state["param_groups"]] == [[0, 1], [2, 3]]
