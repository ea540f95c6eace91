"""The tensor cores' rounding, against cases worked by hand and against exact fractions."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cutlass_fuse as cf
from cutlass_fuse.emulator import tensor_cores
from cutlass_fuse.emulator.formats import FORMATS

AMPERE, HOPPER, BLACKWELL, RTX_BLACKWELL = 8, 9, 10, 12
DEPTH = {"tf32": 8, "bf16": 16, "f16": 16, "e4m3": 32, "e5m2": 32}
LARGEST = float(np.finfo(np.float32).max)


def multiply_add(a, b, c, types, major):
    with np.errstate(all="ignore"):
        if major == HOPPER:
            return tensor_cores.wgmma(a, b, c, types)
        return tensor_cores.mma_sync(a, b, c, types, major)


def dot(a, b, c, name, major):
    a, b = (np.pad(np.float32(x), (0, DEPTH[name] - len(x)))[None] for x in (a, b))
    return multiply_add(a, b, np.float32([[c]]), (name, name), major)[0, 0]


@pytest.mark.parametrize(
    ("a", "b", "c", "name", "major", "expected"),
    [
        # The sum is cut toward zero, whatever its sign.
        ([1.5], [2**-24], 1, "bf16", HOPPER, 1),
        ([-1.5], [2**-24], -1, "bf16", HOPPER, -1),
        # Hopper keeps two bits below f32's last, and Ampere one.
        ([1] * 4, [2**-25] * 4, 1, "bf16", HOPPER, 1 + 2**-23),
        ([1] * 8, [2**-26] * 8, 1, "bf16", HOPPER, 1),
        ([1] * 2, [2**-24] * 2, 1, "bf16", AMPERE, 1 + 2**-23),
        ([1] * 4, [2**-25] * 4, 1, "bf16", AMPERE, 1),
        # Ampere cuts the sum after every eight products.
        ([1, *[0] * 7, 1], [2**-24] * 9, 1, "bf16", AMPERE, 1),
        ([1, *[0] * 7, 1], [2**-24] * 9, 1, "bf16", HOPPER, 1 + 2**-23),
        # 1.5 * 1.5 counts as having the exponent 0, so 2^-25 is kept beside it.
        ([1.5, -1.5, 1], [1.5, 1.5, 2**-25], 0, "bf16", HOPPER, 2**-25),
        ([2, -2, 1], [1.125, 1.125, 2**-25], 0, "bf16", HOPPER, 0),
        # A product with zero has no say in the alignment. A subnormal f16 counts as 2^-14.
        ([0, 1], [2**100, 2**-30], 0, "bf16", HOPPER, 2**-30),
        ([2**-24], [1], 2**-39 + 2**-40, "f16", HOPPER, 2**-24 + 2**-39),
        # fp8 keeps 13 bits, of the accumulator too, but not on Blackwell.
        ([1, 2**-6], [1, 2**-7], 0, "e4m3", HOPPER, 1 + 2**-13),
        ([1, 2**-7], [1, 2**-7], 0, "e4m3", HOPPER, 1),
        ([], [], 1 + 2**-14, "e4m3", AMPERE, 1),
        ([1, 2**-7], [1, 2**-7], 0, "e4m3", RTX_BLACKWELL, 1 + 2**-14),
        ([1.5 * 2**-12], [2**-12], 1, "e5m2", RTX_BLACKWELL, 1),
        ([1.5 * 2**-12], [2**-12], 1, "e5m2", BLACKWELL, 1 + 2**-23),
        ([1.875] * 32, [1.875] * 32, 0, "e4m3", RTX_BLACKWELL, 112.5),
        # Subnormal sums, overflow and zeros.
        ([1.75 * 2**-75], [2**-74], 0, "bf16", HOPPER, 2**-149),
        ([], [], 2**-149, "bf16", HOPPER, 2**-149),
        ([2**100, -(2**100)], [2**100] * 2, 0, "bf16", HOPPER, 0),
        ([2**64], [-(2**64)], 0, "bf16", HOPPER, -np.inf),
        ([2**52], [2**51], LARGEST, "bf16", HOPPER, LARGEST),
        ([-0.0], [1], -0.0, "bf16", HOPPER, 0),
        ([np.inf, 1], [-1, 1], 1, "f16", AMPERE, -np.inf),
        ([1], [1], np.inf, "tf32", AMPERE, np.inf),
    ],
)
def test_worked_cases(a, b, c, name, major, expected):
    assert dot(a, b, c, name, major).tobytes() == np.float32(expected).tobytes()


@pytest.mark.parametrize("major", [AMPERE, HOPPER, BLACKWELL])
@pytest.mark.parametrize(
    ("a", "b", "c"),
    [([np.nan], [0], 0), ([np.inf], [0], 0), ([np.inf], [1], -np.inf), ([], [], np.nan)],
)
def test_invalid_sums_are_the_canonical_nan(a, b, c, major):
    assert dot(a, b, c, "e5m2", major).view(np.uint32) == 0x7FFFFFFF


def exact_dot(a, b, c, types, block, bits):
    def exponent(x, name):
        return max(math.frexp(x)[1] - 1, FORMATS[name].least_exponent)

    def cut(x, place):
        return math.trunc(x / Fraction(2) ** place) * Fraction(2) ** place

    pairs = list(zip(a.tolist(), b.tolist(), strict=True))
    c = Fraction(float(c))
    for first in range(0, len(pairs), block):
        factors = [(x, y) for x, y in pairs[first : first + block] if x and y]
        exponents = [exponent(x, types[0]) + exponent(y, types[1]) for x, y in factors]
        top = max([-133, *exponents, exponent(c, "f32") if c else -133])
        c = sum(cut(term, top - bits) for term in [c, *(Fraction(x * y) for x, y in factors)])
        c = cut(c, exponent(c, "f32") - min(bits, 23))
    return float(c)


@pytest.mark.parametrize(
    ("types", "major", "block", "bits", "scale"),
    [
        (("bf16", "bf16"), HOPPER, 16, 25, 1),
        (("bf16", "bf16"), HOPPER, 16, 25, 2**-72),
        (("bf16", "bf16"), AMPERE, 8, 24, 2**50),
        (("f16", "f16"), AMPERE, 8, 24, 2**-14),
        (("tf32", "tf32"), HOPPER, 8, 25, 1),
        (("tf32", "tf32"), AMPERE, 4, 24, 2**-35),
        (("e4m3", "e5m2"), HOPPER, 32, 13, 2**-4),
        (("e5m2", "e4m3"), AMPERE, 16, 13, 1),
        (("e4m3", "e4m3"), RTX_BLACKWELL, 32, 25, 1),
    ],
)
def test_random_sums_agree_with_exact_fractions(types, major, block, bits, scale):
    random = np.random.default_rng(0)

    def draw(name, shape, scale):
        values = random.normal(size=shape) * 2.0 ** random.integers(-5, 5, shape) * scale
        values *= random.random(shape) < 0.8
        return FORMATS[name].decode(FORMATS[name].encode(values))

    a, b = (draw(name, (8, DEPTH[name]), scale) for name in types)
    c = draw("f32", (8, 8), float(scale) ** 2)
    expected = [exact_dot(a[i], b[j], c[i, j], types, block, bits) for i, j in np.ndindex(8, 8)]
    assert_array_equal(multiply_add(a, b, c, types, major).ravel(), expected)


@pytest.mark.emulated
@pytest.mark.parametrize(("arch", "block", "bits"), [("sm_90a", 16, 25), ("sm_80", 8, 24)])
def test_compiled_kernels_round_so(arch, block, bits):
    random = np.random.default_rng(0)
    x, w = random.normal(size=(2, 16, 128)).astype(ml_dtypes.bfloat16)
    product = cf.fuse(lambda x, w: (x @ w.T).float())
    with cf.emulate(arch, tensor_core_rounding=True):
        result = product(x, w)
    with cf.emulate(arch):
        nearest = product(x, w)
    rows = [(a, b) for a in x.astype("f4") for b in w.astype("f4")]
    assert_array_equal(
        result.ravel(), [exact_dot(a, b, 0, ("bf16", "bf16"), block, bits) for a, b in rows]
    )
    assert (result != nearest).any()
