"""Puts a code object together again after its instructions have been replaced.

The formats are described in CPython's `InternalDocs/code_objects.md` and `exception_handling.md`.
"""

import dis
import opcode
from collections.abc import Sequence
from types import CodeType
from typing import Any

Op = tuple[str, int]  # an opcode's name, and its argument

# Every jump has an argument of this many bytes, so that no offset depends on another.
_JUMP_BYTES = 3
_MAX_SPAN = 8  # code units in one entry of the location table


def assemble(
    code: CodeType, replacements: Sequence[tuple[dis.Instruction, list[Op]]], **fields: Any
) -> CodeType:
    """`code` with other ops for each instruction, which keep its location, handler and target."""
    starts, size = {}, 0  # by old offset: the new one, in code units
    for old, ops in replacements:
        starts[old.offset] = size
        size += sum(len(_encoded(*op)) for op in ops) // 2
    starts[len(code.co_code)] = size

    body, locations, line = bytearray(), bytearray(), code.co_firstlineno
    for old, ops in replacements:
        for name, argument in ops:
            if dis.opmap[name] in dis.hasjrel:
                end = (len(body) + len(_encoded(name, 0))) // 2
                argument = abs(starts[old.argval] - end)
            body += _encoded(name, argument)
        where = old.positions or dis.Positions()
        for units in range(len(body) // 2 - starts[old.offset], 0, -_MAX_SPAN):
            locations += _location(where, line, min(units, _MAX_SPAN))
            line = line if where.lineno is None else where.lineno

    handlers = bytearray()
    for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
        start, end = starts[entry.start], starts[entry.end]
        handlers += _handler(
            start, end - start, starts[entry.target], entry.depth * 2 + entry.lasti
        )
    return code.replace(
        co_code=bytes(body),
        co_linetable=bytes(locations),
        co_exceptiontable=bytes(handlers),
        **fields,
    )


def _encoded(name: str, argument: int) -> bytes:
    number = dis.opmap[name]
    width = _JUMP_BYTES if number in dis.hasjrel else (argument.bit_length() + 7) // 8 or 1
    *high, low = argument.to_bytes(width)
    caches = vars(opcode)["_inline_cache_entries"]  # a list before Python 3.13
    count = caches[number] if isinstance(caches, list) else caches.get(name, 0)
    prefixes = [byte for part in high for byte in (dis.EXTENDED_ARG, part)]
    return bytes([*prefixes, number, low]) + bytes(2 * count)


def _digits(number: int) -> list[int]:
    """In base 64, the lowest first."""
    return [number >> shift & 63 for shift in range(0, number.bit_length() or 1, 6)]


def _varint(digits: list[int]) -> bytes:
    """Bit 6 of a byte says that another follows."""
    return bytes([*(digit | 64 for digit in digits[:-1]), digits[-1]])


def _location(where: dis.Positions, previous_line: int, units: int) -> bytes:
    """An entry in the long form (14), or for code with no location (15)."""
    if where.lineno is None:
        return bytes([128 | 15 << 3 | units - 1])
    step = where.lineno - previous_line
    columns = [0 if x is None else x + 1 for x in (where.col_offset, where.end_col_offset)]
    numbers = [abs(step) * 2 + (step < 0), (where.end_lineno or where.lineno) - where.lineno]
    fields = b"".join(_varint(_digits(number)) for number in numbers + columns)
    return bytes([128 | 14 << 3 | units - 1]) + fields


def _handler(*numbers: int) -> bytes:
    fields = b"".join(_varint(_digits(number)[::-1]) for number in numbers)
    return bytes([128 | fields[0]]) + fields[1:]
