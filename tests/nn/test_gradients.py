"""Derivatives of every op and every kind of expression, with NumPy and as compiled kernels."""

import math

import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from cutlass_fuse.ir import ops
from support.configs import PINGPONG
from support.gradients import BF16_SLACK, randn, results_and_gradients, same_gradients
from support.reference import matches

SPELLINGS = {
    "where": lambda a, b: torch.where(a > b, a * 2, b),
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "trunc_divide": lambda a, b: torch.div(a, b, rounding_mode="trunc") + a,
    # torch has no derivative for this one, where it is zero.
    "floor_divide": lambda a, b: torch.div(a, b, rounding_mode="floor") + a,
    "detach": lambda x: x.detach() * x,
    "acosh": lambda x: torch.acosh(x + 1),
}
POSITIVE = {"sqrt", "rsqrt", "log", "log2", "log10", "pow", "acosh"}
WITHOUT_SPELLING = (ops.BRANCH, ops.DETACH_AT, ops.OVERFLOW, ops.OVERWRITE)
DIFFERENTIABLE = [op for op in ops.OPS.values() if op.partials and op not in WITHOUT_SPELLING]


def apply(op, a, b):
    function = SPELLINGS.get(op.name) or getattr(torch, op.name, None) or getattr(F, op.name)
    return function(*(a, b)[: op.arity])


def operands(op, dtype, seed=0):
    """Between 0.1 and 0.9 in size: inside every domain, and away from every pole."""
    a, b = (randn(5, 24, seed=seed + i) for i in range(2))
    a, b = ((x.sign() * (0.1 + 0.8 * x.abs().frac())).to(dtype) for x in (a, b))
    return (a.abs() if op.name in POSITIVE else a), b


@pytest.mark.parametrize("op", DIFFERENTIABLE, ids=str)
def test_each_op(op):
    def function(a, b):
        return apply(op, a, b)

    assert same_gradients(cf.fuse(function), function, *operands(op, torch.float64))


@pytest.mark.parametrize("share", range(4))
def test_each_op_compiled(device, share):
    chosen = DIFFERENTIABLE[share::4]

    def function(*pairs):
        return tuple(apply(op, *pair) for op, pair in zip(chosen, pairs, strict=True))

    pairs = [tuple(map(device.tensor, operands(op, torch.float32))) for op in chosen]
    assert same_gradients(cf.fuse(function), function, *pairs)
    assert len(device.launches) >= 2


@pytest.mark.parametrize(
    "function",
    [
        torch.maximum,
        torch.minimum,
        lambda a, b: a.clamp(0, 1) + F.relu(b) + a.abs(),
        lambda a, b: a.amax(1) + b.amin(1),
        lambda a, b: a.max() + b.amin((0, 1)),
        lambda a, b: a.max(1).values + b.min(1).values,
    ],
)
def test_ties_are_shared_as_in_torch(function):
    a, b = randn(9, 7).round(), randn(9, 7, seed=1).round()
    assert same_gradients(cf.fuse(function), function, a, b)


def rope(y):
    first, second = y.view(-1, 3, 16).chunk(2, -1)
    return torch.cat([first * 0.6 - second * 0.8, second * 0.6 + first * 0.8], -1).transpose(0, 1)


