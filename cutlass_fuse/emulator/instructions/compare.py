"""Comparisons and selections."""

from collections.abc import Callable

import numpy as np

from cutlass_fuse.emulator.formats import format_of, is_float
from cutlass_fuse.emulator.instructions.decoding import (
    Instruction,
    Opcode,
    Operation,
    instruction,
    operation,
)
from cutlass_fuse.emulator.instructions.floating import operand_decoder
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.values import TYPES, Array

_Test = Callable[[Array, Array], Array]

_INTEGER_TESTS: dict[str, _Test] = {
    "eq": np.equal,
    "ne": np.not_equal,
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
}
# Those that end in "u" are true when an operand is NaN.
_FLOAT_TESTS: dict[str, _Test] = {
    **_INTEGER_TESTS,
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_JOINS: dict[str, _Test] = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


@instruction("setp")
def set_predicate(decoding: Instruction, opcode: Opcode) -> Step:
    test, join, type_name = _test(opcode), opcode.choice(*_JOINS), opcode.type
    target, left, right, *rest = decoding.operands
    if not join and "|" not in target:
        return decoding.apply(Operation(test, "pred", (type_name,) * 2))
    writers = [decoding.writer(text, "pred") for text in target.split("|")]
    a, b = decoding.reader(left, type_name), decoding.reader(right, type_name)
    other = decoding.reader(rest[0], "pred") if join else None

    def step(team: Team) -> None:
        result = test(a(team), b(team))
        pair = list(result.reshape(-1, 2).T.copy()) if "x2" in type_name else [result, ~result]
        if other:
            pair = [_JOINS[join](half, other(team)) for half in pair]
        for write, half in zip(writers, pair, strict=False):
            write(team, half)

    return step


@operation("set")
def set_value(opcode: Opcode) -> Operation:
    """True is 1.0 in a float result, and all ones in an integer."""
    test, join, (result, source) = _test(opcode), opcode.choice(*_JOINS), opcode.types

    def function(a: Array, b: Array, other: Array | None = None) -> Array:
        truth = test(a, b)
        halves = len(truth) // len(a)
        if other is not None:
            truth = _JOINS[join](truth, other.repeat(halves))
        if is_float(result):
            return format_of(result).encode(truth.astype(np.float32)).view(TYPES[result])
        return (-truth.astype(f"i{TYPES[result].itemsize // halves}")).view(TYPES[result])

    return Operation(function, result, (source, source, "pred")[: 3 if join else 2])


@operation("selp")
def select(opcode: Opcode) -> Operation:
    return Operation(_choose, opcode.type, (opcode.type, opcode.type, "pred"))


def _choose(a: Array, b: Array, first: Array) -> Array:
    return np.where(first, a, b)


@operation("slct")
def select_by_sign(opcode: Opcode) -> Operation:
    result, selector = opcode.types
    return Operation(lambda a, b, c: _choose(a, b, c >= 0), result, (result, result, selector))


@operation("testp")
def test_class(opcode: Opcode) -> Operation:
    least = 2.0 ** format_of(opcode.type).least_exponent
    tests: dict[str, Callable[[Array], Array]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        # The ISA counts zeros as normal.
        "normal": lambda a: np.isfinite(a) & ((np.abs(a) >= least) | (a == 0)),
        "subnormal": lambda a: (np.abs(a) < least) & (a != 0),
    }
    return Operation(tests[opcode.require(*tests)], "pred", (opcode.type,))


def _test(opcode: Opcode) -> _Test:
    if not is_float(opcode.type):
        return _INTEGER_TESTS[opcode.require(*_INTEGER_TESTS)]
    test, flushes = _FLOAT_TESTS[opcode.require(*_FLOAT_TESTS)], opcode.flag("ftz")
    if opcode.type in ("f32", "f64") and not flushes:
        return test
    decode = operand_decoder(opcode.type, flushes)
    return lambda a, b: test(decode(a), decode(b))
