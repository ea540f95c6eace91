"""Integer instructions against Python's own integers."""

import numpy as np
import pytest

from support.ptx import elementwise, run

TYPES = {"u16": "u2", "s16": "i2", "u32": "u4", "s32": "i4", "u64": "u8", "s64": "i8"}


def samples(dtype, seed):
    limits, random = np.iinfo(dtype), np.random.default_rng(seed)
    values = random.integers(limits.min, limits.max, 300, dtype, endpoint=True)
    values >>= random.integers(0, limits.bits, 300).astype(dtype)
    values[:100] = random.choice(
        np.array([0, 1, limits.min, limits.max, limits.max - 1], dtype), 100
    )
    return values


def check(opcode, dtype, reference, *sources):
    bits = 8 * np.dtype(dtype).itemsize
    expected = [
        reference(*row) % (1 << bits) for row in zip(*[s.tolist() for s in sources], strict=True)
    ]
    assert elementwise(opcode, f"u{bits // 8}", *sources).tolist() == expected


def quotient(a, b):
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


BINARY = {
    "add": lambda a, b, bits: a + b,
    "sub": lambda a, b, bits: a - b,
    "mul.lo": lambda a, b, bits: a * b,
    "mul.hi": lambda a, b, bits: a * b >> bits,
    "min": lambda a, b, bits: min(a, b),
    "max": lambda a, b, bits: max(a, b),
    "div": lambda a, b, bits: quotient(a, b) if b else -1,
    "rem": lambda a, b, bits: a - quotient(a, b) * b if b else -1,
}


@pytest.mark.parametrize("name", TYPES)
def test_arithmetic(name):
    dtype, bits = TYPES[name], int(name[1:])
    a, b = samples(dtype, 0), samples(dtype, 1)
    for opcode, reference in BINARY.items():
        check(f"{opcode}.{name}", dtype, lambda x, y, f=reference: f(x, y, bits), a, b)
    if bits < 64:
        wide = f"{dtype[0]}{bits // 4}"
        check(f"mad.wide.{name}", wide, lambda x, y, z: x * y + z, a, b, samples(wide, 2))


@pytest.mark.parametrize("name", TYPES)
def test_shifts_past_the_width_empty_the_register(name):
    a, counts = samples(TYPES[name], 0), np.arange(300, dtype="u4") % 70
    counts[::7] = 0xFFFFFFFF
    check(f"shr.{name}", a.dtype, lambda x, n: x >> min(n, 64), a, counts)
    check(f"shl.b{name[1:]}", a.dtype, lambda x, n: x << min(n, 64), a, counts)


def test_funnel_shifts():
    a, b, counts = samples("u4", 0), samples("u4", 1), np.arange(300, dtype="u4") % 40
    check("shf.l.wrap.b32", "u4", lambda x, y, n: (y << 32 | x) << n % 32 >> 32, a, b, counts)
    check("shf.r.clamp.b32", "u4", lambda x, y, n: (y << 32 | x) >> min(n, 32), a, b, counts)


def test_bit_counts():
    for bits in (32, 64):
        a = samples(f"u{bits // 8}", 0)
        check(f"popc.b{bits}", "u4", int.bit_count, a)
        check(f"clz.b{bits}", "u4", lambda x, n=bits: n - x.bit_length(), a)
        check(f"bfind.u{bits}", "u4", lambda x: x.bit_length() - 1, a)
        check(f"brev.b{bits}", a.dtype, lambda x, n=bits: int(f"{x:0{n}b}"[::-1], 2), a)


def test_bit_fields():
    start, length = np.random.default_rng(0).integers(0, 40, (2, 300), "u4")

    def signed_field(x, start, length):
        field = x >> start & (1 << length) - 1
        return field - (field >> length - 1 << length) if length else 0

    def inserted(field, base, start, length):
        mask = (1 << length) - 1 << start
        return base & ~mask | field << start & mask

    check("bfe.u32", "u4", lambda x, s, n: x >> s & (1 << n) - 1, samples("u4", 0), start, length)
    check("bfe.s32", "u4", signed_field, samples("i4", 0), start, length)
    check("bfi.b32", "u4", inserted, samples("u4", 0), samples("u4", 1), start, length)


def test_byte_permutation():
    def permuted(a, b, selector):
        result = 0
        for position in range(4):
            nibble = selector >> 4 * position
            byte = (b << 32 | a) >> 8 * (nibble & 7) & 0xFF
            result |= (0xFF * (byte >> 7) if nibble & 8 else byte) << 8 * position
        return result

    check("prmt.b32", "u4", permuted, *(samples("u4", seed) for seed in range(3)))


def test_three_input_logic():
    a, b, c = (samples("u4", seed) for seed in range(3))
    table = (0xF0 & ~0xCC) ^ 0xAA
    np.testing.assert_array_equal(elementwise("lop3.b32", "u4", a, b, c, str(table)), a & ~b ^ c)


def test_conversions_extend_truncate_and_saturate():
    a = samples("i4", 0)
    check("cvt.u64.s32", "u8", lambda x: x, a)
    check("cvt.s32.s8", "u4", lambda x: (x + 128) % 256 - 128, a)
    check("cvt.sat.s8.s32", "u2", lambda x: min(max(x, -128), 127), a)
    check("cvt.sat.u32.s32", "u4", lambda x: max(x, 0), a)
    check(
        "cvt.pack.sat.u8.s32.b32", "u4",
        lambda x, y, z: min(max(x, 0), 255) << 8 | min(max(y, 0), 255) | z << 16,
        a, samples("i4", 1), samples("u4", 2),
    )  # fmt: skip


@pytest.mark.parametrize(
    ("low", "high", "reference"), [("add.cc", "addc", np.add), ("sub.cc", "subc", np.subtract)]
)
def test_carry_chains(low, high, reference):
    a, b = samples("u8", 0), samples("u8", 1)
    expected = reference(a, b)
    body = f"""
        mad.wide.u32 %a0, %i, 8, %a0; mad.wide.u32 %a1, %i, 8, %a1;
        ld.v2.u32 {{%r0, %r1}}, [%a0]; ld.u64 %d0, [%a1]; mov.b64 {{%r2, %r3}}, %d0;
        {low}.u32 %r0, %r0, %r2; {high}.u32 %r1, %r1, %r3;
        mov.b64 %d0, {{%r0, %r1}}; st.u64 [%a0], %d0;"""
    run(body, a, b, threads=300)
    np.testing.assert_array_equal(a, expected)
