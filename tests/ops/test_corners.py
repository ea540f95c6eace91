"""At zeros, ties, bounds and infinities: results are torch's, and so is every finite gradient."""

import functools
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from cutlass_fuse.frontend.torch_calls import torch_spellings
from cutlass_fuse.ir import ops
from support.oracle import agree, is_torchs, results_and_gradients

INF = math.inf
# exp(100) overflows. exp(-80) is not yet subnormal, where a kernel may give 0.
POINTS = [0.0, -0.0, 0.25, 0.5, -0.5, 1, -1, 2, 3, -3, 6, 20, 100, -80, INF, -INF]
FEW_POINTS = [0.0, 0.5, 1, -1, INF, -INF]


def grid(count, dtype, points=POINTS):
    """One row for each combination of `count` points."""
    points = points if count < 3 else FEW_POINTS
    return torch.tensor(list(itertools.product(points, repeat=count)), dtype=dtype)


def unreduced(loss, **options):
    return functools.partial(loss, reduction="none", **options)


def finite(x):
    return x.clamp(-1000, 1000)


UNARY = """celu elu frac hardshrink hardsigmoid hardswish hardtanh leaky_relu logit nan_to_num relu6
    selu softshrink softsign square tanhshrink"""
TABLE = [op for op in ops.OPS.values() if op.public and op.partials and op.arity < 3]
POINTWISE = {
    **{op.name: (op.arity, torch_spellings(op.name)[0]) for op in TABLE},
    **{name: (1, torch_spellings(name)[0]) for name in UNARY.split()},
    **{f"x**{p}": (1, lambda x, p=p: x**p) for p in (0, 1, 2, 3, 4, 5, 0.5, 1.5, -0.5, -1, -2)},
    **{f"{p}**x": (1, lambda x, p=p: p**x) for p in (0, 0.5, 1, 2, 3)},
    "floor_divide": (2, functools.partial(torch.div, rounding_mode="floor")),
    "trunc_divide": (2, functools.partial(torch.div, rounding_mode="trunc")),
    # At the infinities these give their limits, where torch gives NaN.
    "gelu": (1, lambda x: F.gelu(finite(x))),
    "gelu_tanh": (1, lambda x: F.gelu(finite(x), approximate="tanh")),
    "softplus_beta": (1, lambda x: F.softplus(x, 2, 1)),
    "threshold": (1, lambda x: F.threshold(x, 0.5, 2)),
    "logit_eps": (1, lambda x: x.logit(0.25)),
    "clamp": (1, lambda x: x.clamp(-1, 1) + x.clamp(1, -1) + x.clamp(2, 2)),
    "clamp_tensors": (3, torch.clamp),
    "lerp": (3, torch.lerp),
    "addcmul": (3, torch.addcmul),
    "addcdiv": (3, torch.addcdiv),
    "logaddexp": (2, torch.logaddexp),
    "xlogy": (2, torch.xlogy),
    "prelu": (2, lambda x, slope: F.prelu(x[None], slope)),
    "mse_loss": (2, unreduced(F.mse_loss)),
    "l1_loss": (2, unreduced(F.l1_loss)),
    "binary_cross_entropy": (2, unreduced(F.binary_cross_entropy_with_logits)),
    "kl_div": (2, unreduced(F.kl_div)),
    "kl_div_of_logs": (2, unreduced(F.kl_div, log_target=True)),
}


def from_the_origin(x, **options):
    return torch.cdist(x[:, None], torch.zeros_like(x[:, None]), **options)


ORDERS = (0, 0.5, 1, 1.5, 2, 3, INF)
OF_ROWS = {
    **{
        name: functools.partial(getattr(torch, name), dim=1)
        for name in (
            "amax",
            "amin",
            "logsumexp",
            "log_softmax",
            "mean",
            "softmax",
            "std",
            "sum",
            "var",
        )
    },
    **{f"norm{p}": lambda x, p=p: x.norm(p, 1) for p in (*ORDERS, -1, -2, -INF)},
    **{f"cdist{p}": functools.partial(from_the_origin, p=p) for p in ORDERS},
    "cdist_by_product": lambda x: from_the_origin(finite(x), compute_mode="use_mm_for_euclid_dist"),
    "std_mean": lambda x: torch.std_mean(finite(x), 1),  # Beside an infinity, torch's mean varies.
    "max": lambda x: x.max(1).values,
    "standardise": lambda y: (y - y.mean(-1, True)) / (y.std(-1, keepdim=True) + 1e-6),
    "layer_norm": lambda x: F.layer_norm(x, (3,)),
    "rms_norm": lambda x: F.rms_norm(x, (3,)),
    "normalize": F.normalize,
    "cosine_similarity": lambda x: F.cosine_similarity(x, x.flip(1)),
    "glu": lambda x: F.glu(x[:, :2]),
}


def operands(name, dtype):
    return [x.clone().requires_grad_() for x in grid(POINTWISE[name][0], dtype).unbind(1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", POINTWISE)
def test_pointwise(name, dtype):
    assert is_torchs(POINTWISE[name][1], *operands(name, dtype))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", OF_ROWS)
def test_rows(name, dtype):
    assert is_torchs(OF_ROWS[name], grid(3, dtype).requires_grad_())


def marked(names, in_ci):
    return [pytest.param(n, marks=() if n in in_ci else pytest.mark.exhaustive) for n in names]


def agrees_when_compiled(device, function, args):
    placed = [device.tensor(x.detach()).requires_grad_() for x in args]
    found = results_and_gradients(cf.fuse(function), placed, {})
    assert device.launches
    return agree(found, results_and_gradients(function, args, {}), function, args, {})


@pytest.mark.parametrize("name", marked(POINTWISE, {"atan2", "clamp_tensors", "x**-2", "xlogy"}))
def test_pointwise_compiled(device, name):
    assert agrees_when_compiled(device, POINTWISE[name][1], operands(name, torch.float32))


WITHOUT_PRODUCT = [name for name in OF_ROWS if name != "cdist_by_product"]


@pytest.mark.parametrize("name", marked(WITHOUT_PRODUCT, {"cdist2", "norm0.5", "standardise"}))
def test_rows_compiled(device, name):
    assert agrees_when_compiled(device, OF_ROWS[name], [grid(3, torch.float32).requires_grad_()])
