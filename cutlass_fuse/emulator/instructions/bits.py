"""Moves, logic, shifts and bit fields."""

import functools

import numpy as np

from cutlass_fuse.emulator import syntax
from cutlass_fuse.emulator.instructions.decoding import (
    Instruction,
    Opcode,
    Operation,
    instruction,
    operation,
)
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.values import TYPES, UNSIGNED, Array, Value

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


@instruction("mov")
def move(decoding: Instruction, opcode: Opcode) -> Step:
    (target, source), type_name = decoding.operands, opcode.type
    size = TYPES[type_name].itemsize
    if target[0] == "{" or source[0] == "{":
        return _pack_or_unpack(decoding, size)
    result = decoding.value(target)
    if "+" in source:
        address = decoding.pointer(source)
        return lambda team: team.write(result, address(team).astype(UNSIGNED[size]))
    value = decoding.value(source, type_name)
    if value.size == size:
        return functools.partial(_share, result, value)
    read = decoding.reader(source, type_name)
    return lambda team: team.write(result, read(team))


def _share(target: Value, source: Value, team: Team) -> None:
    """The very same array, so that a `wgmma` in flight still reaches the copy."""
    team.write(target, team.registers[source])


def _pack_or_unpack(decoding: Instruction, size: int) -> Step:
    target, source = decoding.operands
    count = len(syntax.elements(target if target[0] == "{" else source))
    whole, part = f"b{8 * size}", f"b{8 * size // count}"
    if target[0] == "{":
        read, writers = decoding.reader(source, whole), decoding.writers(target, part)

        def unpack(team: Team) -> None:
            parts = read(team).view(TYPES[part])
            for index, write in enumerate(writers):
                write(team, parts[index::count].copy())

        return unpack
    readers, write = decoding.readers(source, part), decoding.writer(target, whole)
    return lambda team: write(team, interleave([read(team) for read in readers]).view(TYPES[whole]))


def interleave(parts: list[Array]) -> Array:
    """Each lane's parts side by side, the first at the lowest address."""
    if len(parts) == 1:
        return parts[0]
    joined = np.empty(len(parts) * len(parts[0]), parts[0].dtype)
    for index, part in enumerate(parts):
        joined[index :: len(parts)] = part
    return joined


@operation("and", "or", "xor")
def logic(opcode: Opcode) -> Operation:
    return Operation(_LOGIC[opcode.name], opcode.type, (opcode.type,) * 2)


@operation("not", "cnot")
def invert(opcode: Opcode) -> Operation:
    if opcode.name == "not":
        return Operation(np.invert, opcode.type, (opcode.type,))
    return Operation(lambda a: (a == 0).astype(a.dtype), opcode.type, (opcode.type,))


@operation("lop3")
def look_up_logic(opcode: Opcode) -> Operation:
    def function(a: Array, b: Array, c: Array, table: Array) -> Array:
        terms = [
            (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
            for row in range(8)
            if table.item(0) >> row & 1
        ]
        return functools.reduce(np.bitwise_or, terms, np.zeros_like(a))

    return Operation(function, "b32", ("b32",) * 4)


@operation("shl", "shr")
def shift(opcode: Opcode) -> Operation:
    """Shifting by the width or more empties the register, in PTX as in NumPy."""
    function = np.left_shift if opcode.name == "shl" else np.right_shift
    dtype = TYPES[opcode.type]
    if dtype.itemsize == 4:
        return Operation(function, opcode.type, (opcode.type,) * 2)
    return Operation(
        lambda a, count: function(a, np.minimum(count, 64).astype(dtype)),
        opcode.type,
        (opcode.type, "u32"),
    )


@operation("shf")
def funnel_shift(opcode: Opcode) -> Operation:
    left, wraps = opcode.require("l", "r") == "l", opcode.require("wrap", "clamp") == "wrap"

    def function(low: Array, high: Array, count: Array) -> Array:
        count = count & 31 if wraps else np.minimum(count, 32)
        count = 32 - count if left else count
        return np.asarray(low >> count | high << 32 - count)

    return Operation(function, "b32", ("b32",) * 3)


@operation("prmt")
def permute_bytes(opcode: Opcode) -> Operation:
    def function(a: Array, b: Array, selector: Array) -> Array:
        nibbles = selector[:, None] >> np.arange(0, 16, 4, dtype=np.uint32)
        chosen = (interleave([a, b]).view(np.uint64)[:, None] >> (nibbles & 7) * 8).astype(np.int8)
        return np.where(nibbles & 8, chosen >> 7, chosen).view(np.uint32).reshape(-1)

    return Operation(function, "b32", ("b32",) * 3)


@operation("bfe")
def extract_field(opcode: Opcode) -> Operation:
    width = 8 * TYPES[opcode.type].itemsize

    def function(a: Array, start: Array, length: Array) -> Array:
        start, length = (start & 0xFF).astype(a.dtype), (length & 0xFF).astype(a.dtype)
        spare = width - np.minimum(length, width)
        return np.asarray(a >> start << spare >> spare)

    return Operation(function, opcode.type, (opcode.type, "u32", "u32"))


@operation("bfi")
def insert_field(opcode: Opcode) -> Operation:
    def function(field: Array, base: Array, start: Array, length: Array) -> Array:
        start = start & 0xFF
        mask = ((np.ones_like(base) << (length & 0xFF)) - 1) << start
        return np.asarray(base & ~mask | field << start & mask)

    return Operation(function, opcode.type, (opcode.type, opcode.type, "u32", "u32"))


@operation("popc")
def count_ones(opcode: Opcode) -> Operation:
    return Operation(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", (opcode.type,))


@operation("clz")
def count_leading_zeros(opcode: Opcode) -> Operation:
    return Operation(lambda a: 8 * a.itemsize - _bit_length(a), "u32", (opcode.type,))


@operation("bfind")
def find_leading_bit(opcode: Opcode) -> Operation:
    as_shift = opcode.flag("shiftamt")

    def function(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(as_shift & (length > 0), 8 * a.itemsize - length, length - 1)

    return Operation(function, "u32", (opcode.type,))


@operation("brev")
def reverse_bits(opcode: Opcode) -> Operation:
    return Operation(
        lambda a: _REVERSED_BYTES[a.byteswap().view(np.uint8)].view(a.dtype),
        opcode.type,
        (opcode.type,),
    )


def _bit_length(a: Array) -> Array:
    for distance in (1, 2, 4, 8, 16, 32):
        a = a | a >> distance
    return np.asarray(np.bitwise_count(a), np.uint32)
