"""The table's NumPy references against torch, and its derivatives against finite differences."""

import functools
import math
import operator

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import ops
from support import op_samples


def slope_of(function):
    def slope(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x).sum(), x)[0]

    return slope


gelu_tanh = functools.partial(F.gelu, approximate="tanh")
IN_TORCH = {
    ops.BRANCH: torch.where,
    ops.OVERWRITE: lambda a, b: a.clone().copy_(b),
    ops.DETACH_AT: lambda a, b: a,
    ops.OVERFLOW: lambda x: x.where(x.float().half().isfinite(), x * math.inf),
    ops.TRUNC_DIVIDE: functools.partial(torch.div, rounding_mode="trunc"),
    ops.SOFTPLUS: functools.partial(F.softplus, threshold=700),
    ops.GELU_TANH: gelu_tanh,
    ops.SILU_SLOPE: slope_of(F.silu),
    ops.GELU_SLOPE: slope_of(F.gelu),
    ops.GELU_TANH_SLOPE: slope_of(gelu_tanh),
}
NOT_IN_TORCH = (ops.ROUND_TF32, ops.RANDOM_KEY, ops.RANDOM_UNIFORM)
DIVISIONS = (ops.FLOOR_DIVIDE, ops.TRUNC_DIVIDE, ops.REMAINDER, ops.FMOD)
TYPES = [DType.bool, DType.u8, DType.i8, DType.i32, DType.i64, DType.f64]


def inputs_for(op, dtype):
    if dtype.kind == "float":
        a, b = (op_samples.widened(x).astype(dtype.numpy) for x in op_samples.float_pairs(100))
    else:
        a, b = op_samples.integer_pairs(dtype)
    return op_samples.arguments(op, a, b, np.arange(a.size) % 3 == 0)


def cases(types, without=()):
    chosen = [op for op in ops.OPS.values() if op not in without]
    return [(op, dtype) for op in chosen for dtype in types if dtype.kind in op.kinds]


@pytest.mark.parametrize(("op", "dtype"), cases(TYPES, NOT_IN_TORCH), ids=str)
def test_reference_matches_torch(op, dtype):
    inputs = inputs_for(op, dtype)
    if op in DIVISIONS and dtype.kind == "int":  # torch raises on these, or traps.
        defined = (inputs[1] != 0) & ((inputs[1] != -1) | (inputs[0] > -128))
        inputs = [each[defined] for each in inputs]
    if op is ops.GELU:  # torch multiplies an infinity by 0 where this gives the limit.
        inputs = [each[~np.isinf(each)] for each in inputs]
    function = IN_TORCH.get(op) or getattr(torch, op.name, None) or getattr(F, op.name)
    expected = function(*map(torch.from_numpy, inputs)).numpy()
    result = op_samples.reference(op, *inputs)
    if expected.dtype.kind == "f":
        np.testing.assert_allclose(result, expected, rtol=1e-12, atol=1e-13, strict=True)
    else:
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.mark.parametrize(("op", "dtype"), cases([DType.bool, DType.i64, DType.f32]), ids=str)
def test_reference_keeps_the_type_of_arrays_and_scalars(op, dtype):
    inputs = inputs_for(op, dtype)
    results = op_samples.reference(op, *inputs)
    single = op_samples.reference(op, *(each[-1] for each in inputs))
    assert results.dtype == single.dtype == (op.result or dtype).numpy
    np.testing.assert_allclose(single, results[-1], rtol=1e-6)


def test_dividing_an_integer_by_zero_gives_zero():
    a = np.array([-5, 0, 5])
    for op in DIVISIONS:
        assert not op_samples.reference(op, a, a * 0).any()


def test_round_tf32_is_nearest_and_never_overflows():
    x, _ = op_samples.float_pairs(1000)
    rounded = ops.ROUND_TF32.reference(x)
    finite = np.isfinite(x)
    np.testing.assert_array_equal(rounded[~finite], x[~finite])
    assert np.isfinite(rounded[finite]).all()
    assert not (rounded[finite].view(np.uint32) & 0x1FFF).any()
    x, rounded = x[finite], rounded[finite]
    inside = np.abs(x) < 3.4e38
    assert (np.abs(rounded - x)[inside] <= 2**12 * np.spacing(np.abs(x[inside]))).all()


def test_names_are_unambiguous():
    names = [name for op in ops.OPS.values() for name in (op.name, *op.aliases)]
    assert len(names) == len(set(names))


class Value(np.ndarray):
    """An array with a method for each op, as `partials` are given."""

    def __getattr__(self, name):
        if name not in ops.OPS:
            raise AttributeError(name)
        return lambda *others: op_samples.reference(ops.OPS[name], self, *others).view(Value)

    def where(self, condition, other):
        return np.where(condition, self, other).view(Value)


def partials_of(op, inputs):
    values = [each.view(Value) for each in (op_samples.reference(op, *inputs), *inputs)]
    with np.errstate(all="ignore"):
        partials = op.partials(*values)
    assert len(partials) == op.arity
    return [np.zeros(inputs[0].shape) + np.asarray(0 if p is None else p) for p in partials]


REDIRECTING = (ops.DETACH, ops.OVERWRITE)  # Their gradients are not their slopes.


@pytest.mark.parametrize(
    "op", [op for op in ops.OPS.values() if op.partials and op not in REDIRECTING], ids=str
)
def test_derivative_matches_finite_difference(op):
    a, b = np.random.default_rng(0).uniform(-3, 3, (2, 200))
    b += 0.05 * np.sign(b)  # Near 0, a quotient steps more than once within a difference.
    inputs = op_samples.arguments(op, a, b, a * b > 0)
    defined = np.isfinite(op_samples.reference(op, *inputs))
    assert defined.sum() > 40
    for place, partial in enumerate(partials_of(op, inputs)):
        if inputs[place].dtype == bool:
            continue
        above, below = (
            op_samples.reference(
                op, *inputs[:place], move(inputs[place], 1e-7), *inputs[place + 1 :]
            )
            for move in (operator.add, operator.sub)
        )
        difference = (above - below) / 2e-7
        np.testing.assert_allclose(partial[defined], difference[defined], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    "op",
    [ops.RELU, ops.ABS, ops.MAXIMUM, ops.MINIMUM, ops.CLAMP_MIN, ops.CLAMP_MAX, ops.POW],
    ids=str,
)
def test_derivative_at_a_corner_is_torchs(op):
    inputs = [np.array([0.0, 0.0, 1.0, 2.0]), np.array([0.0, 2.0, 1.0, 0.0])][: op.arity]
    tensors = [torch.tensor(each, requires_grad=True) for each in inputs]
    expected = torch.autograd.grad(getattr(torch, op.name)(*tensors).sum(), tensors)
    for partial, gradient in zip(partials_of(op, inputs), expected, strict=True):
        np.testing.assert_allclose(partial, gradient.numpy())
