"""Fragment layouts, lane by lane as the PTX ISA gives them."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn
from numpy.testing import assert_array_equal

from support.ptx import run


@pytest.mark.parametrize(
    ("types", "dtype", "accumulator"),
    [
        ("f32.bf16.bf16.f32", bfloat16, "f4"),
        ("f32.f16.f16.f32", np.float16, "f4"),
        ("f32.tf32.tf32.f32", np.float32, "f4"),
        ("f32.e4m3.e4m3.f32", float8_e4m3fn, "f4"),
        ("s32.s8.s8.s32", np.int8, "i4"),
    ],
)
def test_mma(types, dtype, accumulator):
    packed, random = 4 // np.dtype(dtype).itemsize, np.random.default_rng(0)
    k = 8 * packed
    a, b, c = (random.integers(-4, 5, shape) for shape in ((16, k), (k, 8), (16, 8)))
    held_a, held_b = np.zeros((32, 4, packed), dtype), np.zeros((32, 2, packed), dtype)
    held_c, expected = np.zeros((2, 32, 4), accumulator)
    for lane, register in np.ndindex(32, 4):
        group, member = divmod(lane, 4)
        depth = member * packed + np.arange(packed)
        held_a[lane, register] = a[group + 8 * (register % 2), depth + k // 2 * (register // 2)]
        held_b[lane, register % 2] = b[depth + k // 2 * (register % 2), group]
        position = (group + 8 * (register // 2), 2 * member + register % 2)
        held_c[lane, register], expected[lane, register] = c[position], (a @ b + c)[position]
    body = f"""
        mad.wide.u32 %a0, %t, 16, %a0; mad.wide.u32 %a1, %t, 8, %a1; mad.wide.u32 %a2, %t, 16, %a2;
        ld.v4.b32 {{%r0, %r1, %r2, %r3}}, [%a0]; ld.v2.b32 {{%r4, %r5}}, [%a1];
        ld.v4.b32 {{%r6, %r7, %r8, %r9}}, [%a2];
        mma.sync.aligned.m16n8k{k}.row.col.{types} {{%r6, %r7, %r8, %r9}}, {{%r0, %r1, %r2, %r3}},
            {{%r4, %r5}}, {{%r6, %r7, %r8, %r9}};
        st.v4.b32 [%a2], {{%r6, %r7, %r8, %r9}};"""
    run(body, held_a, held_b, held_c)
    assert_array_equal(held_c, expected)


@pytest.mark.parametrize("transpose", ["", ".trans"])
def test_ldmatrix_and_stmatrix(transpose):
    matrices = np.arange(256, dtype="u2").reshape(4, 8, 8)
    held, back = np.zeros((32, 4, 2), "u2"), np.zeros_like(matrices)
    registers, form = "{%r0, %r1, %r2, %r3}", f"sync.aligned.m8n8.x4{transpose}.shared.b16"
    body = f"""
        mad.wide.u32 %a0, %t, 16, %a0; mad.wide.u32 %a1, %t, 16, %a1; mad.wide.u32 %a2, %t, 16, %a2;
        mov.u32 %r4, shared; mad.lo.u32 %r4, %t, 16, %r4;
        ld.v4.b32 {registers}, [%a0]; st.shared.v4.b32 [%r4], {registers};
        ldmatrix.{form} {registers}, [%r4]; st.v4.b32 [%a1], {registers};
        stmatrix.{form} [%r4+512], {registers};
        ld.shared.v4.b32 {registers}, [%r4+512]; st.v4.b32 [%a2], {registers};"""
    run(body, matrices, held, back, shared=1024)
    seen = matrices.mT if transpose else matrices
    for lane in range(32):
        assert_array_equal(held[lane], seen[:, lane // 4, 2 * (lane % 4) :][:, :2])
    assert_array_equal(back, matrices)
