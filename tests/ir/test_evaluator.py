import math
import tracemalloc

import numpy as np
import pytest
import scipy.special

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import IrBuilder, evaluate, ops

pytestmark = pytest.mark.filterwarnings("error")


def run(build, *arrays, dtype=None):
    """Evaluates `build(builder, *inputs)`. Float inputs are of `dtype`, if that is given."""
    builder = IrBuilder()
    by_numpy = {member.numpy: member for member in DType}
    arrays = [np.asarray(array) for array in arrays]
    dtypes = [dtype if dtype and a.dtype.kind == "f" else by_numpy[a.dtype] for a in arrays]
    results = build(builder, *map(builder.input, dtypes, [a.shape for a in arrays]))
    builder.fusion.outputs = list(results) if isinstance(results, tuple) else [results]
    outputs = evaluate(builder.fusion, arrays)
    return outputs if isinstance(results, tuple) else outputs[0]


def test_values_are_rounded_only_when_cast_multiplied_or_returned():
    def build(b, big, one):
        total = b.pointwise(ops.ADD, big, one)
        uses = total, b.cast(total, DType.bf16), b.matmul(total, one)
        return total, *(b.pointwise(ops.SUB, use, big) for use in uses)

    results = run(build, [[256.0]], [[1.0]], dtype=DType.bf16)
    assert [float(result[0, 0]) for result in results] == [256, 1, 0, 0]
    assert all(result.dtype == DType.bf16.numpy for result in results)


def test_float64_stays_float64():
    tenth = run(lambda b, x: b.pointwise(ops.MUL, x, b.constant(0.1, DType.f64)), [1 + 1e-12])
    assert tenth[0] == (1 + 1e-12) * 0.1


@pytest.mark.parametrize(("dtype", "limit"), [(DType.e4m3, 448), (DType.e5m2, 57344)])
def test_casts_to_fp8_saturate(dtype, limit):
    result = run(lambda b, x: b.cast(x, dtype), [1e6, -math.inf, math.nan], dtype=DType.f32)
    np.testing.assert_array_equal(result.astype(float), [limit, -limit, math.nan])


def test_int8_products_are_exact():
    a = np.random.default_rng(0).integers(100, 128, (3, 5000), np.int8)
    result = run(lambda b, x, y: b.matmul(x, y), a, a.T)
    assert result.dtype == np.int32 and np.array_equal(result, a.astype(int) @ a.T.astype(int))


def test_grouped_products_skip_empty_groups_and_zero_the_rest():
    rng = np.random.default_rng(0)
    x, w = rng.normal(size=(7, 4)), rng.normal(size=(3, 4, 5))
    result = run(lambda b, *values: b.matmul(*values), x, w, np.int32([2, 2, 6]))
    np.testing.assert_allclose(result, np.vstack([x[:2] @ w[0], x[2:6] @ w[2], np.zeros((1, 5))]))


REDUCTIONS = {
    "sum": np.sum,
    "amax": np.max,
    "amin": np.min,
    "argmax": np.argmax,
    "argmin": np.argmin,
    "logsumexp": scipy.special.logsumexp,
    "deviation": lambda x: x.var() * x.size,
}


@pytest.mark.parametrize("kind", REDUCTIONS)
def test_reductions_over_axes_that_are_apart(kind):
    x = np.random.default_rng(0).normal(size=(3, 4, 5)) * 300
    x[1, 2, 3] = math.nan
    result = run(lambda b, value: b.reduce(kind, value, [0, 2]), x)
    np.testing.assert_allclose(result, [REDUCTIONS[kind](x[:, i]) for i in range(4)])


def test_logsumexp_of_infinities():
    x = [[-math.inf, -math.inf], [math.inf, 0], [-math.inf, 2]]
    assert run(lambda b, v: b.reduce("logsumexp", v, [1]), x).tolist() == [-math.inf, math.inf, 2]


def test_long_column_sums_do_not_drift():
    result = run(lambda b, x: b.reduce("sum", x, [0]), np.full((10**6, 2), 0.1, np.float32))
    np.testing.assert_allclose(result, 1e5, rtol=1e-6)


def test_gather_out_of_range_gives_nan():
    result = run(lambda b, x, i: b.gather(x, 1, i), [[1.0, 2.0]], [[1, -1, 2, 0]])
    np.testing.assert_array_equal(result, [[2, math.nan, math.nan, 1]])


def test_each_element_loops_for_itself():
    body = IrBuilder()
    _, y, limit = body.input(DType.bool), body.input(DType.f64), body.input(DType.f64)
    doubled = body.pointwise(ops.ADD, y, y)
    body.fusion.outputs = [body.pointwise(ops.LT, doubled, limit), doubled]

    def build(b, x, limits):
        return b.loop(body.fusion, [b.pointwise(ops.LT, x, limits), x, limits])[1]

    assert run(build, [1.0, 3.0, 50.0], [[10.0], [2.0]]).tolist() == [[16, 12, 50], [2, 3, 50]]


def test_results_share_memory_with_nothing():
    def build(b, x):
        y = b.pointwise(ops.NEG, x)
        return x, y, y, b.reshape(y, (6,)), b.permute(y, (1, 0)), b.full((2, 2), 1, x.dtype)

    x = np.ones((2, 3))
    results = run(build, x)
    for position, result in enumerate(results):
        assert result.flags.c_contiguous and result.flags.writeable
        assert not any(np.shares_memory(result, other) for other in [x, *results[:position]])


def test_dead_values_are_freed():
    def build(b, x):
        for _ in range(30):
            x = b.pointwise(ops.SIN, x)
        return x

    x = np.ones(2**17, np.float32)
    tracemalloc.start()
    try:
        run(build, x)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * x.nbytes
