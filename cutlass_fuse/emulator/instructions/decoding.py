"""What the instruction modules decode with: modifiers, operands, and the table of handlers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from cutlass_fuse.emulator import syntax
from cutlass_fuse.emulator.errors import UnsupportedError
from cutlass_fuse.emulator.kernel import Kernel
from cutlass_fuse.emulator.team import Step, Team
from cutlass_fuse.emulator.values import TYPES, UNSIGNED, Array, Value, constant

Reader = Callable[[Team], Array]
Writer = Callable[[Team, Array], None]

_Function = Callable[..., Array]
_Type = np.dtype[Any]

_LITERAL_START = frozenset("-0123456789")


class Opcode:
    """An opcode's modifiers. Handlers take those they understand, and any left over is an error."""

    def __init__(self, text: str, name: str) -> None:
        self.text = text
        self.name = name
        modifiers = text[len(name) :].split(".")[1:]
        self.types = [modifier for modifier in modifiers if modifier in TYPES]
        self.modifiers = [modifier for modifier in modifiers if modifier not in TYPES]

    @property
    def type(self) -> str:
        if not self.types:
            raise self.unsupported()
        return self.types[-1]

    def flag(self, name: str) -> bool:
        return self.choice(name) == name

    def choice(self, *names: str) -> str:
        """Whichever of `names` is present, or an empty string."""
        for modifier in self.modifiers:
            if modifier in names:
                self.modifiers.remove(modifier)
                return modifier
        return ""

    def require(self, *names: str) -> str:
        if not (chosen := self.choice(*names)):
            raise self.unsupported()
        return chosen

    def ignore(self, *prefixes: str) -> None:
        """Drops modifiers that cannot change a result here, such as cache hints."""
        self.modifiers = [m for m in self.modifiers if not m.startswith(prefixes)]

    def finish(self) -> None:
        if self.modifiers:
            raise UnsupportedError(f"the modifier .{self.modifiers[0]} is not emulated")

    def unsupported(self) -> UnsupportedError:
        return UnsupportedError(f"{self.text} is not emulated")


@dataclass(frozen=True, slots=True)
class Operation:
    """A function of its operands alone, with the PTX types of its result and of each of them."""

    function: _Function
    result: str
    sources: tuple[str, ...]


class Instruction:
    def __init__(self, kernel: Kernel, address: int, opcode: str, name: str, operands: str) -> None:
        self.kernel = kernel
        self.address = address
        self.scope = kernel.scopes[address]
        self.operands = syntax.split_operands(operands)
        self.text, self.name = opcode, name

    def value(self, text: str, type_name: str = "b64") -> Value:
        if text[0] in _LITERAL_START:
            return constant(text, type_name)
        return self.scope.value(text) or self.kernel.symbol(text)

    def label(self, name: str) -> int:
        for scope in self.scope.outwards():
            if name in scope.labels:
                return scope.labels[name]
        raise UnsupportedError(f"there is no label `{name}`")

    def reader(self, text: str, type_name: str) -> Reader:
        """A register wider than the type gives its low bits."""
        dtype = TYPES[type_name]
        if text[0] == "!":
            plain = self.reader(text[1:], type_name)
            return lambda team: ~plain(team)
        value = self.value(text, type_name)
        if value.size != dtype.itemsize:
            held, bits = UNSIGNED[value.size], UNSIGNED[dtype.itemsize]
            return lambda team: team.registers[value].view(held).astype(bits).view(dtype)
        return partial(_read, value, dtype)

    def writer(self, text: str, type_name: str) -> Writer:
        """A register wider than the type is extended, by sign if the type is signed."""
        if text == "_":
            return _discard
        value, dtype = self.value(text), TYPES[type_name]
        if value.size == dtype.itemsize:
            return partial(_write, value)
        narrow = dtype if dtype.kind == "i" else UNSIGNED[dtype.itemsize]
        wide = UNSIGNED[value.size]
        return lambda team, values: team.write(value, values.view(narrow).astype(wide))

    def readers(self, text: str, type_name: str) -> list[Reader]:
        return [self.reader(element, type_name) for element in syntax.elements(text)]

    def writers(self, text: str, type_name: str) -> list[Writer]:
        return [self.writer(element, type_name) for element in syntax.elements(text)]

    def pointer(self, text: str) -> Reader:
        """The addresses, as int64, that `[base+offset]` names. The brackets are optional."""
        base, _, offset = text.strip("[]").partition("+")
        value, displacement = self.value(base), int(offset or "0", 0)
        if value.size == 8:
            return partial(_wide_address, value, displacement)
        return partial(_narrow_address, self.reader(base, "u32"), displacement % (1 << 32))

    def apply(self, operation: Operation) -> Step:
        """The step that writes the operation's result to the first operand."""
        function, (target, *texts) = operation.function, self.operands
        if len(texts) != len(operation.sources):
            raise UnsupportedError(f"{self.text} is not emulated with {len(texts)} sources")
        result = self.value(target)
        arguments: list[object] = [function, result]
        plain = result.size == TYPES[operation.result].itemsize and len(texts) <= len(_APPLY)
        for text, type_name in zip(texts, operation.sources, strict=True):
            value, dtype = self.value(text.lstrip("!"), type_name), TYPES[type_name]
            plain = plain and value.size == dtype.itemsize and text[0] != "!"
            arguments += value, dtype
        if plain:
            return partial(_APPLY[len(texts) - 1], *arguments)
        readers = list(map(self.reader, texts, operation.sources))
        write = self.writer(target, operation.result)
        return lambda team: write(team, function(*[read(team) for read in readers]))