def swiglu(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


TARGET = torch.arange(40) * 7 % 48
TARGET[::5] = -100

# Each takes a product plus a bias, of 40 by 48.
EPILOGUES = {
    "gelu": F.gelu,
    "relu": F.relu,
    "relu6": lambda y: F.relu6(y * 4),
    "hardswish": lambda y: F.hardswish(y * 3),
    "swiglu": swiglu,
    "interleaved": lambda y: torch.tanh(y[:, 0::2]) * y[:, 1::2],
    "rope": rope,
    "shared": lambda y: (y, F.relu(y), F.relu(y) * y, y.argmax(-1)),
    "overlapping_slices": lambda y: y[1:, :30] * y[:-1, 10:40] + y[3, 18:],
    "uneven_steps": lambda y: (y[2:37:5, 1::7].exp(), y[:, 3:20:2], y[:, 4:20:2], y[:, :0]),
    "permute": lambda y: y.reshape(2, 20, 6, 8).permute(0, 2, 3, 1).flatten(1).sin(),
    "expand": lambda y: y[:, None].expand(40, 3, 48).cos() * y[:3],
    "stack": lambda y: torch.stack([y, y.sigmoid()], 1),
    "self_mapping": lambda y: y[:, :40] * y[:, :40].T,
    "sums": lambda y: (y.square().sum(0), y.mean(1), y.sum()),
    "variance": lambda y: (y.var(1), y.std(0, correction=0)),
    "amax": lambda y: (y.amax(1), y.abs().amin(0)),
    "logsumexp": lambda y: (30 * torch.tanh(y / 30)).logsumexp(-1),
    "softmax": lambda y: (y.softmax(-1), y.log_softmax(1)),
    "layer_norm": lambda y: F.layer_norm(y, (48,)),
    "rms_norm": lambda y: F.rms_norm(y, (48,), eps=1e-6),
    "cross_entropy": lambda y: F.cross_entropy(y, TARGET.to(y.device)),
    "repeated_gather": lambda y: y.gather(0, TARGET.abs().view(5, 8).to(y.device) % 3),
    "causal": lambda y: y.masked_fill(
        torch.arange(48, device=y.device) > torch.arange(40, device=y.device)[:, None], -math.inf
    ).softmax(-1),
}
IN_CI = {"gelu", "relu6", "swiglu", "rope", "amax", "softmax", "layer_norm", "cross_entropy"}


def layer(name, dtype):
    def function(x, w, b):
        return EPILOGUES[name](x @ w.T + b)

    return function, (
        randn(40, 64, dtype=dtype),
        randn(48, 64, dtype=dtype) / 8,
        randn(48, dtype=dtype),
    )


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize("name", EPILOGUES)
def test_each_epilogue(name, dtype):
    function, args = layer(name, dtype)
    slack = BF16_SLACK if dtype is torch.bfloat16 else 0
    assert same_gradients(cf.fuse(function), function, *args, slack=slack)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in IN_CI else pytest.mark.exhaustive) for n in EPILOGUES]
)
def test_each_epilogue_compiled(device, name):
    function, args = layer(name, torch.bfloat16)
    fused = cf.fuse(function).with_config(PINGPONG)
    assert same_gradients(fused, function, *map(device.tensor, args), slack=BF16_SLACK)
    assert sum(hasattr(kernel, "config") for kernel in device.launches) == 3


PRODUCTS = {
    "batched": (lambda a, b: (a @ b).tanh(), (3, 24, 32), (3, 32, 16)),
    "shared_right": (lambda a, b: (a @ b.mT).tanh(), (3, 24, 32), (1, 16, 32)),
    "shared_left": (lambda a, b: (a @ b).tanh(), (24, 32), (3, 32, 16)),
    "two_batch_axes": (lambda a, b: (a @ b).tanh(), (2, 1, 24, 32), (3, 32, 16)),
    "leading_axes": (lambda a, b: F.linear(a, b).tanh(), (2, 12, 32), (16, 32)),
    "transposed_left": (lambda a, b: (a.T @ b).tanh(), (32, 24), (32, 16)),
    "vector": (lambda a, b: (a @ b).tanh(), (24, 32), (32,)),
    "same_operand": (lambda a, b: (a @ a.T).tanh() @ b, (24, 32), (24, 16)),
    "no_rows": (lambda a, b: (a @ b).tanh(), (0, 32), (32, 16)),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_each_product(name):
    function, *shapes = PRODUCTS[name]
    assert same_gradients(cf.fuse(function), function, *(randn(*s, scale=0.4) for s in shapes))


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(n, marks=() if n == "shared_right" else pytest.mark.exhaustive)
        for n in PRODUCTS
    ],
)
def test_each_product_compiled(device, name):
    function, *shapes = PRODUCTS[name]
    args = [device.tensor(randn(*shape, scale=0.4, dtype=torch.bfloat16)) for shape in shapes]
    assert same_gradients(
        cf.fuse(function).with_config(PINGPONG), function, *args, slack=BF16_SLACK
    )


@cf.fuse
def grouped(x, w, offsets):
    return cf.grouped_mm(x, w.mT, offs=offsets).tanh()


def group_by_group(x, w, offsets):
    ends = offsets.tolist()
    parts = [x[a:b] @ each.T for a, b, each in zip([0, *ends], ends, w, strict=False)]
    return torch.cat([*parts, x.new_zeros(len(x) - ends[-1], w.shape[1])]).tanh()


def grouped_arguments(ends, dtype):
    x, w = randn(50, 32, dtype=dtype), randn(len(ends), 16, 32, dtype=dtype, scale=0.2)
    return x, w, torch.tensor(ends, dtype=torch.int32)


