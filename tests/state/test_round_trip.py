import collections
import io
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import trainhooks as th
from tests.speed import SCRATCH
from trainhooks.tensors.health import is_finite

DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
DENSE = [dtype for dtype in DTYPES if not str(dtype).startswith(("torch.q", "torch.bits"))]


class Box:
    value = None

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def round_trip(value, background, processor=th.CheckpointProcessor):
    saved, loaded = Box(), Box()
    saved.value = value
    with tempfile.TemporaryDirectory(dir=SCRATCH) as folder:
        for box in (saved, loaded):
            arguments = {"components": {"box": box}, "background": background, "processor": processor()}
            with th.Run(folder, model=torch.nn.Linear(1, 1), hooks=[], **arguments) as run:
                if box is saved:
                    run.save()
    return loaded.value


def exactly(value):
    """A form in which equality means the same types and the same bits."""
    if isinstance(value, torch.Tensor):
        dense = (value if value.layout == torch.strided else value.to_dense()).resolve_conj()
        if dense.is_quantized:
            dense = dense.dequantize()
        if dense.itemsize == 1:
            dense = dense.view(torch.uint8)
        data = bytes(torch.empty(dense.shape, dtype=dense.dtype).copy_(dense).untyped_storage().tolist())
        return value.dtype, value.layout, value.shape, data
    if isinstance(value, (np.ndarray, np.generic)):
        return type(value), value.dtype, value.shape, value.tobytes()
    if isinstance(value, dict):
        return type(value), [(key, exactly(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple, collections.deque)):
        return type(value), [exactly(item) for item in value]
    return type(value), value.getvalue() if isinstance(value, io.BytesIO) else value.hex() if type(
        value
    ) is float else value


def random_tensor(dtype, shape, seed=0):
    size = int(np.prod(shape)) * dtype.itemsize
    data = torch.randint(0, 2 if dtype == torch.bool else 256, (size,), generator=torch.Generator().manual_seed(seed))
    return data.to(torch.uint8).view(dtype).reshape(shape) if size else torch.empty(shape, dtype=dtype)


@st.composite
def tensors(draw):
    dtype = draw(
        st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64, torch.uint16])
    )
    tensor = random_tensor(dtype, draw(st.lists(st.integers(0, 3), max_size=3)), draw(st.integers(0, 99)))
    views = [tensor, [tensor, tensor], tensor.expand(2, *tensor.shape), tensor.conj()]
    if tensor.dim() > 1:
        views += [tensor.transpose(0, 1), tensor[1:, ::2], [tensor, tensor[1:], tensor.transpose(0, 1)]]
    return draw(st.sampled_from(views))


LEAVES = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(),
    st.floats(),
    st.text(),
    st.binary(),
    tensors(),
    st.sampled_from([torch.eye(3).to_sparse(), np.arange(6).reshape(2, 3).T, np.float16(0.1), np.empty((0, 2))]),
)
TREES = st.recursive(
    LEAVES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.tuples(inner, inner),
        st.dictionaries(st.text(max_size=3) | st.integers() | st.tuples(st.integers()), inner, max_size=3),
    ),
    max_leaves=10,
)


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(TREES, st.booleans())
def test_any_nested_state_round_trips(tree, background):
    assert exactly(round_trip(tree, background)) == exactly(tree)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("dtype", DENSE, ids=str)
def test_every_dtype_round_trips_or_is_refused_by_name(dtype, background):
    tensor = random_tensor(dtype, (3, 2))
    tree = {"plain": tensor, "transposed": tensor.t(), "empty": tensor[:0], "scalar": tensor[1, 1]}
    try:
        loaded = round_trip(tree, background)
    except th.UsageError as error:
        assert "components['box']['value']['plain']" in str(error) and str(dtype) in str(error)
        assert str(dtype).removeprefix("torch.").removeprefix("u") in {f"int{bits}" for bits in range(1, 8)}
    else:
        assert exactly(loaded) == exactly(tree)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("background", [True, False])
@pytest.mark.parametrize("processor", [th.CheckpointProcessor, th.ShardedProcessor])
def test_other_containers_and_tensors_come_back_as_they_were(processor, background):
    shared = torch.ones(2)
    tree = [
        [shared, shared],
        collections.deque([1, np.int8(2)], maxlen=5),
        collections.defaultdict(list, a=[1]),
        collections.Counter("aab"),
        collections.OrderedDict(b=1, a=2),
        {1, 2},
        range(1, 9, 2),
        Path("a/b"),
        io.BytesIO(b"x"),
        1 << 5000,
        1j,
        torch.Size([2]),
        torch.float16,
        np.random.RandomState(0).get_state(),
        np.array(["a", "bc"]),
        torch.eye(3).to_sparse_csr(),
        torch.quantize_per_tensor(torch.rand(3), 0.1, 0, torch.qint8),
    ]
    loaded = round_trip(tree, background, processor)
    assert exactly(loaded) == exactly(tree)
    assert loaded[0][0] is loaded[0][1] and loaded[1].maxlen == 5 and loaded[2]["new"] == []


def circular():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    "value",
    [
        lambda: 0,
        collections.namedtuple("Pair", "a b")(1, 2),
        np.array([None]),
        torch.empty(1, device="meta"),
        torch.ones(1).as_subclass(type("Mine", (torch.Tensor,), {})),
        {object(): 1},
        {"__trainhooks__": "path"},
        circular(),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_loaded_safely_is_refused_by_name(value):
    with pytest.raises(th.UsageError, match=r"Cannot save components\['box'\]\['value'\]\['bad'\]"):
        round_trip({"bad": value}, background=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float8_e5m2, torch.complex64])
def test_finite_means_no_nan_and_no_infinite_parameter(dtype):
    large, infinite, nan = (torch.tensor([1.0, value, value]).to(dtype) for value in (5e4, -torch.inf, torch.nan))
    assert is_finite({"weight": large, "mask": infinite, "count": torch.ones(1, dtype=torch.int64)}, {"mask"})
    assert not is_finite({"weight": infinite}, ())
    assert not is_finite({"running_mean": nan}, {"running_mean"})
