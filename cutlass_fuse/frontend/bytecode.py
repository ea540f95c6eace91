"""What a code object tells about itself."""

import dis
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

_PADDING = ("EXTENDED_ARG", "NOP", "PUSH_NULL")


@dataclass(frozen=True)
class Names:
    """The names in a function and in those defined within it."""

    read: frozenset[str]  # globals and closure variables
    appended: frozenset[str]  # the same, where only `.append` follows: a log, which nothing reads
    assigned: frozenset[str]  # under `global` or `nonlocal`


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_code(constant)


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    read: set[str] = set()
    appended: set[str] = set()
    assigned: set[str] = set()
    for inner in _all_code(code):
        for this, following in itertools.pairwise(dis.get_instructions(inner)):
            if this.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"):
                is_log = following.opcode in dis.hasname and following.argval == "append"
                (appended if is_log else read).add(this.argval)
            elif this.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") or (
                this.opname in ("STORE_DEREF", "DELETE_DEREF") and this.argval in code.co_freevars
            ):
                assigned.add(this.argval)
    return Names(frozenset(read), frozenset(appended - read), frozenset(assigned))


def fingerprint(code: CodeType) -> list[object]:
    """The bytecode, less what depends on the rest of its module, to compare with a source file."""
    marks: list[object] = []
    for inner in _all_code(code):
        marks.append(inner.co_varnames)
        for instruction in dis.get_instructions(inner):
            opaque = isinstance(instruction.argval, CodeType) or instruction.opcode in dis.hasjrel
            if instruction.opname not in _PADDING:
                name = instruction.opname.replace("LOAD_METHOD", "LOAD_ATTR")
                marks.append(name if opaque else (name, _spelled(instruction.argval)))
    return marks


def _spelled(value: object) -> object:
    return value if isinstance(value, frozenset) else repr(value)  # A set has no order.
