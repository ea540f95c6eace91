"""Integer arithmetic. It wraps, as NumPy's does."""

import functools
from collections.abc import Callable

import numpy as np

from cutlass_fuse.emulator.instructions.decoding import (
    Instruction,
    Opcode,
    Operation,
    instruction,
    operation,
)
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.values import TYPES, UNSIGNED, Array, register

_CARRY = register("pred")
_Binary = Callable[[Array, Array], Array]


@operation("add", "sub", floats=False)
def add(opcode: Opcode) -> Operation:
    exact = np.add if opcode.name == "add" else np.subtract
    if opcode.flag("sat"):
        return Operation(lambda a, b: clamp(exact(a, b, dtype="i8"), "s32"), "s32", ("s32", "s32"))
    return Operation(exact, opcode.type, (opcode.type,) * 2)


@operation("min", "max", floats=False)
def extreme(opcode: Opcode) -> Operation:
    function = np.minimum if opcode.name == "min" else np.maximum
    if opcode.flag("relu"):
        return Operation(lambda a, b: np.maximum(function(a, b), 0), "s32", ("s32", "s32"))
    return Operation(function, opcode.type, (opcode.type,) * 2)


@operation("neg", "abs", floats=False)
def sign(opcode: Opcode) -> Operation:
    return Operation(np.negative if opcode.name == "neg" else np.abs, opcode.type, (opcode.type,))


@operation("mul", "mad", floats=False)
def multiply(opcode: Opcode) -> Operation:
    product, result = _product(opcode)
    if opcode.name == "mul":
        return Operation(product, result, (opcode.type,) * 2)
    return Operation(lambda a, b, c: product(a, b) + c, result, (opcode.type, opcode.type, result))


@operation("mul24.lo", "mad24.lo")
def multiply_24_bits(opcode: Opcode) -> Operation:
    def function(a: Array, b: Array, c: Array | int = 0) -> Array:
        return np.asarray((a << 8 >> 8) * (b << 8 >> 8) + c)

    return Operation(function, opcode.type, (opcode.type,) * (2 if "mul" in opcode.name else 3))


@operation("div", "rem", floats=False)
def divide(opcode: Opcode) -> Operation:
    """Both truncate. Dividing by zero does not trap; it gives all ones."""
    wants_quotient = opcode.name == "div"

    def function(a: Array, b: Array) -> Array:
        remainder = np.fmod(a, b)
        result = (a - remainder) // b if wants_quotient else remainder
        return np.where(b == 0, ~b, result)

    return Operation(function, opcode.type, (opcode.type,) * 2)


@operation("sad")
def add_absolute_difference(opcode: Opcode) -> Operation:
    return Operation(
        lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, opcode.type, (opcode.type,) * 3
    )


@instruction("add.cc", "sub.cc", "mad.lo.cc", "mad.hi.cc", "addc", "subc", "madc")
def with_carry(decoding: Instruction, opcode: Opcode) -> Step:
    kind, takes_carry = opcode.name[:3], opcode.name[3] == "c"
    gives_carry = opcode.flag("cc") or not takes_carry
    opcode.modifiers += opcode.name.split(".")[1:-1]
    product = _product(opcode)[0] if kind == "mad" else None
    bits = UNSIGNED[TYPES[opcode.type].itemsize]
    write = decoding.writer(decoding.operands[0], opcode.type)
    readers = [decoding.reader(text, opcode.type) for text in decoding.operands[1:]]

    def step(team: Team) -> None:
        *factors, last = [read(team) for read in readers]
        a, b = (product(*factors) if product else factors[0]).view(bits), last.view(bits)
        carry = team.registers[_CARRY] & takes_carry
        if kind == "sub":
            result, carry = a - b - carry, (a < b) | ((a == b) & carry)
        else:
            result = a + b + carry
            carry = (result < a) | ((result == a) & carry)
        write(team, result)
        if gives_carry:
            team.write(_CARRY, carry)

    return step


def clamp(values: Array, type_name: str) -> Array:
    """Integers of any type, saturated to another."""
    source, target = np.iinfo(values.dtype), np.iinfo(TYPES[type_name])
    low, high = max(source.min, target.min), min(source.max, target.max)
    return np.asarray(np.minimum(np.maximum(values, low), high).astype(TYPES[type_name]))


def _product(opcode: Opcode) -> tuple[_Binary, str]:
    part, dtype = opcode.require("lo", "hi", "wide"), TYPES[opcode.type]
    width = 8 * dtype.itemsize
    if part == "lo":
        return np.multiply, opcode.type
    if width == 64:
        return _high_product, opcode.type
    wide_type = f"{opcode.type[0]}{2 * width}"
    wide = functools.partial(np.multiply, dtype=TYPES[wide_type])
    if part == "wide":
        return wide, wide_type
    return lambda a, b: (wide(a, b) >> width).astype(dtype), opcode.type


def _high_product(a: Array, b: Array) -> Array:
    """The upper 64 bits, from 32-bit halves. Arithmetic shifts make it right for signed values."""
    a_low, b_low, a_high, b_high = a & 0xFFFFFFFF, b & 0xFFFFFFFF, a >> 32, b >> 32
    first = a_high * b_low + ((a_low * b_low).view(np.uint64) >> 32).view(a.dtype)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    return np.asarray(a_high * b_high + (first >> 32) + (second >> 32))
