"""Floating-point instructions against exact fractions and known values."""

import math
from fractions import Fraction

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo, float8_e4m3fn, float8_e5m2
from numpy.testing import assert_array_equal

from support.ptx import elementwise, per_thread

FORMATS = {"f16": np.float16, "bf16": bfloat16, "f32": np.float32, "f64": np.float64}
DIRECTIONS = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}
EXACT = {
    "add": lambda a, b: a + b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "fma": lambda a, b, c: a * b + c,
}


def f32(*values):
    return np.array(values, np.float32)


def rounded(exact, dtype, direction):
    info, size = finfo(dtype), abs(exact)
    exponent = size.numerator.bit_length() - size.denominator.bit_length()
    exponent -= size < Fraction(2) ** exponent
    spacing = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    return float(DIRECTIONS[direction](exact / spacing) * spacing)


def samples(dtype, seed):
    random = np.random.default_rng(seed)
    signs = random.choice([-1, 1], 200)
    return (signs * random.uniform(1, 2, 200) * 2.0 ** random.integers(-8, 6, 200)).astype(dtype)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("name", FORMATS)
def test_arithmetic_rounds_once(name, direction):
    dtype = FORMATS[name]
    for opcode, exact in EXACT.items():
        sources = [samples(dtype, seed) for seed in range(exact.__code__.co_argcount)]
        rows = zip(*[map(Fraction, source.astype(float)) for source in sources], strict=True)
        expected = [rounded(exact(*row), dtype, direction) for row in rows]
        result = elementwise(f"{opcode}.{direction}.{name}", dtype, *sources)
        assert result.astype(float).tolist() == expected, opcode


def test_fma_is_right_where_rounding_through_f64_is_not():
    # The product is 2^-24 - 2^-70: just under half a unit of the sum, which f64 rounds to a tie.
    a, b, c = f32(1 + 2**-23), f32(2**-24 - 2**-47), f32(1 + 2**-23)
    assert elementwise("fma.rn.f32", "f4", a, b, c) == c
    assert (a.astype(float) * b + c).astype("f4") != c


def test_packed_halves_are_independent():
    a, b = samples(bfloat16, 0), samples(bfloat16, 1)
    result = elementwise("mul.bf16x2", "u4", a.view("u4"), b.view("u4"))
    assert_array_equal(result.view(bfloat16), a * b)
    mask = elementwise("set.gt.u32.bf16x2", "u4", a.view("u4"), b.view("u4"))
    assert_array_equal(mask.view("u2"), np.where(a > b, 0xFFFF, 0))


def test_flushing_saturation_and_overflow():
    tiny, big = f32(1e-40, -1e-40, 1), f32(3e38, -3e38)
    assert (
        elementwise("mul.ftz.f32", "f4", tiny, "0f40000000").tobytes() == f32(0, -0.0, 2).tobytes()
    )
    assert_array_equal(
        elementwise("add.sat.f32", "f4", f32(-1, 0.5, 7, np.nan), "0.0"), [0, 0.5, 1, 0]
    )
    assert_array_equal(elementwise("add.rm.f32", "f4", big, big), [np.finfo("f4").max, -np.inf])


def test_extremes_with_nan_and_signed_zeros():
    a, b = f32(np.nan, 1, -0.0, 0), f32(2, np.nan, 0, -0.0)
    assert elementwise("max.f32", "f4", a, b).tobytes() == f32(2, 1, 0, 0).tobytes()
    assert elementwise("min.f32", "f4", a, b).tobytes() == f32(2, 1, -0.0, -0.0).tobytes()
    assert_array_equal(elementwise("max.NaN.f32", "f4", a, b), [np.nan, np.nan, 0, 0])
    assert_array_equal(elementwise("copysign.f32", "f4", f32(-1, 1), f32(3, -4)), [-3, 4])


@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("lt", "1000"),
        ("ltu", "1001"),
        ("ne", "1010"),
        ("neu", "1011"),
        ("equ", "0101"),
        ("nan", "0001"),
    ],
)
def test_comparisons(test, expected):
    result = elementwise(f"setp.{test}.f32", bool, f32(0, 1, 2, np.nan), "0f3F800000")
    assert "".join(map(str, result.astype(int))) == expected


