"""Under autocast, every op gives the dtype that torch gives, on the CPU and on CUDA.

A build of torch without CUDA still has its autocast rules, and applies them to fake CUDA tensors.
"""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._pytree import tree_leaves

import cutlass_fuse as cf
from cutlass_fuse.frontend import TraceOptions, trace
from support.opinfo import (
    each_op,
    map_tensors,
    refusal_kind,
    samples_of,
    skip_mixed_addmv,
    some,
    spellings_of,
    tensors_in,
)
from support.tracing import agrees_with_torch, randn

pytestmark = pytest.mark.filterwarnings("ignore")


def cases(info):
    """Samples of bf16, of f32, and of bf16 with one f32 tensor."""
    samples = [
        sample
        for sample in samples_of(info, torch.float32)
        if tensors_in(sample) and all(x.numel() for x in tensors_in(sample))
    ]
    for sample in some(samples, 5, info.full_name):
        floats = [x for x in tensors_in(sample) if x.dtype is torch.float32]
        for kept in [[], floats] + [[x] for x in floats if len(floats) > 1]:
            narrowed = {id(x) for x in floats} - {id(x) for x in kept}
            yield map_tensors(lambda x, ids=narrowed: x.bfloat16() if id(x) in ids else x, sample)


def dtypes_in(results):
    return [x.dtype for x in tree_leaves(results) if torch.is_tensor(x)]


@contextlib.contextmanager
def cuda_autocast():
    """`torch.autocast` turns itself off where there is no GPU."""
    dtype = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", torch.bfloat16)
    torch.set_autocast_enabled("cuda", True)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)
        torch.set_autocast_dtype("cuda", dtype)


def torchs_dtypes(place, function, args, kwargs):
    if place == "cpu":
        with torch.autocast("cpu", torch.bfloat16):
            return dtypes_in(function(*args, **kwargs))
    with FakeTensorMode(), cuda_autocast():
        args, kwargs = map_tensors(on_cuda, (args, kwargs))
        return dtypes_in(function(*args, **kwargs))


def traced_dtypes(place, function, args, kwargs):
    if place == "cuda":
        with FakeTensorMode():
            args, kwargs = map_tensors(on_cuda, (args, kwargs))
    options = TraceOptions(autocast=cf.DType.bf16)
    traced = trace(lambda args, kwargs: function(*args, **kwargs), (args, kwargs), options=options)
    return [getattr(torch, y.dtype.long_name) for y in traced.fusion.outputs]


def on_cuda(x):
    return torch.empty(x.shape, dtype=x.dtype, device="cuda")


# A fake CUDA tensor cannot be subscripted, the samples of `to` move to the CPU, and the nuclear
# norm is refused.
LEFT_OUT = ("__getitem__", "to", "norm.nuc")


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@each_op(lambda info: info.full_name not in LEFT_OUT and next(cases(info), None))
def test_dtypes(info, place):
    if place == "cpu":
        skip_mixed_addmv(info)
    function, compared = spellings_of(info)[0], 0
    for args, kwargs in cases(info):
        try:
            expected = torchs_dtypes(place, function, args, kwargs)
        except (RuntimeError, AssertionError):
            continue  # It wants tensors of one dtype, or has no bf16 kernel.
        try:
            found = traced_dtypes(place, function, args, kwargs)
        except cf.FusionError as error:
            assert refusal_kind(error)
            continue
        assert found == expected, map_tensors(lambda x: (x.dtype, x.shape), (args, kwargs))
        compared += 1
    assert compared


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@pytest.mark.parametrize(
    "function",
    [
        lambda narrow, wide: (2 / narrow, 2**narrow, torch.exp(input=narrow)),
        lambda narrow, wide: (narrow.sum(dtype=narrow.dtype), narrow.softmax(0, narrow.dtype)),
        lambda narrow, wide: (narrow.clone().exp_(), F.elu(narrow), torch.xlogy(narrow, narrow)),
        lambda narrow, wide: F.mse_loss(narrow.sum(), narrow, reduction="none"),
    ],
)
def test_other_spellings(function, place):
    args = randn(4, 4, dtype=torch.bfloat16), randn(4, 4, dtype=torch.float32)
    assert traced_dtypes(place, function, args, {}) == torchs_dtypes(place, function, args, {})


@pytest.mark.parametrize("rows", [8, 40])
def test_distances_stay_in_f32(rows):
    """In bf16, squares around 100 * 100 * 64 would leave no digit of a distance near 11."""
    x, y = (100 + randn(rows, 64, seed=seed, dtype=torch.float32) for seed in (0, 1))
    exact = torch.cdist(x.double(), y.double())
    with torch.autocast("cpu", torch.bfloat16):
        result, eager = cf.fuse(torch.cdist)(x, y), torch.cdist(x, y)
    assert result.dtype is torch.float32
    assert (result - exact).norm() <= 2 * (eager - exact).norm()


def test_a_product_in_place_is_not_lowered():
    def function(x):
        return x.clone().addmm_(x, x)

    with torch.autocast("cpu", torch.bfloat16):
        assert agrees_with_torch(function, randn(8, 8, dtype=torch.float32))


def test_a_graph_follows_the_autocast_of_its_tensors_device():
    def function(x, v):
        return x.mv(v), (x @ x).softmax(-1)

    args = randn(4, 4, dtype=torch.float32), randn(4, dtype=torch.float32)
    expected = torchs_dtypes("cuda", function, args, {})
    assert torchs_dtypes("cuda", cf.fuse(function), args, {}) == expected