# The commonest steps are partials of the functions below. A closure is several objects, and
# scanning those of a few kernels cost the garbage collector more time than running them took.


def _read(value: Value, dtype: _Type, team: Team) -> Array:
    array = team.registers[value]
    return array if array.dtype is dtype else array.view(dtype)


def _write(value: Value, team: Team, values: Array) -> None:
    team.write(value, values)


def _discard(team: Team, values: Array) -> None:
    """Writes to the sink, `_`."""


def _wide_address(base: Value, displacement: int, team: Team) -> Array:
    start = team.registers[base].view(np.int64)
    return start + displacement if displacement else start


def _narrow_address(base: Reader, displacement: int, team: Team) -> Array:
    return (base(team) + displacement).astype(np.int64)


def _apply_1(function: _Function, result: Value, a: Value, a_type: _Type, team: Team) -> None:
    team.write(result, function(_read(a, a_type, team)))


def _apply_2(
    function: _Function, result: Value, a: Value, a_type: _Type, b: Value, b_type: _Type, team: Team
) -> None:
    team.write(result, function(_read(a, a_type, team), _read(b, b_type, team)))


def _apply_3(
    function: _Function, result: Value, a: Value, a_type: _Type, b: Value, b_type: _Type,
    c: Value, c_type: _Type, team: Team,
) -> None:  # fmt: skip
    sources = _read(a, a_type, team), _read(b, b_type, team), _read(c, c_type, team)
    team.write(result, function(*sources))


_APPLY: tuple[Callable[..., None], ...] = (_apply_1, _apply_2, _apply_3)

Handler = Callable[[Instruction, Opcode], Step]
OperationHandler = Callable[[Opcode], Operation]


@dataclass(frozen=True, slots=True)
class Entry:
    decode: Callable[[Instruction], Step]
    # It may jump, wait or split the running strand.
    controls: bool


# By name, and by whether the instruction's type is a float; None stands for either.
TABLE: dict[tuple[str, bool | None], Entry] = {}


def instruction(
    *names: str, floats: bool | None = None, controls: bool = False
) -> Callable[[Handler], Handler]:
    """Registers a handler. A name may have dots, as `cp.async` has; the longest match wins."""

    def register(handler: Handler) -> Handler:
        def decode(decoding: Instruction) -> Step:
            opcode = Opcode(decoding.text, decoding.name)
            step = handler(decoding, opcode)
            opcode.finish()
            return step

        TABLE.update({(name, floats): Entry(decode, controls) for name in names})
        return handler

    return register


def operation(
    *names: str, floats: bool | None = None
) -> Callable[[OperationHandler], OperationHandler]:
    """Registers the handler of a pure operation. It is called once for each spelling."""

    def register(handler: OperationHandler) -> OperationHandler:
        @cache
        def build(text: str, name: str) -> Operation:
            opcode = Opcode(text, name)
            built = handler(opcode)
            opcode.finish()
            return built

        entry = Entry(lambda decoding: decoding.apply(build(decoding.text, decoding.name)), False)
        TABLE.update({(name, floats): entry for name in names})
        return handler

    return register


def nothing(team: Team) -> None:
    """The step of an instruction that only affects speed, or orders what is in order here."""
