"""Cuts PTX text into functions, variables and statements. Operands are left as text."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from cutlass_fuse.emulator.errors import UnsupportedError
from cutlass_fuse.emulator.values import TYPES

# Line directives have no semicolon, so they go with the comments.
_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/|\.(?:loc|file)\s[^\n]*", re.S)
_FUNCTION = re.compile(
    r"\.(entry|func)\s*(?:\(([^)]*)\))?\s*([\w$]+)\s*(?:\(([^)]*)\))?([^{;]*)([{;])"
)
_BRACE = re.compile(r"[{}]")
_MODULE_VARIABLE = re.compile(
    r"((?:\.extern\s+)?\.(?:global|const|shared)\s+(?:\.align\s+\d+\s+)?\.\w+\s+([\w$]+)[^;]*);"
)
_VARIABLE = re.compile(
    r"\s*(\.extern\s+)?\.(\w+)\s+(?:\.align\s+(\d+)\s+)?\.(\w+)\s+"
    r"(?:\.ptr\s*(?:\.global\s*)?(?:\.align\s+\d+\s+)?)?"
    r"([\w$%]+)\s*((?:\[\d*\])*)\s*(?:=(.*))?",
    re.S,
)
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+)\s*:(?!:)|([^;]*);)")
_OPERAND = re.compile(r"\{[^}]*\}|\[[^\]]*\]|\([^)]*\)|[^,\s][^,]*")


@dataclass(frozen=True, slots=True)
class Variable:
    """A declaration in any state space but `.reg`. Sizes are in bytes."""

    name: str
    space: str
    type: str
    size: int
    alignment: int
    external: bool
    initializer: str


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    is_entry: bool
    results: tuple[Variable, ...]
    parameters: tuple[Variable, ...]
    directives: str
    body: str

    def directive(self, name: str) -> tuple[int, ...] | None:
        """The numbers after a performance directive such as `.maxntid`, padded to three."""
        match = re.search(rf"\.{name}\s+([\d,\s]+)", self.directives)
        return (*map(int, match[1].split(",")), 1, 1)[:3] if match else None


@dataclass(frozen=True, slots=True)
class Source:
    """A module. Its variables stay text, as CUTLASS leaves thousands that nothing uses."""

    target: str
    functions: dict[str, Function]
    variables: dict[str, str]


def parse_module(ptx: str) -> Source:
    text = _COMMENT.sub("", ptx)
    target = re.search(r"\.target\s+(\w+)", text)
    if not target:
        raise UnsupportedError("this is not PTX: it has no .target directive")
    functions, outside, position = {}, [], 0
    while match := _FUNCTION.search(text, position):
        kind, results, name, parameters, directives, opening = match.groups("")
        outside.append(text[position : match.start()])
        position = match.end()
        if opening == "{":
            position = _closing_brace(text, position)
            body = text[match.end() : position]
            functions[name] = Function(
                name, kind == "entry", _signature(results), _signature(parameters), directives, body
            )
    declarations = _MODULE_VARIABLE.findall("\n".join([*outside, text[position:]]))
    return Source(target[1], functions, {name: line for line, name in declarations})


def parse_variable(text: str) -> Variable:
    match = _VARIABLE.fullmatch(text)
    if not match or match[4] not in TYPES:
        raise UnsupportedError(f"cannot read the declaration `{text.strip()}`")
    external, space, alignment, type_name, name, extents, initializer = match.groups("")
    element = TYPES[type_name].itemsize
    count = math.prod(int(extent or 0) for extent in re.findall(r"\[(\d*)\]", extents))
    return Variable(
        name, space, type_name, count * element, int(alignment or element), bool(external),
        initializer,
    )  # fmt: skip


def statements(body: str) -> Iterator[tuple[str, str, str]]:
    """(brace, label, statement) for each part of a function's body; two of the three are empty."""
    return iter(_STATEMENT.findall(body))


def split_operands(text: str) -> list[str]:
    """Splits at the commas that no bracket encloses."""
    return _OPERAND.findall("".join(text.split()))


def elements(operand: str) -> list[str]:
    """The members of `{a, b}`, `[a, b]` or `(a, b)`. Any other operand is its own one member."""
    return split_operands(operand[1:-1]) if operand[0] in "{[(" else [operand]


def _signature(text: str) -> tuple[Variable, ...]:
    return tuple(parse_variable(part) for part in text.split(",") if part.strip())


def _closing_brace(text: str, position: int) -> int:
    depth = 1
    for brace in _BRACE.finditer(text, position):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return brace.start()
    raise UnsupportedError("the PTX ends inside a function")
