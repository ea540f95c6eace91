"""Dtypes, and where values are rounded."""

import itertools
import math
import operator

import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from cutlass_fuse.frontend import TraceOptions, trace
from cutlass_fuse.ir.nodes import CastOp, MatmulOp
from support.tracing import assert_same, randn

DTYPES = [
    torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64,
    torch.float16, torch.bfloat16, torch.float32, torch.float64,
]  # fmt: skip
TENSORS = [torch.ones(shape, dtype=dtype) for dtype in DTYPES for shape in ((2,), ())]


def traced_dtype(function, *args):
    return getattr(torch, trace(function, args).fusion.outputs[0].dtype.long_name)


@pytest.mark.parametrize(
    "function",
    [operator.mul, operator.truediv, operator.lt, lambda a, b: torch.where(a > 0, a, b)],
    ids=["mul", "div", "lt", "where"],
)
def test_pairs_promote_as_in_torch(function):
    for a, b in itertools.product(TENSORS, [*TENSORS, True, 2, 2.5]):
        assert traced_dtype(function, a, b) == function(a, b).dtype, (a, b)


@pytest.mark.parametrize(
    "function",
    [
        torch.exp, torch.sum, torch.amax, torch.square, torch.any, torch.tril,
        lambda x: x**2, lambda x: x**2.0, lambda x: x**0.5, lambda x: 2**x, lambda x: 2.0**x,
        lambda x: x / 2, lambda x: x.clamp(0, 0.5), lambda x: x.logsumexp(0),
        lambda x: x.masked_fill(x > 0, 1), lambda x: torch.cat([x, x.int()]),
        lambda x: x * x.shape[0] ** -0.5, lambda x: torch.full_like(x, 1),
    ],
)  # fmt: skip
def test_results_have_torchs_dtypes(function):
    for dtype in DTYPES:
        x = torch.ones(2, 2, dtype=dtype)
        assert_same(cf.fuse(function)(x), function(x))


COMPOSITES = [
    lambda x, t: F.rms_norm(x, (8,), x[0]),
    lambda x, t: F.layer_norm(x, (8,), x[0].float(), x[1].float()),
    lambda x, t: F.softmax(x, -1),
    lambda x, t: F.log_softmax(x, -1),
    lambda x, t: F.normalize(x),
    lambda x, t: F.cross_entropy(x, t),
    lambda x, t: F.mse_loss(x, x * 2),
    lambda x, t: F.dropout(x),
    lambda x, t: F.linear(x, x, x[0]),
    lambda x, t: x.std(1) + x.mean(1),
    lambda x, t: x.clone().add_(x.float()),
]


@pytest.mark.parametrize("function", COMPOSITES)
def test_composites_keep_the_dtype_and_never_round(function):
    fusion = trace(function, (cf.TensorSpec((8, 8), "bf16"), cf.TensorSpec((8,), "i64"))).fusion
    assert fusion.outputs[0].dtype is cf.DType.bf16
    assert all(e.output.dtype.itemsize >= 4 for e in fusion.exprs if isinstance(e, CastOp))


def test_only_a_cast_rounds_on_the_way():
    x = torch.tensor([256.0], dtype=torch.bfloat16)
    kept, rounded = cf.fuse(lambda x: ((x + 1).float(), (x + 1).to(x.dtype).float()))(x)
    assert (kept.item(), rounded.item()) == (257, 256)


def test_casts_to_fp8_saturate():
    x = torch.tensor([1000, -1000, math.nan])
    result = cf.fuse(lambda x: x.to(torch.float8_e4m3fn))(x)
    assert_same(result.float(), torch.tensor([448, -448, math.nan]))


def test_integers_out_of_a_tensors_range_compare_by_value():
    x = torch.tensor([0, 100, 255], dtype=torch.uint8)
    below, above, wrapped = cf.fuse(lambda x, n: (x < 300, x > n, x + 200))(x, -1)
    assert below.all() and above.all()
    assert_same(wrapped, x + 200)


def test_numbers_that_differ_between_elements_stay_weak():
    x = randn(8, dtype=torch.bfloat16)
    result = cf.fuse(lambda x: x * (2.0 if x > 0 else 0.5))(x)
    assert_same(result, torch.where(x > 0, x * 2, x * 0.5))


@pytest.mark.parametrize(
    ("a", "b", "result"), [("e4m3", "e5m2", "f32"), ("i8", "i8", "i32"), ("f16", "f16", "f16")]
)
def test_dtypes_of_products(a, b, result):
    fusion = trace(operator.matmul, (cf.TensorSpec((4, 8), a), cf.TensorSpec((8, 4), b))).fusion
    assert fusion.outputs[0].dtype is cf.DType[result]


def test_options_reach_the_products_of_their_own_function():
    loose = cf.fuse(lambda x: x @ x, allow_tf32=True)
    fusion = cf.fuse(lambda x: loose(x) @ x).fusion(cf.TensorSpec((8, 8), "f32"))
    assert [e.allow_tf32 for e in fusion.exprs if isinstance(e, MatmulOp)] == [True, False]


def test_autocast_gives_torchs_dtypes():
    def layer(x, w, target):
        y = F.linear(x, w, w[0])
        return y, y + x, F.cross_entropy(y, target)

    args = randn(8, 8, dtype=torch.float32), randn(8, 8, dtype=torch.float32), torch.arange(8)
    with torch.autocast("cpu", torch.bfloat16):
        expected = [str(y.dtype).removeprefix("torch.") for y in layer(*args)]
    fusion = trace(layer, args, options=TraceOptions(autocast=cf.DType.bf16)).fusion
    assert [y.dtype.long_name for y in fusion.outputs] == expected
