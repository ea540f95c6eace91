"""Floating-point arithmetic with one rounding, in every format and direction."""

import ctypes
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from cutlass_fuse.emulator.formats import format_of, saturate, sum_to_odd
from cutlass_fuse.emulator.instructions.decoding import Opcode, Operation, operation
from cutlass_fuse.emulator.values import TYPES, Array

ROUNDINGS = ("rn", "rz", "rm", "rp")

_Function = Callable[..., Array]


def operand_decoder(type_name: str, flushes: bool) -> Callable[[Array], Array]:
    """From registers to f32 or f64 values; a packed register gives two."""
    format = format_of(type_name)
    held = TYPES[format.name]
    if flushes:
        return lambda array: format.flush(format.decode(array.view(held)))
    return lambda array: format.decode(array.view(held))


def result_encoder(
    type_name: str, rounding: str, flushes: bool, finite: bool = False
) -> Callable[[Array], Array]:
    format, dtype = format_of(type_name), TYPES[type_name]

    def encode(values: Array) -> Array:
        held = format.encode(values, rounding, finite)
        return (format.encode(format.flush(format.decode(held))) if flushes else held).view(dtype)

    return encode


def _fused_f32(a: Array, b: Array, c: Array) -> Array:
    product, addend = a.astype(np.float64), c.astype(np.float64)
    product *= b.astype(np.float64)
    total = product + addend
    # Rounding twice goes wrong only from a tie, and a tie in f32 ends in 28 zero bits in f64.
    if np.count_nonzero(total.view(np.uint64) << np.uint64(36)) != len(total):
        total = sum_to_odd(product, addend)
    return total.astype(np.float32)


@functools.cache
def _libm_fma() -> np.ufunc:
    function = ctypes.CDLL("libm.so.6").fma
    function.restype, function.argtypes = ctypes.c_double, [ctypes.c_double] * 3
    return np.frompyfunc(function, 3, 1)


# Rounded to nearest in the operands' own type. On fractions, all but the last two are exact.
_NEAREST: dict[str, _Function] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "rcp": lambda a: 1 / a,
    "sqrt": np.sqrt,
    "fma": lambda a, b, c: _libm_fma()(a, b, c).astype(np.float64),
}
_SOURCE_COUNTS = {"rcp": 1, "sqrt": 1, "fma": 3}


@operation("add", "sub", "mul", "fma", "mad", "div", "rcp", "sqrt", floats=True)
def arithmetic(opcode: Opcode) -> Operation:
    name, type_name = opcode.name.replace("mad", "fma"), opcode.type
    rounding, flushes = opcode.choice(*ROUNDINGS) or "rn", opcode.flag("ftz")
    clamp = opcode.choice("sat", "relu")
    sources = (type_name,) * _SOURCE_COUNTS.get(name, 2)
    if len(opcode.types) > 1:
        raise opcode.unsupported()
    if type_name == "f64":
        exact = _NEAREST[name] if rounding == "rn" else _directed_f64(name, rounding)
        return Operation(exact, type_name, sources)
    if type_name == "f32" and rounding == "rn" and not (flushes or clamp):
        return Operation(_fused_f32 if name == "fma" else _NEAREST[name], type_name, sources)
    decode = operand_decoder(type_name, flushes)
    encode, wide = result_encoder(type_name, rounding, flushes), _in_f64(name, rounding)

    def function(*operands: Array) -> Array:
        result = wide(*[decode(operand).astype(np.float64) for operand in operands])
        if clamp:
            result = saturate(result) if clamp == "sat" else np.maximum(result, 0)
        return encode(result)

    return Operation(function, type_name, sources)


def _in_f64(name: str, rounding: str) -> _Function:
    """An f64 result that rounds to a narrower format just as the exact result does."""

    def add(a: Array, b: Array) -> Array:
        # When rounding down, a sum that cancels is -0.
        return -sum_to_odd(-a, -b) if rounding == "rm" else sum_to_odd(a, b)

    sums: dict[str, _Function] = {
        "add": add,
        "sub": lambda a, b: add(a, -b),
        "fma": lambda a, b, c: add(a * b, c),
    }
    return sums.get(name, _NEAREST[name])


def _directed_f64(name: str, rounding: str) -> _Function:
    """Rare, so done lane by lane: the nearest value moves one step if it is on the wrong side."""

    def excess(nearest: Fraction, *operands: Fraction) -> Fraction:
        if name == "sqrt":
            return nearest * nearest - operands[0]
        if name == "fma":
            return nearest - operands[0] * operands[1] - operands[2]
        exact: Callable[..., Any] = _NEAREST[name]
        return nearest - Fraction(exact(*operands))

    def correct(nearest: float, *operands: float) -> float:
        if not all(map(math.isfinite, operands)) or math.isnan(nearest):
            return nearest
        if name in ("div", "rcp") and not operands[-1]:
            return nearest
        exact = map(Fraction, operands)
        error = nearest if math.isinf(nearest) else excess(Fraction(nearest), *exact)
        down = rounding == "rm" or (rounding == "rz" and math.copysign(1, nearest) > 0)
        wrong_side = error > 0 if down else error < 0
        return math.nextafter(nearest, -math.inf if down else math.inf) if wrong_side else nearest

    def function(*operands: Array) -> Array:
        columns = [array.tolist() for array in (_NEAREST[name](*operands), *operands)]
        return np.array(list(map(correct, *columns)))

    return function


@operation("neg", "abs", floats=True)
def sign(opcode: Opcode) -> Operation:
    return _exact(opcode, np.negative if opcode.name == "neg" else np.abs, 1)


@operation("copysign")
def copy_sign(opcode: Opcode) -> Operation:
    """The sign comes first."""
    return _exact(opcode, lambda a, b: np.copysign(b, a), 2)


@operation("min", "max", floats=True)
def extreme(opcode: Opcode) -> Operation:
    """NaN is dropped unless `.NaN` is given, and -0 is less than +0."""
    greatest, keeps_nan = opcode.name == "max", opcode.flag("NaN")
    choose = [[np.fmin, np.minimum], [np.fmax, np.maximum]][greatest][keeps_nan]
    join_signs = np.bitwise_and if greatest else np.bitwise_or

    def pair(a: Array, b: Array) -> Array:
        result: Array = choose(a, b)
        if np.count_nonzero(equal := a == b):
            bits = f"u{a.itemsize}"
            return np.where(equal, join_signs(a.view(bits), b.view(bits)).view(a.dtype), result)
        return result

    return _exact(opcode, pair, 2)


def _exact(opcode: Opcode, function: _Function, count: int) -> Operation:
    type_name, flushes = opcode.type, opcode.flag("ftz")
    if type_name in ("f32", "f64") and not flushes:
        return Operation(function, type_name, (type_name,) * count)
    decode, encode = operand_decoder(type_name, flushes), result_encoder(type_name, "rn", False)
    return Operation(
        lambda *operands: encode(function(*map(decode, operands))), type_name, (type_name,) * count
    )
