"""`cvt`: conversions between every pair of integer and float types."""

from collections.abc import Callable

import numpy as np

from cutlass_fuse.emulator.formats import (
    format_of,
    is_float,
    round_to_integer,
    saturate,
    sum_to_odd,
)
from cutlass_fuse.emulator.instructions.bits import interleave
from cutlass_fuse.emulator.instructions.decoding import Opcode, Operation, operation
from cutlass_fuse.emulator.instructions.floating import ROUNDINGS, operand_decoder, result_encoder
from cutlass_fuse.emulator.instructions.integer import clamp
from cutlass_fuse.emulator.values import TYPES, Array

_INTEGER_ROUNDINGS = tuple(f"{rounding}i" for rounding in ROUNDINGS)


@operation("cvt")
def convert(opcode: Opcode) -> Operation:
    if len(opcode.types) != 2:
        raise opcode.unsupported()
    result, source = opcode.types
    if is_float(result):
        return _to_float(opcode, result, source)
    saturates, dtype = opcode.flag("sat"), TYPES[result]
    if is_float(source):
        return Operation(_float_to_integer(opcode, result, source), result, (source,))
    if saturates:
        return Operation(lambda a: clamp(a, result), result, (source,))
    return Operation(lambda a: a.astype(dtype), result, (source,))


@operation("cvt.pack.sat")
def pack_saturated(opcode: Opcode) -> Operation:
    """The first source lands above the second, and a third fills what is left above both."""
    narrow = opcode.types[0]
    bits = 8 * TYPES[narrow].itemsize

    def function(a: Array, b: Array, rest: Array | int = 0) -> Array:
        pair = interleave([clamp(b, narrow), clamp(a, narrow)]).view(f"u{bits // 4}")
        return np.asarray(pair.astype(np.uint32) | rest << 2 * bits)

    return Operation(function, "b32", ("s32", "s32", "b32")[: len(opcode.types)])


def _to_float(opcode: Opcode, result: str, source: str) -> Operation:
    to_integer = opcode.choice(*_INTEGER_ROUNDINGS)
    rounding = opcode.choice(*ROUNDINGS, "rna") or "rn"
    flushes, saturates, rectifies = opcode.flag("ftz"), opcode.flag("sat"), opcode.flag("relu")
    # `.ftz` applies to f32 alone, on either side.
    encode = result_encoder(result, rounding, flushes and result == "f32", opcode.flag("satfinite"))
    if is_float(source):
        decode = operand_decoder(source, flushes and source == "f32")
    else:
        decode = _integer_decoder(opcode, result, source, rounding)

    def function(*operands: Array) -> Array:
        # Of two sources, the first lands in the upper half.
        values = decode(interleave(list(operands[::-1])))
        if to_integer:
            values = round_to_integer(values, to_integer[:2])
        if saturates:
            values = saturate(values)
        return encode(np.where(values <= 0, 0, values) if rectifies else values)

    joins = result.endswith("x2") and not source.endswith("x2")
    return Operation(function, result, (source,) * (2 if joins else 1))


def _integer_decoder(
    opcode: Opcode, result: str, source: str, rounding: str
) -> Callable[[Array], Array]:
    if TYPES[source].itemsize < 8 or (result, rounding) == ("f64", "rn"):
        return lambda a: a.astype(np.float64)
    if result == "f64":
        raise opcode.unsupported()
    return lambda a: sum_to_odd((a >> 32) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64))


def _float_to_integer(opcode: Opcode, result: str, source: str) -> Callable[[Array], Array]:
    rounding = opcode.require(*_INTEGER_ROUNDINGS)[:2]
    decode, dtype = operand_decoder(source, opcode.flag("ftz")), TYPES[result]
    limits = np.iinfo(dtype)
    # NaN gives zero, unless either type has 64 bits: then only the top bit is set.
    wide = format_of(source).name == "f64" or limits.bits == 64
    invalid = np.array(wide << limits.bits - 1, f"u{dtype.itemsize}").view(dtype)

    def function(a: Array) -> Array:
        values = round_to_integer(decode(a).astype(np.float64), rounding)
        integers = np.maximum(values, limits.min).astype(dtype)
        integers[values >= float(limits.max)] = limits.max
        integers[np.isnan(values)] = invalid
        return np.asarray(integers)

    return function