@pytest.mark.parametrize(
    "ends", [[50], [0, 0, 50], [50, 50, 50], [1, 19, 19, 47], [13, 14, 28, 50]]
)
def test_grouped_products(ends):
    assert same_gradients(grouped, group_by_group, *grouped_arguments(ends, torch.float64))


@pytest.mark.exhaustive
def test_grouped_products_compiled(device):
    args = map(device.tensor, grouped_arguments([1, 19, 19, 47], torch.bfloat16))
    assert same_gradients(grouped.with_config(PINGPONG), group_by_group, *args, slack=BF16_SLACK)


def test_lists_of_tensors():
    def item(x, w, b):
        return F.gelu(x @ w.T + b)

    def each(xs, ws, b):
        return [item(x, w, b) for x, w in zip(xs, ws, strict=True)]

    xs = [randn(rows, 8, seed=i) for i, rows in enumerate([3, 5, 3])]
    ws = [randn(4, 8, seed=i) for i in range(3)]
    assert same_gradients(cf.fuse(item), each, xs, ws, randn(4))


def test_fp8_casts_pass_gradients_straight_through():
    def function(x, w):
        return (x.to(torch.float8_e4m3fn) @ w.to(torch.float8_e4m3fn).T).tanh()

    x, w = (randn(n, 32, scale=0.4, dtype=torch.float8_e4m3fn).bfloat16() for n in (24, 16))
    assert same_gradients(cf.fuse(function), lambda x, w: (x @ w.T).tanh(), x, w, slack=BF16_SLACK)


def test_dropout_uses_one_mask_both_ways():
    y, gradient = results_and_gradients(cf.fuse(lambda x: F.dropout(x, 0.5)), (randn(20, 30),))
    assert 0.3 < (y == 0).float().mean() < 0.7
    assert matches(gradient, (y != 0) * 2 * randn(20, 30, dtype=torch.bfloat16).double())


def branches(x, w):
    y = x @ w.T
    if y > 1:
        return (y - 1).log()
    elif y < 0:
        return (-y).sqrt()
    return y * y


def branches_in_torch(x, w):
    y = x @ w.T
    high, low = (torch.where(y > 1, y, 2) - 1).log(), torch.where(y < 0, -y, 1).sqrt()
    return torch.where(y > 1, high, torch.where(y < 0, low, y * y))


def test_an_untaken_branch_adds_nothing(device):
    args = randn(40, 64, dtype=torch.bfloat16), randn(48, 64, dtype=torch.bfloat16) / 8
    fused = cf.fuse(branches).with_config(PINGPONG)
    assert same_gradients(fused, branches_in_torch, *map(device.tensor, args), slack=BF16_SLACK)


def test_an_untaken_branch_may_hold_products_and_reductions():
    @cf.fuse
    def function(x, w, is_valid):
        if is_valid:
            return (x.log() @ w).softmax(-1)
        return x

    x, w = randn(6, 4).abs(), randn(4, 4)
    is_valid = torch.tensor([True, False] * 3)[:, None]

    def plain(x, w, is_valid):
        return torch.where(is_valid, (x.abs().log() @ w).softmax(-1), x)

    assert same_gradients(function, plain, torch.where(is_valid, x, -x), w, is_valid)


@cf.fuse
def doubling(x):
    y = x
    while y < 10:
        y = y * 2
    return y, x.sin()


def test_a_loop_is_an_error_once_a_gradient_reaches_it():
    x = (randn(5).abs() + 0.1).requires_grad_()
    looped, plain = doubling(x)
    assert matches(torch.autograd.grad(plain.sum(), x, retain_graph=True)[0], x.cos())
    with pytest.raises(cf.FusionError, match=r"(?s)test_gradients.py:\d+.*run-time loop.*while"):
        looped.sum().backward()


def test_an_op_without_a_derivative_is_an_error():
    builder = cf.ir.IrBuilder()
    builder.fusion.outputs = [builder.pointwise(ops.GELU_SLOPE, builder.input(cf.DType.f32, (3,)))]
    with pytest.raises(cf.FusionError, match="`gelu_slope` has no derivative"):
        cf.ir.Derivative(builder.fusion, [0]).backward()


def test_a_second_derivative_is_an_error():
    x = randn(5).requires_grad_()
    with pytest.raises(cf.FusionError, match="second derivative"):
        torch.autograd.grad(cf.fuse(torch.sin)(x).sum(), x, create_graph=True)