def test_classes():
    values = f32(1e-40, 1, np.inf, np.nan)
    for index, name in enumerate(("subnormal", "normal", "infinite", "notanumber")):
        assert np.flatnonzero(elementwise(f"testp.{name}.f32", bool, values)).tolist() == [index]


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_conversions_round_once(direction):
    wide = np.append(samples("f8", 0), [1 + 2**-8 + 2**-40, 1 + 2**-11 + 2**-40, 3e-8])
    for name in ("f32", "bf16", "f16"):
        result = elementwise(f"cvt.{direction}.{name}.f64", FORMATS[name], wide).astype(float)
        assert result.tolist() == [rounded(Fraction(x), FORMATS[name], direction) for x in wide]
    integers = np.array([2**60 + 2**36 + 1, -(2**60) - 2**36 - 1, 2**24 + 1, 5])
    result = elementwise(f"cvt.{direction}.f32.s64", "f4", integers)
    assert result.tolist() == [rounded(Fraction(x), "f4", direction) for x in integers.tolist()]
    halves = f32(-2.5, -0.5, 1.5, 2.5)
    expected = list(map(DIRECTIONS[direction], halves.tolist()))
    assert elementwise(f"cvt.{direction}i.s32.f32", "i4", halves).tolist() == expected
    assert elementwise(f"cvt.{direction}i.f32.f32", "f4", halves).tolist() == expected


def test_conversions_to_integers_saturate():
    values = f32(3e9, -3e9, np.nan, np.inf)
    assert elementwise("cvt.rzi.s32.f32", "i4", values).tolist() == [
        2**31 - 1,
        -(2**31),
        0,
        2**31 - 1,
    ]
    assert elementwise("cvt.rni.sat.s8.f32", "i4", values).tolist() == [127, -128, 0, 127]
    assert elementwise("cvt.rzi.u64.f32", "u8", f32(-1, 1e30)).tolist() == [0, 2**64 - 1]


def test_the_first_of_two_sources_lands_in_the_upper_half():
    assert elementwise("cvt.rn.bf16x2.f32", "u4", f32(1), f32(-2)) == 0x3F80C000


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", float8_e4m3fn), ("e5m2", float8_e5m2)])
def test_fp8_saturates_and_keeps_nan(name, dtype):
    values, largest = f32(1e6, -np.inf, np.nan, 1.5), float(finfo(dtype).max)
    packed = elementwise(f"cvt.rn.satfinite.{name}x2.f32", "u2", values[1::2], values[::2])
    assert_array_equal(packed.view(dtype).astype(float), [largest, -largest, np.nan, 1.5])
    every = np.arange(256, dtype="u1")
    widened = elementwise(f"cvt.rn.f16x2.{name}x2", "u4", every.view("u2")).view("f2")
    assert_array_equal(widened, every.view(dtype).astype("f2"))


def test_tf32_ties():
    tie = f32(1 + 2**-11)
    assert elementwise("cvt.rna.tf32.f32", "f4", tie) == 1 + 2**-10
    assert elementwise("cvt.rn.tf32.f32", "f4", tie) == 1


@pytest.mark.parametrize(
    ("name", "exact", "relative", "absolute"),
    [
        ("ex2", np.exp2, 2**-22, 0),
        ("lg2", np.log2, 0, 2**-22),
        ("sin", np.sin, 0, 2**-20.5),
        ("cos", np.cos, 0, 2**-20.5),
        ("tanh", np.tanh, 2**-11, 0),
        ("rcp", np.reciprocal, 2**-23, 0),
        ("sqrt", np.sqrt, 2**-23, 0),
        ("rsqrt", lambda x: x**-0.5, 2**-22.9, 0),
    ],
)
def test_perturbation_reaches_the_stated_error_and_no_further(name, exact, relative, absolute):
    x = np.linspace(0.51, 1.99, 4000, dtype="f4")
    expected, opcode = exact(x.astype(float)), f"{name}.approx.f32"
    assert_array_equal(elementwise(opcode, "f4", x), expected.astype("f4"))
    perturbed = elementwise(opcode, "f4", x, perturb_approx=True)
    error = (perturbed - expected) / (relative * np.abs(expected) + absolute)
    assert -1 <= error.min() < -0.8 and 0.8 < error.max() <= 1
    # As on hardware, the result is a function of the argument, not of the lane.
    assert_array_equal(elementwise(opcode, "f4", x[::-1], perturb_approx=True), perturbed[::-1])


def test_perturbation_leaves_special_values():
    result = elementwise(
        "ex2.approx.ftz.f32", "f4", f32(0, -np.inf, np.inf, -140), perturb_approx=True
    )
    assert_array_equal(result, [1, 0, np.inf, 0])


@pytest.mark.parametrize(
    ("rounding", "perturb", "expected"), [("", False, 0), ("", True, 2**-24), (".rn", True, 0)]
)
def test_perturbation_fuses_what_ptxas_may(rounding, perturb, expected):
    # (1 + 2^-12)² - (1 + 2^-11) is zero only if the square is rounded.
    body = f"mul.f32 %r2, 0f3F800800, 0f3F800800; sub{rounding}.f32 %r1, %r2, 0f3F801000;"
    assert_array_equal(per_thread(body, perturb_approx=perturb).view("f4"), expected)
