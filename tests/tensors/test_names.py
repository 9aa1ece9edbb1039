import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from tests.weights.models import Net, Tied, assert_same
from trainhooks.tensors.names import unwrap, unwrapped_buffers, unwrapped_parameters, unwrapped_state_dict
from trainhooks.weights import assert_skipped_parameters_are_frozen, load_state_dict_into_model


@pytest.fixture
def group(tmp_path):
    dist.init_process_group("gloo", init_method=f"file://{tmp_path}/store", rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def with_real_module():
    model = Net()
    model.module = Net()
    model.module.module = nn.Linear(2, 2)
    return model


def dress(model):
    model.backbone[1] = checkpoint_wrapper(model.backbone[1])
    model.backbone = torch.compile(checkpoint_wrapper(model.backbone), backend="eager")
    model.module = nn.DataParallel(model.module)
    return torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")


def test_wrappers_at_any_depth_leave_no_trace_and_a_real_module_survives(group):
    model = with_real_module()
    plain, parameters, buffers = model.state_dict(), dict(model.named_parameters()), dict(model.named_buffers())
    wrapped = dress(model)
    state = unwrapped_state_dict(wrapped)
    assert_same(state, plain)
    assert state._metadata == plain._metadata
    assert list(unwrapped_parameters(wrapped)) == list(parameters)
    assert list(unwrapped_buffers(wrapped)) == list(buffers)
    assert unwrap(wrapped) is model


@pytest.mark.parametrize("hooked", [False, True])
def test_weights_load_from_wrapped_to_plain_and_back(group, hooked):
    source, plain, wrapped = dress(with_real_module()), with_real_module(), dress(with_real_module())
    if hooked:
        for model in (plain, unwrap(wrapped)):
            model.register_load_state_dict_post_hook(lambda module, keys: None)
    load_state_dict_into_model(source.state_dict(), plain)
    load_state_dict_into_model(plain.state_dict(), wrapped)
    assert_same(plain.state_dict(), unwrapped_state_dict(source))
    assert_same(wrapped.state_dict(), source.state_dict())


def test_patterns_use_unwrapped_names(group):
    model = with_real_module()
    model.backbone.requires_grad_(False)
    assert assert_skipped_parameters_are_frozen(dress(model), "backbone.1.*") is None


def test_a_model_that_is_only_a_child_called_module_loads_with_and_without_a_wrapper():
    source = nn.ModuleDict({"module": Net()})
    for state in (source.state_dict(), nn.DataParallel(source).state_dict()):
        assert_same(
            load_state_dict_into_model(state, nn.ModuleDict({"module": Net()})).state_dict(), source.state_dict()
        )


def test_every_alias_of_a_tied_parameter_is_listed():
    assert list(unwrapped_parameters(Tied())) == ["embed.weight", "head.weight", "head.bias"]
