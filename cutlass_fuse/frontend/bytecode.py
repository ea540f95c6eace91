"""What a code object tells about itself."""

import dis
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType

_NAMED = {*dis.hasname, *dis.haslocal, *dis.hasfree, *dis.hasconst}
_OPERATORS = ("BINARY_", "COMPARE_", "UNARY_", "IS_OP", "CONTAINS_OP", "STORE_SUBSCR")


@dataclass(frozen=True)
class Names:
    """The names in a function and in those defined within it."""

    read: frozenset[str]  # globals and closure variables
    appended: frozenset[str]  # the same, where only `.append` follows: a log, which nothing reads
    attributes: frozenset[str]  # and strings, which `getattr` may take


def _all_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_code(constant)


@functools.lru_cache(maxsize=1024)
def names_in(code: CodeType) -> Names:
    read, appended, attributes = set(), set(), set()
    for inner in _all_code(code):
        for this, following in itertools.pairwise(dis.get_instructions(inner)):
            if this.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF", "LOAD_CLASSDEREF"):
                is_log = following.opcode in dis.hasname and following.argval == "append"
                (appended if is_log else read).add(this.argval)
            elif this.opcode in dis.hasname + dis.hasconst and isinstance(this.argval, str):
                attributes.add(this.argval)
    return Names(frozenset(read), frozenset(appended - read), frozenset(attributes))


def fingerprint(code: CodeType) -> list[object]:
    """Names, constants and operators in order: enough to tell that a source file was edited.

    The bytecode itself depends on the rest of the module, and on how that was compiled.
    """
    marks: list[object] = []
    for inner in _all_code(code):
        marks.append(inner.co_varnames)
        for instruction in dis.get_instructions(inner):
            if instruction.opcode in _NAMED and not isinstance(instruction.argval, CodeType):
                marks.append(repr(instruction.argval))
            elif instruction.opname.startswith(_OPERATORS):
                marks.append((instruction.opname, instruction.argrepr or instruction.arg))
            elif "JUMP" in instruction.opname:
                marks.append(instruction.opname)
    return marks
