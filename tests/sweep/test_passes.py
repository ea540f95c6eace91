"""Kernels without a product, compiled, against torch in float64: one test for each way of
sharing out the work."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import cutlass_fuse as cf
from support.devices import open_device
from support.programs import arrays, check
from support.reference import matches

# One thread to a row, part of a warp, a warp, several warps, a block, and several visits or blocks.
ROW_SHAPES = [(300, 8), (70, 40), (19, 1000), (5, 2048), (3, 8200), (1, 16001), (33, 17)]


def only_kernel(plan):
    (kernel,) = plan.kernels
    assert kernel.resources.spill_bytes == kernel.resources.stack_bytes == 0
    return kernel


@pytest.mark.parametrize("shape", ROW_SHAPES, ids=str)
def test_pointwise_with_row_and_column_operands(device, shape):
    def function(x, scale, bias):
        return F.gelu(x * scale.rsqrt()[:, None] + bias)

    x, scale, bias = arrays(shape, shape[:1], shape[1:])
    only_kernel(check(device, function, x, np.abs(scale), bias))


@pytest.mark.parametrize("shape", [(), (1,), (7,), (9001,), (3, 5, 2), (2, 3, 4, 16)], ids=str)
def test_any_rank(device, shape):
    only_kernel(check(device, lambda x, y: x * y + 1, *arrays(shape, shape, dtype="f32")))


@pytest.mark.parametrize("dtype", ["bool", "u8", "e4m3", "f16", "f32", "i64"])
@pytest.mark.parametrize("shape", [(96, 144), (37, 21)], ids=str)
def test_transposition_is_exact(device, shape, dtype):
    (x,) = arrays(shape, dtype=dtype)
    result = device.run(cf.fuse(lambda x: x.T.contiguous()), x)
    assert result.tobytes() == x.T.tobytes()


@pytest.mark.parametrize(
    "view",
    [np.s_[:, 1:65], np.s_[:, 4:68], np.s_[::2, 8:69], np.s_[:, ::2], np.s_[:, 3:4]],
    ids=["odd", "half aligned", "ragged", "stepped", "one column"],
)
def test_views_are_not_read_as_vectors(device, view):
    (x,) = arrays((20, 72))
    check(device, lambda x: (x * 2, x.sum(-1)), x[view])


def test_operands_that_repeat_within_a_vector(device):
    def function(x, per_group, per_pair, cycle):
        x = x.view(-1, 4, 16) * per_group[:, None]
        x = x.view(-1, 32, 2) + per_pair[:, None]
        return (x.view(-1, 16, 4) - cycle).view(-1, 64)

    only_kernel(check(device, function, *arrays((9, 64), (4,), (32,), (4,))))


@pytest.mark.parametrize("columns", [64, 22])
def test_interleaved_pairs(device, columns):
    def rotate(x, cos, sin):
        even, odd = x[:, ::2], x[:, 1::2]
        return cf.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(1)

    check(device, rotate, *arrays((21, columns), (21, columns // 2), (21, columns // 2)))


def test_gather_along_the_row(device):
    (x,) = arrays((11, 50))
    index = np.random.default_rng(0).integers(50, size=(11, 24))
    check(device, lambda x, index: x.gather(1, index) * 2, x, index)


@pytest.mark.parametrize("shape", ROW_SHAPES, ids=str)
def test_softmax(device, shape):
    only_kernel(check(device, lambda x: x.softmax(-1), *arrays(shape, scale=3)))


@pytest.mark.parametrize("shape", ROW_SHAPES, ids=str)
def test_layer_norm_about_a_large_mean(device, shape):
    def function(x, weight, bias):
        return F.layer_norm(x + 100, weight.shape, weight, bias), x.mean(-1)

    only_kernel(check(device, function, *arrays(shape, shape[1:], shape[1:])))


def every_reduction(x, dim):
    exact = x.amax(dim), x.amin(dim), x.argmax(dim), x.argmin(dim)
    return *exact, x.sum(dim), x.logsumexp(dim), x.var(dim=dim)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("shape", [(4, 600), (37, 50), (700, 12), (300, 130), (1500, 2)], ids=str)
def test_every_reduction_along_and_across_rows(device, shape, dim):
    x = np.rint(arrays(shape, dtype="f32", scale=2)[0])  # with many ties
    x[1, 1], x[2, 0], x[3, 1] = np.nan, -np.inf, np.nan
    check(device, lambda x: every_reduction(x, dim), x)


@pytest.mark.parametrize("dtype", ["u8", "i8", "i32", "i64"])
def test_integer_reductions(device, dtype):
    x = (
        np.random.default_rng(0)
        .integers(-100, 100, (5, 1100))
        .astype(cf.TensorSpec((), dtype).dtype.numpy)
    )
    check(device, lambda x: (x.sum(1), x.amax(1), x.argmin(1), (x > 98).any(1)), x)


def test_softmax_down_the_columns(device):
    only_kernel(check(device, lambda x: x.softmax(0), *arrays((90, 72))))


def test_folds_of_different_lengths_in_one_row(device):
    def function(x, y):
        return (x - y.amax(-1, keepdim=True)).softmax(-1)

    only_kernel(check(device, function, *arrays((6, 520), (6, 3))))


def test_independent_passes_share_a_launch(device):
    def function(x, y, z):
        return x + 1, y.sum(0), z.softmax(-1)

    only_kernel(check(device, function, *arrays((300, 40), (50, 90), (7, 600))))


def test_last_block_finishes_a_long_sum_in_any_order():
    (x,) = arrays((70_001,), dtype="f32")
    function = cf.fuse(lambda x: (x.sum(), x.argmax()))
    totals = set()
    for seed in range(3):
        with open_device(mode="shuffled", seed=seed) as device:
            for _ in range(2):  # The count of finished blocks must start afresh.
                total, position = device.run(function, x)
                assert position == x.argmax()
                totals.add(total.item())
            assert len(device.launches) == 2
    (total,) = totals
    assert total == pytest.approx(x.sum(dtype=np.float64), abs=1e-3)


def test_a_loop_runs_only_on_real_elements(device):
    def function(x):
        while x < 1:
            x = x * 2
        return x

    x = np.abs(arrays((5, 44), dtype="f32")[0])
    assert matches(device.run(cf.fuse(function), x), np.where(x < 1, 2 * np.frexp(x)[0], x))


@pytest.mark.device(arch="sm_80")
def test_before_hopper(device):
    check(device, lambda x, w: F.rms_norm(x, w.shape, w), *arrays((9, 2048), (2048,)))


def test_in_place():
    x, y = (torch.from_numpy(each) for each in arrays((9, 1004), (9, 1004), dtype="f32"))
    expected = x * y + x
    with cf.emulate():
        cf.fuse(lambda x, y: x * y + x)(x, y, out=x)
    torch.testing.assert_close(x, expected)


def test_addresses_past_32_bits():
    stride = 2**31 + 16
    memory = np.zeros(2 * stride + 64, np.uint8)  # Pages that nothing touches take no memory.
    x = np.lib.stride_tricks.as_strided(memory, (3, 64), (stride, 1))
    x[:] = np.arange(192).reshape(3, 64)
    with cf.emulate():
        plus_one, sums = cf.fuse(lambda x: (x + 1, x.sum(0)))(x)
    np.testing.assert_array_equal(plus_one, x + 1)
    np.testing.assert_array_equal(sums, x.sum(0))
