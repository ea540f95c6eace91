"""Neither the order of arguments nor an unused one changes a result."""

import itertools

import numpy as np
import pytest
import torch

import cutlass_fuse as cf
from support.random_programs import Program
from support.tracing import assert_same, per_element, randn

UNUSED = [
    3, True, 0.5, torch.arange(3), torch.ones(2, dtype=torch.bool), torch.ones(()).char(),
    torch.ones(2, dtype=torch.float16), torch.ones(2, dtype=torch.float64),
]  # fmt: skip
TENSORS = {
    "y": randn(6, dtype=torch.float32),
    "mask": randn(6, seed=1) > 0,
    "t": torch.tensor([0, 1, 1, 2, 0, 1]),
}


def halved(y, t, **others):
    s = 1.0
    for _ in cf.range(t):
        s = s * 0.5
    return y * s


def halved_in_torch(y, t, **_):
    return (y * 0.5**t).to(y.dtype)


def stepped(y, mask, **_):
    return y * (0.1 if mask else 0.7)


def stepped_in_torch(y, mask, **_):
    return torch.where(mask, y * 0.1, y * 0.7)


@pytest.mark.parametrize(
    ("function", "plain"),
    [
        (lambda y, mask, **_: y + torch.where(mask, 0.0, -1e4), None),
        (lambda y, t, **_: y * torch.where(t == 1, 0.25, 0.75), None),
        (lambda mask, **_: torch.where(mask, 0.1, 0.7), None),
        (halved, halved_in_torch),
        (stepped, stepped_in_torch),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_python_floats_chosen_by_element(function, plain, dtype):
    tensors = TENSORS | {"y": TENSORS["y"].to(dtype)}
    expected = (plain or function)(**tensors)
    first = cf.fuse(function)(**tensors)
    assert_same(first, expected)
    for extra in UNUSED:
        for order in itertools.permutations((tensors | {"unused": extra}).items()):
            result = cf.fuse(function)(**dict(order))
            assert result.dtype is first.dtype and torch.equal(result, first)


def test_beside_f64_a_python_float_keeps_its_digits():
    def function(n, x):
        return x * (0.1 if n > 0 else 0.7)

    n, x = np.array([1, -1]), np.array([3.0, 5.0])
    assert np.array_equal(cf.fuse(function)(n, x), per_element(function, n, x))


@pytest.mark.parametrize("seed", range(60))
def test_random_programs(seed):
    program, generator = Program(seed), np.random.default_rng(seed)
    function = program.function()
    expected = cf.fuse(function)(**program.arguments)
    extra = UNUSED[seed % len(UNUSED)]
    items = [*program.arguments.items(), ("unused", extra.numpy() if seed % 8 > 2 else extra)]
    shuffled = dict(items[i] for i in generator.permutation(len(items)))
    results = cf.fuse(lambda unused, **arguments: function(**arguments))(**shuffled)
    for result, wanted in zip(results, expected, strict=True):
        assert (result.dtype, result.tobytes()) == (wanted.dtype, wanted.tobytes()), str(program)


def test_as_a_kernel(device):
    y, mask = TENSORS["y"].numpy(), TENSORS["mask"].numpy()
    fused = cf.fuse(lambda y, mask: y + torch.where(mask, 0.0, -1e4))
    assert np.array_equal(device.run(fused, y, mask), y + np.where(mask, 0, -1e4).astype(y.dtype))
