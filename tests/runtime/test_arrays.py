"""Layouts and `out=`, on the NumPy path and as compiled kernels."""

import ml_dtypes
import numpy as np
import pytest

import cutlass_fuse as cf
from cutlass_fuse.runtime import Executable
from support.configs import PINGPONG
from support.devices import open_device
from support.reference import exact, matches, random_array

X, W, R = (random_array((128, 128), seed=seed) for seed in range(3))
PRODUCT = exact(X) @ exact(W).T

residual = cf.fuse(lambda x, w, r: x @ w.T + r).with_config(PINGPONG)
scaled = cf.fuse(lambda x, scale: x * scale)


@pytest.fixture(params=["numpy", "kernels"])
def run(request):
    if request.param == "numpy":
        yield lambda function, *args, **kwargs: function(*args, **kwargs)
    else:
        with open_device() as device:
            yield device.run


def corner_of(array, size=160):
    whole = np.full((size, size), 7, array.dtype)
    whole[:128, :128] = array
    return whole, whole[:128, :128]


def test_corners_of_larger_matrices(run):
    whole, out = corner_of(R)
    assert run(residual, corner_of(X)[1], corner_of(W)[1], R, out=out) is out
    assert matches(out, PRODUCT + exact(R))
    assert (whole[128:] == 7).all() and (whole[:, 128:] == 7).all()


def read_only(array):
    array.flags.writeable = False
    return array


def in_records(array):
    """Strides that are no multiple of the element's size, from an odd address."""
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "reversed": lambda array: array[::-1, ::-1].copy()[::-1, ::-1],
    "column-major": np.asfortranarray,
    "records": in_records,
    "big-endian": lambda array: array.astype(array.dtype.newbyteorder(">")),
}


@pytest.mark.parametrize("layout", [*LAYOUTS.values(), read_only], ids=[*LAYOUTS, "read-only"])
def test_any_numpy_layout_is_read(run, layout):
    x = random_array((5, 24), "f32")
    result = run(scaled, layout(x.copy()), 0.5)
    assert result.dtype == np.float32 and result.flags.c_contiguous and result.flags.writeable
    assert matches(result, exact(x) / 2)


@pytest.mark.emulated
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_numpy_layout_is_written(run, layout):
    x = random_array((5, 24), "f32")
    out = layout(np.zeros_like(x))
    run(scaled, x, 0.5, out=out)
    assert matches(out, exact(x) / 2)


def test_results_are_fresh(run):
    x = random_array((5, 24), "f32")
    results = run(cf.fuse(lambda x: (x, x, x.T)), x)
    assert matches(results, (x, x, x.T))
    assert not any(np.shares_memory(a, b) for a, b in zip(results, (x, *results), strict=False))


def test_numbers_beyond_the_kernels_types(run):
    x = np.ones(8, np.float32)
    assert matches(run(scaled, x, 1e300), np.full(8, np.inf))
    with pytest.raises(cf.FusionError, match="64-bit"):
        run(cf.fuse(lambda x, n: x.long() + n), x, 2**70)


@pytest.fixture
def written(monkeypatch):
    """For each plan that runs, whether its output is at the address of one of its inputs."""
    flags = []
    launch = Executable.run

    def recording(executable, values, stream):
        flags.append(values[-2] in values[:-2])
        launch(executable, values, stream)

    monkeypatch.setattr(Executable, "run", recording)
    return flags


def test_out_on_the_residual_is_written_in_place(device, written):
    r = R.copy()
    device.run(residual, X, W, r, out=r)
    assert matches(r, PRODUCT + exact(R))
    assert written == [True]


def test_out_on_a_matmul_operand_goes_through_a_temporary(device, written):
    function = cf.fuse(lambda x, w: x + cf.relu(x @ w.T)).with_config(PINGPONG)
    x, w = random_array((384, 384)), random_array((384, 384), seed=1, scale=0.05)
    expected = exact(x) + np.maximum(exact(x) @ exact(w).T, 0)
    device.run(function, x, w, out=x)
    assert matches(x, expected)
    assert written == [False]


