"""The private names of FSDP1 and of pipelining. tests/stacks/test_meshes.py holds their meaning, on several ranks."""

import warnings

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.pipelining import PipelineStage

from tests.versions import fsdp_on_cpu
from trainhooks.compat import fsdp1, pipelining
from trainhooks.weights.loading import plan_load


@fsdp_on_cpu
@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_flat_parameters_and_their_views_are_found(mesh, use_orig_params):
    inner = nn.Linear(2, 3)
    model = FullyShardedDataParallel(inner, device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    model(torch.ones(2)).sum().backward()
    assert all(map(fsdp1.is_flattened, model.parameters()))
    assert not fsdp1.is_flattened(nn.Linear(1, 1).weight)
    assert [tensor.numel() for tensor in fsdp1.working_tensors(model)[1:]] == [6, 3]
    assert not fsdp1.holds_unreduced_gradients(model)
    assert {name: value.shape for name, value in fsdp1.state_dict(model).items()} == {"weight": (3, 2), "bias": (3,)}


@fsdp_on_cpu
@pytest.mark.filterwarnings("ignore:FSDP is switching")
def test_taking_the_state_neither_warns_nor_brings_back_the_users_warnings(mesh):
    model = FullyShardedDataParallel(nn.Linear(2, 3), device_id=torch.device("cpu"))
    fsdp1.state_dict(model)
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("default")
        filters = list(warnings.filters)
        for _ in range(3):
            warnings.warn("shown once", stacklevel=1)
            fsdp1.state_dict(model)
        assert warnings.filters == filters
    assert [str(item.message) for item in shown] == ["shown once"]


def test_a_stage_has_the_methods_that_make_its_trial_passes():
    assert all(callable(getattr(PipelineStage, name)) for name in pipelining.TRIAL_PASSES)


@fsdp_on_cpu
@pytest.mark.filterwarnings("ignore:FSDP is switching")
@pytest.mark.parametrize("use_orig_params", [False, True])
def test_a_load_counts_and_checks_the_tensors_within_a_flat_parameter(mesh, use_orig_params):
    def layers():
        return nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))

    weights = layers().state_dict()
    model = FullyShardedDataParallel(layers(), device_id=torch.device("cpu"), use_orig_params=use_orig_params)
    plan = plan_load(model, weights, strict=True)
    plan.apply()
    assert sorted(plan.loaded) == sorted(plan.by_own_code) == sorted(weights)
    assert torch.equal(fsdp1.state_dict(model)["0.weight"], weights["0.weight"])
