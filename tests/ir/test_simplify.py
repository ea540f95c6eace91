import math
import random

import numpy as np
import pytest

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import IrBuilder, IrCloner, SimplifyingIrBuilder, Swizzle, evaluate, ops
from cutlass_fuse.ir.simplify import literal


@pytest.fixture
def builder():
    return SimplifyingIrBuilder()


def test_constants_fold(builder):
    b = builder
    folded = [b.add(1, 2), b.ceil_div(7, 2), b.div(-7, 2), b.mod(-7, 3), b.min(4, 2), b.max(4, 2)]
    assert list(map(literal, folded)) == [3, 4, -4, 2, 2, 4]
    assert literal(b.lt(1, 2)) is True and literal(b.logical_and(True, False)) is False
    assert literal(b.where(b.ge(1, 2), 1.5, 2.5)) == 2.5
    assert literal(b.cast(b.constant(257, DType.f32), DType.bf16)) == 256


def test_identities_give_back_their_input(builder):
    b = builder
    x, flag = b.input(DType.i32, (3,)), b.input(DType.bool, (3,))
    for same in (b.add(0, x), b.mul(x, 1), b.neg(b.neg(x)), b.div(x, 1), b.ceil_div(x, 1)):
        assert same is x
    assert b.min(x, x) is b.where(flag, x, x) is b.add(b.add(x, 2), -2) is x
    assert b.logical_and(True, flag) is b.where(flag, True, False) is flag
    assert b.mul(x, 0).shape == (3,)
    assert b.div(x, 8).definition.op is ops.BITWISE_RIGHT_SHIFT


def test_floats_are_rewritten_only_where_exact(builder):
    x = builder.input(DType.f32)
    assert builder.add(x, -0.0) is builder.sub(x, 0.0) is builder.mul(1.0, x) is x
    assert builder.add(x, 0.0).definition.op is ops.ADD
    assert builder.mul(x, 0.0).definition.op is ops.MUL
    assert builder.div(x, 3.0).definition.op is ops.DIV
    assert builder.div(x, 4.0) is builder.mul(x, 0.25)


def test_a_size_is_never_taken_for_its_value(builder):
    x, one = builder.input(DType.i64), builder.constant(1, DType.i64, varies=True)
    assert builder.mul(x, one) is not x
    assert builder.div(x, builder.add(one, 7)).definition.op is ops.FLOOR_DIVIDE
    assert builder.add(one, 1).definition.varies and builder.cast(one, DType.f32).definition.varies
    assert literal(builder.where(builder.eq(one, 1), 2, 3)) is None


@pytest.mark.parametrize("kind", Swizzle)
def test_a_swizzle_permutes_each_row_and_can_be_undone(builder, kind):
    x, y = builder.broadcast(builder.iota(20), [1]), builder.iota(8)
    moved = builder.swizzle_2d(kind, x, y, 8)
    builder.fusion.outputs = [moved[1], builder.swizzle_2d(kind, *moved, 8, inverse=True)[1]]
    there, back = evaluate(builder.fusion, [])
    assert (np.sort(there) == np.arange(8)).all() and (back == np.arange(8)).all()
    assert (there[1] != np.arange(8)).all()


SAMPLES = {
    DType.f32: [0.0, -0.0, 1.0, -1.0, 2.0, 0.1, 257.0, 3e38, 1e-45, math.inf, math.nan],
    DType.i32: [0, 1, -1, 2, 3, 8, -8, 2**31 - 1, -(2**31)],
    DType.bool: [False, True],
}
ARITHMETIC = "add sub mul div neg floor_divide remainder minimum maximum sqrt eq lt ge"
LOGIC = "logical_and logical_or logical_not bitwise_and bitwise_or bitwise_xor bitwise_not"
CANDIDATES = [ops.OPS[name] for name in f"{ARITHMETIC} {LOGIC} bitwise_left_shift".split()]


def random_program(rng):
    builder = IrBuilder()
    pool = {dtype: [builder.input(dtype, (64,))] for dtype in SAMPLES}

    def pick(dtype):
        if rng.random() < 0.4:
            return builder.constant(rng.choice(SAMPLES[dtype]), dtype)
        return rng.choice(pool[dtype][-3:])

    for _ in range(30):
        dtype = rng.choice(list(SAMPLES))
        if rng.random() < 0.1:
            value = builder.pointwise(ops.WHERE, pick(DType.bool), pick(dtype), pick(dtype))
        elif rng.random() < 0.15:
            between = rng.choice([DType.bf16, DType.f64] if dtype is DType.f32 else list(DType)[:6])
            value = builder.cast(builder.cast(pick(dtype), between), dtype)
        else:
            op = rng.choice([op for op in CANDIDATES if dtype.kind in op.kinds])
            value = builder.pointwise(op, *(pick(dtype) for _ in range(op.arity)))
        pool[value.dtype].append(value)
        builder.fusion.outputs.append(value)
    return builder.fusion


def resimplified(builder, expr, inputs):
    if hasattr(expr, "op"):
        return builder.pointwise(expr.op, *inputs, dtype=expr.output.dtype)
    return builder.cast(inputs[0], expr.output.dtype) if inputs else None


def test_random_programs_keep_their_bits():
    rng = random.Random(0)
    removed = 0
    for _ in range(200):
        fusion = random_program(rng)
        simple = IrCloner(SimplifyingIrBuilder(), resimplified).clone_fusion(fusion)
        removed += len(fusion.live_exprs()) - len(simple.live_exprs())
        inputs = [
            np.array(rng.choices(SAMPLES[x.dtype], k=64), x.dtype.numpy) for x in fusion.inputs
        ]
        for plain, folded in zip(evaluate(fusion, inputs), evaluate(simple, inputs), strict=True):
            assert (plain.dtype, repr(plain.tolist())) == (folded.dtype, repr(folded.tolist()))
    assert removed > 1000