def test_out_that_overlaps_an_input_at_another_index(run):
    buffer = random_array((136, 128))
    expected = PRODUCT + exact(buffer[:128])
    run(residual, X, W, buffer[:128], out=buffer[8:])
    assert matches(buffer[8:], expected)

    square = random_array((64, 64), "f32")
    expected = exact(square) + exact(square).T
    run(cf.fuse(lambda x: x + x.T), square, out=square)
    assert matches(square, expected)


def test_out_on_an_input_that_a_later_kernel_reads(run):
    @cf.fuse
    def function(x, w, r):
        y = x @ w.T + r
        return y, r - y.float().mean(0)

    r, other = R.copy(), np.empty((128, 128), np.float32)
    run(function.with_config(PINGPONG), X, W, r, out=(r, other))
    y = PRODUCT + exact(R)
    assert matches((r, other), (y, exact(R) - y.mean(0)), slack=2**-8)


def test_outputs_may_interleave_or_swap_with_inputs(run):
    both = cf.fuse(lambda a, b: (b * 2, a * 3))
    a, b = random_array((8, 16), "f32"), random_array((8, 16), "f32", seed=1)
    expected = exact(b) * 2, exact(a) * 3
    joined = np.zeros((8, 32), np.float32)
    run(both, a, b, out=(joined[:, :16], joined[:, 16:]))
    assert matches(joined, np.hstack(expected))
    run(both, a, b, out=(a, b))
    assert matches((a, b), expected)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: (np.empty((8, 4), np.float32),) * 2, "two of the tensors"),
        (lambda: np.empty((8, 4), np.float32), "1 tensors, but there are 2"),
        (lambda: (np.empty((8, 4), np.float32), np.empty((4, 8), np.float32)), "shape"),
        (lambda: (np.empty((8, 4), np.float32), np.empty((8, 4), np.float16)), "f16"),
        (lambda: (np.empty((8, 4), np.float32), 3), "must hold tensors"),
        (
            lambda: (
                np.empty((8, 4), np.float32),
                np.lib.stride_tricks.as_strided(np.empty(32, np.float32), (8, 4), (8, 4)),
            ),
            "overlaps itself",
        ),
    ],
)
def test_a_bad_out_is_refused_before_any_launch(device, make, message):
    with pytest.raises(cf.FusionError, match=message) as caught:
        device.run(cf.fuse(lambda x: (x + 1, x + 2)), np.ones((8, 4), np.float32), out=make())
    assert caught.value.location is not None
    assert device.launches == []


def test_a_read_only_out_is_refused():
    with pytest.raises(cf.FusionError, match="read-only"):
        scaled(X, 2.0, out=read_only(X.copy()))


def test_float64_is_refused_before_any_launch(device):
    with pytest.raises(cf.FusionError, match="`x` is float64"):
        device.run(scaled, exact(X), 2.0)
    assert device.launches == []


def test_empty_problems(device):
    function = cf.fuse(lambda x, w, b: cf.relu(x @ w.T + b))
    b = random_array(128)
    result = device.run(function, X[:0], W, b)
    assert (result.shape, result.dtype, device.launches) == ((0, 128), ml_dtypes.bfloat16, [])
    result = device.run(function, X[:, :0], W[:, :0], b)
    assert matches(result, np.broadcast_to(np.maximum(exact(b), 0), (128, 128)))


def test_launches_are_the_plans_kernels(device):
    device.run(residual, X, W, R)
    planned = device.plan(residual, X, W, R).kernels
    assert [kernel.source for kernel in device.launches] == [kernel.source for kernel in planned]
    assert len(planned) == 1


def test_lists_run_in_one_launch_and_take_out(device):
    function = cf.fuse(lambda x, w, r, scale: x @ w.T * scale + r)
    rows, scales = (128, 9, 0, 72), [1.0, 2.0, 3.0, 4.0]
    xs, rs = [X[:each] for each in rows], [R[:each].copy() for each in rows]
    expected = [PRODUCT[:n] * scale + exact(R[:n]) for n, scale in zip(rows, scales, strict=True)]
    assert matches(device.run(function, xs, W, rs, scales), expected)
    assert [kernel.mode.name for kernel in device.launches] == ["Array"]
    device.run(function, xs, W, rs, scales, out=rs)
    assert matches(rs, expected)
