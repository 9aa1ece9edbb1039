"""DDP's reducer still lets compat/ddp_buckets.py read and set its buckets."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainhooks.compat.ddp_buckets import Buckets, has_buckets, hook_states

pytestmark = pytest.mark.usefixtures("mesh")


def wrapped(**options):
    return DistributedDataParallel(nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 1)), bucket_cap_mb=3e-5, **options)


def step(model):
    model(torch.ones(2)).sum().backward()


def watch(model):
    """The layout of each backward pass, as a communication hook sees it."""
    numbers, seen = {id(value): number for number, value in enumerate(model.parameters())}, []

    def hook(state, bucket):
        seen[-1].append([numbers[id(value)] for value in bucket.parameters()])
        future = torch.futures.Future()
        future.set_result(bucket.buffer())
        return future

    model.register_comm_hook("state", hook)
    model.register_forward_pre_hook(lambda *_: seen.append([]))
    return seen


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("last_cap", ["0", "1"])
def test_the_next_layout_is_foretold_and_asking_changes_nothing(monkeypatch, static, last_cap):
    monkeypatch.setenv("DDP_SET_LAST_BUCKET_CAP", last_cap)
    asked, plain, foretold = wrapped(static_graph=static), wrapped(static_graph=static), []
    seen, expected = watch(asked), watch(plain)
    for _ in range(4):
        foretold.append(Buckets.of(asked).next_layout())
        step(asked)
        step(plain)
    assert seen == expected and expected[0] != expected[-1] and len(expected[-1]) > 1
    assert foretold == [expected[0], None if static else expected[1], *expected[2:]]
    assert has_buckets(asked) and hook_states(asked) == ["state"]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("layout", [[[2], [0, 3], [1]], [[1, 0, 3, 2]]])
def test_a_new_wrapper_keeps_the_layout_that_it_is_given(static, layout):
    model = wrapped(static_graph=static)
    seen = watch(model)
    Buckets.of(model).settle(layout)
    for _ in range(3):
        step(model)
    # In a static graph's first pass, torch shows a hook every bucket with the parameters of the first.
    assert seen == [layout[:1] * len(layout) if static else layout, layout, layout]


@pytest.mark.parametrize("layout", [[[0, 1, 2]], [[0, 1, 2, 2]], [[0, 1, 2, 3], []], [[0, 1, 2, 3.0]]])
def test_a_layout_that_does_not_fit_is_not_taken(layout):
    model = wrapped()
    before = Buckets.of(model).next_layout()
    Buckets.of(model).settle(layout)
    assert Buckets.of(model).next_layout() == before
    step(model)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_places_are_where_ddp_keeps_its_views(dtype):
    if dtype.is_complex and torch.__version__ < "2.7":
        pytest.skip("DDP cannot broadcast complex parameters over gloo")
    layer = nn.Conv2d(2, 3, 2, dtype=dtype)
    layer = layer if dtype.is_complex else layer.to(memory_format=torch.channels_last)
    model = DistributedDataParallel(layer, gradient_as_bucket_view=True)
    model(torch.ones(1, 2, 2, 2, dtype=dtype)).abs().sum().backward()
    buckets = Buckets.of(model)
    places = dict(buckets.places())
    assert len(places) == 2
    for number, place in places.items():
        gradient = buckets.parameters[number].grad
        assert (place.data_ptr(), place.nbytes) == (gradient.data_ptr(), gradient.nbytes)
        assert dtype.is_complex or place.stride() == gradient.stride()


def test_buckets_of_sparse_gradients_cannot_be_read_before_the_first_pass():
    assert Buckets.of(DistributedDataParallel(nn.Embedding(4, 2, sparse=True))) is None
