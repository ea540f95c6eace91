"""NVRTC's PTX as a list of top-level definitions."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

from cutlass_fuse.errors import CompileError

_HEADER = re.compile(r"^\.version .*?^\.address_size 64\n", re.MULTILINE | re.DOTALL)
_SPACE = re.compile(r"(?:\s+|//[^\n]*)*")
_LINKAGE = r"(?:\.(?:visible|weak|extern)\s+)?"
_NAME = r"(?P<name>[A-Za-z_$][\w$]*)"
_VARIABLE = re.compile(
    rf"{_LINKAGE}\.(?P<kind>global|const|shared)(?:\s+\.?\w+)*?\s+{_NAME}(?:\[\d*\])*\s*(?:=[^;]*)?;"
)
_FUNCTION = re.compile(rf"{_LINKAGE}\.(?P<kind>entry|func)\s+(?:\([^)]*\)\s*)?{_NAME}[^;{{]*[;{{]")
_BRACE_OR_COMMENT = re.compile(r"[{}]|//[^\n]*")
_SYMBOL = re.compile(r"(?<![\w$%.])[A-Za-z_$][\w$]*")


@dataclass(frozen=True, slots=True)
class Definition:
    """A variable, a function, or a function's prototype."""

    kind: str  # entry, func, global, const or shared
    name: str
    text: str


@dataclass(frozen=True, slots=True)
class Module:
    header: str
    definitions: tuple[Definition, ...]

    @classmethod
    def parse(cls, ptx: str) -> "Module":
        header = _HEADER.search(ptx)
        if header is None:
            raise CompileError("the PTX has no header")
        definitions = []
        position = header.end()
        while (space := _SPACE.match(ptx, position)) and (start := space.end()) < len(ptx):
            found = _VARIABLE.match(ptx, start) or _FUNCTION.match(ptx, start)
            if found is None:
                line = ptx[start:].partition("\n")[0]
                raise CompileError(f"the splicer does not know this PTX: {line}")
            position = _end_of_body(ptx, found.end()) if found[0][-1] == "{" else found.end()
            definitions.append(Definition(found["kind"], found["name"], ptx[start:position]))
        return cls(header[0], tuple(definitions))

    def entries(self) -> dict[str, Definition]:
        return {each.name: each for each in self.definitions if each.kind == "entry"}

    def pruned(self) -> "Module":
        """Without what no kernel reaches. CuTe alone leaves thousands of unused globals."""
        by_name: dict[str, list[Definition]] = {}
        for definition in self.definitions:
            by_name.setdefault(definition.name, []).append(definition)
        reached = set(self.entries())
        waiting = list(reached)
        while waiting:
            for definition in by_name[waiting.pop()]:
                new = (set(_SYMBOL.findall(definition.text)) & by_name.keys()) - reached
                reached |= new
                waiting += new
        return Module(self.header, tuple(each for each in self.definitions if each.name in reached))

    def layout(self) -> dict[str, int]:
        """The constants of `CUTFUSE_EXPORT`. PTX leaves out an initial value of 0."""
        return {
            each.name.removeprefix("layout_"): int(each.text[:-1].partition("=")[2] or 0)
            for each in self.definitions
            if each.name.startswith("layout_")
        }

    def __str__(self) -> str:
        return self.header + "\n" + joined(self.definitions)


def joined(definitions: Iterable[Definition]) -> str:
    return "".join(definition.text + "\n" for definition in definitions)


def _end_of_body(ptx: str, start: int) -> int:
    depth = 1
    for token in _BRACE_OR_COMMENT.finditer(ptx, start):
        depth += (token[0] == "{") - (token[0] == "}")
        if depth == 0:
            return token.end()
    raise CompileError("a PTX function has no end")


def parameter_sizes(ptx: str, entry: str) -> list[int]:
    """The bytes of each of a kernel's struct parameters."""
    return [int(size) for size in re.findall(rf"\.b8 {entry}_param_\d+\[(\d+)\]", ptx)]
