"""Every op, compiled, against its reference in float64. One kernel computes all of a type's ops."""

import functools

import numpy as np
import pytest

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import IrBuilder, ops
from cutlass_fuse.runtime import Runner
from support import op_samples
from support.devices import open_device

SAMPLES = 20_000  # from each range
EXACT_TYPES = [DType.bool, DType.u8, DType.i8, DType.i16, DType.i32, DType.i64]


def ops_for(dtype):
    # Narrower seeds and columns are never traced.
    wide_only = (ops.RANDOM_KEY, ops.RANDOM_UNIFORM) * (dtype is not DType.i64)
    return [op for op in ops.OPS.values() if dtype.kind in op.kinds and op not in wide_only]


def run_ops(chosen, dtype, a, b, **settings):
    """Gives each op's inputs and its result."""
    condition = np.arange(a.size) % 3 == 0
    builder = IrBuilder()
    values = [builder.input(each, a.shape) for each in (dtype, dtype, DType.bool)]
    builder.fusion.outputs = [
        builder.pointwise(op, *op_samples.arguments(op, *values), dtype=op.result) for op in chosen
    ]
    runner = Runner(builder.fusion)
    with open_device(**settings) as device:
        results = device.run(lambda *arrays: tuple(runner(arrays)), a, b, condition)
        assert len(device.launches) == 1
    return {
        op: (op_samples.arguments(op, a, b, condition), result)
        for op, result in zip(chosen, results, strict=True)
    }


@functools.cache
def float_results(count, perturb_approx=True):
    a, b = op_samples.float_pairs(count)
    return run_ops(ops_for(DType.f32), DType.f32, a, b, perturb_approx=perturb_approx)


@functools.cache
def integer_results(dtype):
    return run_ops(ops_for(dtype), dtype, *op_samples.integer_pairs(dtype))


@pytest.mark.parametrize("count", [SAMPLES, pytest.param(200_000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("op", ops_for(DType.f32), ids=str)
def test_float_op_holds_its_bound(op, count):
    inputs, result = float_results(count)[op]
    wide = [op_samples.widened(each) for each in inputs]
    exact = op_samples.reference(op, *wide)
    wrong = result != exact if op.result else op_samples.outside_bound(op, result, wide[0], exact)
    cases = np.stack([*wide, result, exact], axis=1)[wrong]
    assert not wrong.any(), f"inputs, result, exact result:\n{np.unique(cases, axis=0)[:8]}"


@pytest.mark.parametrize(
    ("op", "dtype"), [(op, dtype) for dtype in EXACT_TYPES for op in ops_for(dtype)], ids=str
)
def test_integer_op_is_exact(op, dtype):
    inputs, result = integer_results(dtype)[op]
    np.testing.assert_array_equal(result, op_samples.reference(op, *inputs), strict=True)


@pytest.mark.parametrize("op", [ops.DIV, ops.RECIPROCAL, ops.SQRT, ops.TANH, ops.ERF], ids=str)
def test_zero_keeps_its_sign(op):
    inputs, result = float_results(SAMPLES)[op]
    exact = op_samples.reference(op, *map(op_samples.widened, inputs))
    zero = exact == 0
    assert zero.any()
    np.testing.assert_array_equal(np.signbit(result[zero]), np.signbit(exact[zero]))


def test_representable_quotients_and_roots_are_exact():
    rng = np.random.default_rng(0)
    whole = rng.integers(1, 4096, (2, 3000)) * np.exp2(rng.integers(-45, 45, (2, 3000)))
    answer, divisor = whole.astype(np.float32)
    for op, a in ((ops.DIV, answer * divisor), (ops.SQRT, answer * answer)):
        _, result = run_ops([op], DType.f32, a, divisor, perturb_approx=True)[op]
        np.testing.assert_array_equal(result, answer)


def test_gelu_keeps_its_digits_in_the_negative_tail():
    x = np.linspace(-4, -2, 201, dtype=np.float32)
    results = run_ops([ops.GELU, ops.GELU_TANH], DType.f32, x, x, perturb_approx=True)
    for op, at_minus_three in ((ops.GELU, -0.004050), (ops.GELU_TANH, -0.003637)):
        _, result = results[op]
        assert result[100] == pytest.approx(at_minus_three, abs=1e-6)
        np.testing.assert_allclose(result, op.reference(x.astype(np.float64)), rtol=2**-10)
