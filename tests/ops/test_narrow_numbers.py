"""Numbers that a tensor's dtype cannot hold, and f16 results that overflow."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from cutlass_fuse.frontend.trees import map_leaves
from support.configs import PINGPONG
from support.oracle import fused, is_torchs

NARROW = [torch.bfloat16, torch.float16]
COMPARISONS = [operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge]
# Some round up, some round down, and some are past the range of f16.
NUMBERS = [-1e4, 0.1, 0.7, -0.3, 2049, 257, 1e-9, 0.5, 65510.0, 1e5, -math.inf]


def around(number, dtype):
    """The value of `dtype` that is nearest to `number`, between its neighbours."""
    x = torch.tensor([number] * 3, dtype=torch.float64).to(dtype)
    return x.nextafter(torch.stack([x[0] - math.inf, x[0], x[0] + math.inf]).nan_to_num(0))


def is_exactly_torchs(function, *args):
    for as_constants in (False, True):
        found = fused(function, as_constants)(*args)
        torch.testing.assert_close(found, function(*args), rtol=0, atol=0, equal_nan=True)
    return True


def compared(x, number):
    return [(compare(x, number), compare(number, x)) for compare in COMPARISONS]


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("number", NUMBERS)
def test_a_compared_number_is_rounded(number, dtype):
    x = around(number, dtype)
    assert is_exactly_torchs(compared, x, number)
    assert is_exactly_torchs(compared, x, torch.tensor(number))
    assert is_exactly_torchs(lambda x, n: [cf.lt(x, n), torch.eq(x, other=n)], x, number)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("number", NUMBERS)
def test_a_computed_tensor_equals_the_number_that_it_was_made_from(number, dtype):
    assert is_exactly_torchs(lambda x, n: compared(x * n, n), torch.ones(2, dtype=dtype), number)


def test_a_size_is_a_number_too():
    assert is_exactly_torchs(lambda x: compared(x, len(x)), torch.full((257,), 257).bfloat16())


def assigned(x, key, number):
    y = x.clone()
    y[key] = number
    return y


STORES = {
    "masked_fill": lambda x, n: x.masked_fill(x > 0, n),
    "where": lambda x, n: torch.where(x > 0, n, x),
    "full": lambda x, n: torch.full((2,), n, dtype=x.dtype),
    "full_like": lambda x, n: torch.full_like(x, n),
    "hardtanh": lambda x, n: F.hardtanh(x, n, n),
    "threshold": lambda x, n: F.threshold(x, 0, n),
    "pad": lambda x, n: F.pad(x, (2, 0), value=n),
    "fill_": lambda x, n: x.clone().fill_(n),
    "subscript": lambda x, n: assigned(x, slice(1), n),
    "mask": lambda x, n: assigned(x, x > 0, n),
    "nan_to_num": lambda x, n: (x * math.nan).nan_to_num(n),
}


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("number", [-1e4, 0.1, 2049])
@pytest.mark.parametrize("name", STORES)
def test_a_stored_number_is_rounded(name, number, dtype):
    def function(x, n):
        y = STORES[name](x, n)
        return y, y.float(), y == n

    assert is_exactly_torchs(function, torch.tensor([1, -1], dtype=dtype), number)


@pytest.mark.parametrize(
    ("dtype", "number"), [(torch.float16, -1e9), (torch.bfloat16, -3.4e38), (torch.int8, -200)]
)
@pytest.mark.parametrize(
    "name", ["fill_", "full", "full_like", "masked_fill", "pad", "subscript", "threshold", "where"]
)
def test_a_number_out_of_range_is_refused_where_torch_rejects_it(name, dtype, number):
    x = torch.tensor([1, -1], dtype=dtype)
    try:
        STORES[name](x, number)
    except RuntimeError:
        for as_constants in (False, True):
            with pytest.raises(cf.FusionError, match="out of the range of"):
                fused(STORES[name], as_constants)(x, number)
    else:
        assert is_exactly_torchs(STORES[name], x, number)


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize("number", [0.1, 0.7])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: x.clamp(max=n),
        lambda x, n: x.clamp(min=n),
        lambda x, n: x.clamp(-n, n),
        lambda x, n: F.hardtanh(x, -n, n),
        lambda x, n: F.threshold(x, n, 5),
        F.hardshrink,
        F.softshrink,
    ],
)
def test_gradients_at_a_rounded_bound(function, number, dtype):
    assert is_torchs(function, around(number, dtype).requires_grad_(), number)


def test_a_bound_out_of_range():
    """torch's CUDA kernels take one for f16, though not its CPU kernels."""
    x = torch.tensor([1, -100, 100])
    assert torch.equal(cf.fuse(lambda x: x.clamp(-1e9, 1e9))(x.half()), x.half())
    with pytest.raises(cf.FusionError, match="out of the range of i8"):
        cf.fuse(lambda x: x.clamp(-200, 200))(x.char())


