from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor

from tests.versions import fsdp_on_cpu
from trainhooks.compat import torch_modules as compat
from trainhooks.weights.receivers import reshard


def test_the_tables_hold_what_a_module_registered_under_every_name():
    shared, module = nn.ReLU(), nn.Linear(1, 1, bias=False)
    module.first = module.second = shared
    module.register_buffer("saved", torch.ones(1))
    module.register_buffer("scratch", torch.ones(1), persistent=False)
    assert compat.child_table(module) == {"first": shared, "second": shared}
    assert compat.parameter_table(module) == {"weight": module.weight, "bias": None}
    assert list(compat.buffer_table(module)) == ["saved", "scratch"]
    assert compat.unsaved_buffers(module) == {"scratch"}


def test_the_hooks_of_each_stage_are_listed():
    module = nn.ReLU()
    assert compat.call_hooks(module) == {}
    module.register_forward_pre_hook(min)
    module.register_forward_hook(max)
    module.register_full_backward_pre_hook(any)
    module.register_full_backward_hook(all)
    expected = {"forward_pre": [min], "forward": [max], "backward_pre": [any], "backward": [all]}
    assert compat.call_hooks(module) == expected


@pytest.mark.parametrize("kind", [nn.BatchNorm1d, nn.SyncBatchNorm, nn.InstanceNorm2d])
def test_norm_layers_share_one_base(kind):
    assert issubclass(kind, compat.NormBase)


WRAPPERS = {
    "DataParallel": nn.DataParallel,
    "DistributedDataParallel": nn.parallel.DistributedDataParallel,
    "OptimizedModule": lambda inner: torch.compile(inner, backend="eager"),
    "ActivationWrapper": checkpoint_wrapper,
    "FullyShardedDataParallel": lambda inner: FullyShardedDataParallel(inner, device_id=torch.device("cpu")),
}


@pytest.mark.filterwarnings("ignore:.*NO_SHARD")
@pytest.mark.parametrize(("kind", "name"), compat.WRAPPED_CHILD.items())
def test_a_wrapper_holds_its_module_under_the_known_name(mesh, kind, name):
    wrapper = WRAPPERS[kind](inner := nn.Linear(1, 1, bias=False))
    assert kind in [base.__name__ for base in type(wrapper).__mro__]
    assert compat.child_table(wrapper) == {name: inner}
    assert list(wrapper.state_dict()) == ["weight" if name in compat.HIDDEN_CHILDREN else f"{name}.weight"]


@fsdp_on_cpu
def test_resharding_does_the_work_of_the_load_hooks_of_fsdp2(mesh):
    module = fully_shard(nn.Linear(1, 1), mesh=mesh)
    module.unshard()
    assert not isinstance(module.weight, DTensor) and not compat.has_own_loading(module, is_root=True)
    reshard(module)
    assert isinstance(module.weight, DTensor)


def test_only_load_hooks_that_are_not_understood_count_as_own_loading():
    understood = [nn.Linear(1, 1), nn.BatchNorm1d(1), nn.LazyLinear(1), checkpoint_wrapper(nn.Linear(1, 1))]
    assert not any(compat.has_own_loading(module, is_root=True) for module in understood)
    before, after = nn.Linear(1, 1), nn.Linear(1, 1)
    before.register_load_state_dict_pre_hook(lambda *_: None)
    after.register_load_state_dict_post_hook(lambda *_: None)
    assert all(compat.has_own_loading(module, is_root=False) for module in (before, after, nn.InstanceNorm1d(1)))


def test_module_versions_are_where_torch_writes_and_reads_them():
    norm = nn.BatchNorm1d(1)
    state = norm.state_dict()
    assert compat.metadata_of(state) == {"": {"version": 2}}
    del state["num_batches_tracked"]
    for version, missing in ((1, []), (2, ["num_batches_tracked"])):
        versioned = compat.set_metadata(OrderedDict(state), {"": {"version": version}})
        assert norm.load_state_dict(versioned, strict=False).missing_keys == missing
