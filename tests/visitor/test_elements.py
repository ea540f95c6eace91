"""Conversions, constants and parameters, in small kernels with no GEMM."""

import ml_dtypes
import numpy as np
import pytest

from cutlass_fuse.compiler import build_kernel
from cutlass_fuse.dtypes import DType
from cutlass_fuse.emitters.code import held_type
from cutlass_fuse.emitters.expressions import literal
from cutlass_fuse.emitters.operands import Operands
from cutlass_fuse.launch import Buffer, Launch
from support.devices import open_device
from support.epilogues import run_kernel

THREADS = 256


def run(device, operands, arrays, statement):
    """Runs `statement` once for each `i`. The arrays are `a`, `b`, ... there, and are read back."""
    memory = {}
    lines = [f"const int i = blockIdx.x * {THREADS} + threadIdx.x;"]
    lines += [f"if (i >= {operands.number('count', len(arrays[0][1]))}) return;"]
    for name, (dtype, values) in zip("abc", arrays, strict=False):
        values = np.ascontiguousarray(values, dtype.numpy)
        buffer = Buffer(name, dtype, "input", len(memory), 16, values.nbytes)
        memory[buffer] = values
        lines.append(f"auto* {name} = {operands.pointer(buffer, writes=True)};")
    struct, block = operands.finish()
    body = "\n".join(["using namespace cutfuse;", *lines, statement])
    source = f'#include "elements.cuh"\n{struct}extern "C" __global__ void k(Operands p) {{{body}}}'
    grid = (-(-len(arrays[0][1]) // THREADS), 1, 1)
    launch = Launch(grid, THREADS, (1, 1, 1), 0, (block,))
    return list(
        run_kernel(device, build_kernel(source, device.target.arch), launch, memory).values()
    )


def assert_same(result, expected):
    """Equal, signs of zero included; NaN's payload is free."""
    with np.errstate(invalid="ignore"):
        result, expected = result.astype(np.float32), expected.astype(np.float32)
    np.testing.assert_array_equal(result, expected)
    assert (np.signbit(result) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("dtype", [DType.e4m3, DType.e5m2, DType.f16, DType.bf16], ids=str)
def test_every_narrow_float_and_every_tie(arch, dtype):
    codes = np.arange(256**dtype.itemsize, dtype=f"u{dtype.itemsize}").view(dtype.numpy)
    with np.errstate(all="ignore"):
        numbers = np.sort(codes.astype(np.float32))
        ties = numbers[1:] / 2 + numbers[:-1] / 2
        beside = [np.nextafter(ties, np.float32(way)) for way in (np.inf, -np.inf)]
        values = np.concatenate([numbers, ties, *beside, np.float32([1e38, -7e4, np.inf, 1e-45])])
        largest = float(ml_dtypes.finfo(dtype.numpy).max) if dtype.itemsize == 1 else np.inf
        expected = np.clip(values, -largest, largest).astype(dtype.numpy)
    with open_device(arch) as device:
        arrays = [(dtype, codes), (DType.f32, np.zeros(codes.size))]
        _, widened = run(device, Operands(), arrays, "b[i] = load_element(a + i);")
        arrays = [(DType.f32, values), (dtype, np.zeros(values.size))]
        statement = f"store_element(b + i, a[i]); a[i] = round_to<{dtype}>(a[i]);"
        rounded, stored = run(device, Operands(), arrays, statement)
    assert_same(widened, codes)
    assert_same(stored, expected)
    assert_same(rounded, expected)


@pytest.mark.parametrize("divisor", [2, 3, 7, 64, 641, 50257, 2**30 + 1, 2**31 - 1])
def test_division_by_a_parameter_is_exact(device, divisor):
    multiples = np.random.default_rng(divisor).integers(0, 2**31 // divisor + 1, 300) * divisor
    last = (2**31 - 1) // divisor * divisor
    numbers = np.clip([*multiples, *(multiples - 1), last - 1, last, 2**31 - 1], 0, 2**31 - 1)
    operands = Operands()
    field = operands.divisor("divisor", divisor)
    statement = f"b[i] = {field}.remainder(a[i]); a[i] = {field}.quotient(a[i]);"
    results = run(device, operands, [(DType.i32, numbers)] * 2, statement)
    np.testing.assert_array_equal(results, divmod(numbers, divisor))


@pytest.mark.parametrize(
    ("dtype", "values"),
    [
        (DType.f32, [0.1, -0.0, 1e-45, 3e38, 1e39, -np.inf, np.nan, 16777217]),
        (DType.i64, [-(2**63), 2**63 - 1, -1]),
        (DType.i32, [-(2**31), 5]),
        (DType.i8, [-128, 127]),
        (DType.bool, [True, False]),
    ],
    ids=lambda each: str(each) if isinstance(each, DType) else "",
)
def test_literals_have_their_value_and_type(device, dtype, values):
    texts = ", ".join(literal(value, dtype) for value in values)
    statement = f"const {held_type(dtype)} values[] = {{{texts}}}; a[i] = values[i];"
    (result,) = run(device, Operands(), [(dtype, np.zeros(len(values)))], statement)
    with np.errstate(over="ignore"):
        expected = np.array(values, dtype.numpy)
    np.testing.assert_array_equal(result, expected)
    assert_same(result, expected)
