"""The builder, the cloner, reshapes and the printer."""

import math
import random

import numpy as np
import pytest

from cutlass_fuse import ir
from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import IrBuilder, IrCloner, evaluate, ops


def test_equal_expressions_are_built_once():
    builder = IrBuilder()
    x = builder.input(DType.f32, (4, 3))
    assert builder.pointwise(ops.EXP, x) is builder.pointwise(ops.EXP, x)
    assert builder.constant(math.nan, DType.f32) is builder.constant(math.nan, DType.f32)
    assert builder.constant(0.0, DType.f32) is not builder.constant(-0.0, DType.f32)
    assert builder.constant(3, DType.i64) is not builder.constant(3, DType.i64, varies=True)
    assert builder.reshape(x, (2, 6)) is not builder.reshape(x, (6, 2))
    assert builder.slice(x, 0, 0, 2) is not builder.slice(x, 0, 0, 3)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda b, x: b.pointwise(ops.ADD, x),
        lambda b, x: b.pointwise(ops.ADD, x, b.input(DType.f32, (4,))),
        lambda b, x: b.pointwise(ops.ADD, x, IrBuilder().input(DType.f32)),
        lambda b, x: b.reshape(x, (5, 2)),
        lambda b, x: b.squeeze(x, [0]),
        lambda b, x: b.permute(x, (0, 0)),
        lambda b, x: b.expand(x, (8, 3)),
        lambda b, x: b.slice(x, 0, 2, 5),
        lambda b, x: b.matmul(x, x),
        lambda b, x: b.cat([x, b.permute(x, (1, 0))], 0),
        lambda b, x: b.reduce("amax", b.slice(x, 0, 0, 0), [0]),
    ],
)
def test_misuse_is_refused(misuse):
    builder = IrBuilder()
    with pytest.raises(ValueError):
        misuse(builder, builder.input(DType.f32, (4, 3)))


def test_a_reshape_is_squeeze_then_transforms_then_broadcast():
    builder = IrBuilder()
    builder.reshape(builder.input(DType.f32, (1, 2, 3)), (3, 2, 1))
    assert [type(e) for e in builder.fusion.exprs] == [ir.SqueezeOp, ir.ReshapeOp, ir.BroadcastOp]


def test_a_reshape_merges_then_splits_off_the_outer_axis():
    builder = IrBuilder()
    y = builder.reshape(builder.input(DType.f32, (10, 20)), (20, 10))
    merge, split = y.definition.transforms
    assert (merge.outer, merge.inner) == y.definition.root
    assert split.source is merge.result
    assert (split.outer, split.inner) == y.domain
    assert split.outer.extent == 20


def random_shape(rng, factors):
    shape = [1]
    for factor in rng.sample(factors, len(factors)):
        if rng.random() < 0.5:
            shape.append(1)
        shape[-1] *= factor
    return tuple(extent for extent in shape if extent > 1)


def test_transforms_move_each_element_as_numpy_does():
    rng = random.Random(0)
    for _ in range(200):
        factors = [rng.choice([2, 3, 5]) for _ in range(rng.randint(2, 5))]
        before, after = random_shape(rng, factors), random_shape(rng, factors)
        if before == after:
            continue
        builder = IrBuilder()
        y = builder.reshape(builder.input(DType.f32, before), after)
        flat = np.arange(y.numel)
        at = dict(zip(y.definition.root, np.unravel_index(flat, before), strict=True))
        for step in y.definition.transforms:
            if isinstance(step, ir.Merge):
                at[step.result] = at[step.outer] * step.inner.extent + at[step.inner]
            else:
                at[step.outer], at[step.inner] = divmod(at[step.source], step.inner.extent)
        assert np.array_equal([at[axis] for axis in y.domain], np.unravel_index(flat, after))


def small_program():
    builder = IrBuilder()
    x, w = builder.input(DType.f32, (4, 6), "x"), builder.input(DType.f32, (6, 6), "w")
    product = builder.matmul(x, w)
    builder.pointwise(ops.SIN, product)
    result = builder.reshape(builder.pointwise(ops.TANH, product), (2, 12))
    builder.fusion.outputs = [result]
    return builder.fusion, product


def test_a_clone_is_separate_equal_and_free_of_dead_code():
    fusion, _ = small_program()
    clone = IrCloner().clone_fusion(fusion)
    assert all(value.fusion is clone for value in clone.vals)
    assert len(clone.exprs) == len(fusion.exprs) - 1
    assert set(clone.outputs[0].domain).isdisjoint(fusion.outputs[0].domain)
    inputs = [np.random.default_rng(0).normal(size=value.shape) for value in fusion.inputs]
    assert np.array_equal(evaluate(clone, inputs)[0], evaluate(fusion, inputs)[0])


def test_a_clone_can_be_cut_and_rewritten():
    def tanh_to_exp(builder, expr, inputs):
        is_tanh = getattr(expr, "op", None) is ops.TANH
        return builder.pointwise(ops.EXP, *inputs) if is_tanh else None

    fusion, product = small_program()
    cloner = IrCloner(rewrite=tanh_to_exp)
    cloner.copies[product] = cloner.builder.input(product.dtype, product.shape)
    tail = cloner.builder.fusion
    tail.outputs = cloner.clone_all(fusion.outputs)
    assert np.array_equal(evaluate(tail, [np.zeros((4, 6))])[0], np.ones((2, 12)))


def test_printing_shows_live_expressions_labels_and_transforms():
    text = str(small_program()[0])
    for expected in ("# x", "MatmulOp(T0, T1)", "tanh(T2)", "Split:", "Merge:", "return T5"):
        assert expected in text
    assert "sin" not in text