def test_in_a_loop(device):
    @cf.fuse
    def halvings(y, limit):
        count = 0
        while y > limit:
            y, count = y / 2, count + 1
        return count

    x = torch.tensor([0.3, 0.6, 1.2], dtype=torch.float16)  # Each is rounded up.
    assert device.run(halvings, x.numpy(), 0.3).tolist() == [0, 1, 2]


def test_fp8():
    x = torch.tensor([0.1, 448]).to(torch.float8_e4m3fn)
    equal, infinite, masked = cf.fuse(
        lambda x, n: (x == 0.1, x == -n, x.masked_fill(x > 1, n).float())
    )(x, -math.inf)
    assert (equal.tolist(), infinite.any(), masked[1]) == ([True, False], False, -math.inf)


def test_an_eps_that_f16_lacks_still_guards_a_division():
    assert not cf.fuse(F.normalize)(torch.zeros(2, 4, dtype=torch.float16)).any()


@pytest.mark.parametrize("dtype", NARROW, ids=str)
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x / x.norm().clamp_min(1e-12),
        lambda x: x / torch.maximum(x, torch.tensor(1e-12)),
        lambda x: (1 - (x + 20).sigmoid().clamp(1e-4, 1 - 1e-4)).log(),
        lambda x: (1 + (-x.exp().to(x.dtype)).clamp(min=1e-4 - 1)).log(),
    ],
)
def test_a_bound_that_the_dtype_lacks_still_guards(function, dtype):
    x = torch.zeros(2, dtype=dtype)
    torch.testing.assert_close(cf.fuse(function)(x), function(x.double()).to(dtype))


@pytest.mark.parametrize("dtype", NARROW, ids=str)
def test_a_clamped_value_equals_its_bound(dtype):
    def function(x, n):
        return [(y, y == n, y >= n) for y in (x.clamp(max=n), (x * 2).clamp(-n, n))]

    assert is_exactly_torchs(function, torch.tensor([1, -1], dtype=dtype), 0.1)


def test_a_new_number_needs_no_new_trace():
    function = cf.fuse(lambda x, n: (x == n, x > n, x.masked_fill(x > 0, n), x.clamp(max=n)))
    x = torch.ones(2, dtype=torch.bfloat16)
    assert function.fusion(x, 0.5) is function.fusion(x, 0.1)


def overflows(y, infinity):
    return (
        (y.nan_to_num(), y.nan_to_num(posinf=1.0), y.isinf(), y.isfinite()),
        compared(y, math.inf),
        compared(y, -infinity),
    )


def test_f16_overflows_past_65504():
    x = torch.tensor([[256, 0], [255.875, 5], [-300, 1], [1, 1]], dtype=torch.float16)
    assert (x @ x.T).isinf().any()
    assert is_exactly_torchs(lambda x, n: overflows(x @ x.T, n), x, math.inf)


def test_f16_overflows_from_the_midpoint_on(device):
    def function(x, steps, infinity):
        return overflows(x + steps, infinity)

    x = torch.tensor([65504, 65504, -65504, -65504, math.nan], dtype=torch.float16)
    steps = torch.tensor([15.99, 16, -15.99, -16, 0], dtype=torch.float16)
    found = device.run(cf.fuse(function), x.numpy(), steps.numpy(), math.inf)
    found = map_leaves(torch.as_tensor, found)
    torch.testing.assert_close(found, function(x, steps, math.inf), rtol=0, atol=0)


def test_in_an_epilogue(device):
    def function(x, w, mask, fill):
        y = (x @ w.T).masked_fill(mask, fill)
        return y, y == -1e4, y >= fill

    x, w = torch.ones(40, 64, dtype=torch.bfloat16), torch.ones(48, 64, dtype=torch.bfloat16)
    args = x, w, torch.arange(48) % 3 == 0
    found = cf.fuse(function).with_config(PINGPONG)(*map(device.tensor, args), -1e4)
    torch.testing.assert_close(found, function(*args, -1e4), check_device=False)
    assert len(device.launches) == 1
