"""An entry point and the functions it calls, laid out as one list of statements."""

from __future__ import annotations

import re
from dataclasses import dataclass, field

from cutlass_fuse.emulator import syntax
from cutlass_fuse.emulator.errors import UnsupportedError
from cutlass_fuse.emulator.memory import LOCAL_WINDOW
from cutlass_fuse.emulator.shared_memory import FIRST_OFFSET, RANK_SHIFT
from cutlass_fuse.emulator.special_registers import SPECIAL_REGISTERS
from cutlass_fuse.emulator.syntax import Function, Source, Variable
from cutlass_fuse.emulator.values import Value, per_team, register, round_up

_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s*(.*)", re.S)
_CALLEE = re.compile(r"call(?:\.uni)?\s*(?:\([^)]*\)\s*,)?\s*([\w$]+)")
_COOPERATION = re.compile(r"\.shared|bar\.(?!warp)|barrier\.|cluster")


@dataclass(eq=False, slots=True)
class Routine:
    """A function's place in the kernel. Nothing recurses, so each has one fixed frame."""

    function: Function
    start: int = 0
    return_address: Value = field(default_factory=lambda: register("u32"))
    # The offset and size in local memory of each parameter and result.
    frame: dict[str, tuple[int, int]] = field(default_factory=dict)


@dataclass(eq=False, slots=True)
class Scope:
    """The names declared between one pair of braces."""

    routine: Routine
    parent: Scope | None = None
    values: dict[str, Value] = field(default_factory=dict)
    # `.reg .b32 %r<9>` is kept as {"%r": ("b32", 9)}, and each register is made when first named.
    families: dict[str, tuple[str, int]] = field(default_factory=dict)
    labels: dict[str, int] = field(default_factory=dict)
    branch_tables: dict[str, list[str]] = field(default_factory=dict)
    frame: dict[str, tuple[int, int]] = field(default_factory=dict)

    def value(self, name: str) -> Value | None:
        if name in self.values:
            return self.values[name]
        prefix = name.rstrip("0123456789")
        type_name, count = self.families.get(prefix, ("", 0))
        if prefix != name and int(name[len(prefix) :]) < count:
            return self.values.setdefault(name, register(type_name))
        return self.parent.value(name) if self.parent else None

    def outwards(self) -> list[Scope]:
        return [self, *self.parent.outwards()] if self.parent else [self]


class Kernel:
    """Callees come before their callers: the lowest address runs first, so calls end promptly."""

    def __init__(self, source: Source, entry: Function) -> None:
        self.source = source
        self.entry = entry
        self.statements: list[str] = []
        self.scopes: list[Scope] = []
        self.routines: dict[str, Routine] = {}
        self.local_bytes = 0
        self.static_shared_bytes = 0
        self.parameter_offsets: list[int] = []
        self.parameter_bytes = 0
        self._symbols = dict(SPECIAL_REGISTERS)
        self._dynamic_alignment = 16
        self._add(entry, ())
        text = "".join(routine.function.body for routine in self.routines.values())
        for name, line in source.variables.items():
            if ".shared" in line and name in text:
                self._symbols[name] = self._shared(syntax.parse_variable(line))
        self.start = self.routines[entry.name].start
        self.uses_warpgroups = "wgmma." in text
        self.cooperates = self.uses_warpgroups or bool(_COOPERATION.search(text))

    @property
    def dynamic_shared_offset(self) -> int:
        return round_up(FIRST_OFFSET + self.static_shared_bytes, self._dynamic_alignment)

    def symbol(self, name: str) -> Value:
        """A special register, or the address of one of the module's variables."""
        if name not in self._symbols:
            if name not in self.source.variables:
                raise UnsupportedError(f"`{name}` is not declared")
            self._symbols[name] = per_team(8, lambda team: team.grid.variable_address(name))
        return self._symbols[name]

    def _add(self, function: Function, callers: tuple[str, ...]) -> None:
        if function.name in callers:
            raise UnsupportedError(f"`{function.name}` is recursive")
        if function.name in self.routines:
            return
        for name in dict.fromkeys(_CALLEE.findall(function.body)):
            if name in self.source.functions:
                self._add(self.source.functions[name], (*callers, function.name))
        routine = self.routines[function.name] = Routine(function, len(self.statements))
        scope = Scope(routine, frame=routine.frame)
        for variable in function.results + function.parameters:
            if function.is_entry:
                scope.values[variable.name] = self._parameter(variable)
            else:
                self._declare(scope, variable)
        self._read_body(function.body + "ret;", scope)

    def _read_body(self, body: str, scope: Scope) -> None:
        last_label = ""
        for brace, label, text in syntax.statements(body):
            if brace:
                scope = Scope(scope.routine, scope) if brace == "{" else scope.parent or scope
            elif label:
                scope.labels[label] = len(self.statements)
                last_label = label
            elif text.startswith(".branchtargets"):
                scope.branch_tables[last_label] = syntax.split_operands(text.split(None, 1)[1])
            elif text.startswith("."):
                self._read_directive(text, scope)
            elif text:
                self._append(text, scope)
                if "call" in text and (call := _CALLEE.search(text)):
                    # Where the callee returns to: it copies the results out of the callee's frame.
                    self._append(call[0].replace("call", "returned", 1), scope)

    def _append(self, text: str, scope: Scope) -> None:
        self.statements.append(text)
        self.scopes.append(scope)

    def _read_directive(self, text: str, scope: Scope) -> None:
        if registers := _REGISTERS.match(text):
            for name in syntax.split_operands(registers[2]):
                prefix, _, count = name.partition("<")
                if count:
                    scope.families[prefix] = (registers[1], int(count[:-1]))
                else:
                    scope.values[name] = register(registers[1])
        elif not text.startswith(".pragma"):
            self._declare(scope, syntax.parse_variable(text))

    def _declare(self, scope: Scope, variable: Variable) -> None:
        if variable.space == "shared":
            scope.values[variable.name] = self._shared(variable)
        elif variable.space in ("local", "param"):
            offset = round_up(self.local_bytes, variable.alignment)
            self.local_bytes = offset + variable.size
            scope.frame[variable.name] = (offset, variable.size)
            scope.values[variable.name] = per_team(8, lambda team: LOCAL_WINDOW + offset)
        else:
            raise UnsupportedError(f"`{variable.name}` is .{variable.space} inside a function")

    def _parameter(self, variable: Variable) -> Value:
        offset = round_up(self.parameter_bytes, variable.alignment)
        self.parameter_offsets.append(offset)
        self.parameter_bytes = offset + variable.size
        return per_team(8, lambda team: team.grid.parameters.start + offset)

    def _shared(self, variable: Variable) -> Value:
        if variable.external:
            self._dynamic_alignment = max(self._dynamic_alignment, variable.alignment)
            return per_team(
                8, lambda team: team.block.rank << RANK_SHIFT | self.dynamic_shared_offset
            )
        offset = round_up(FIRST_OFFSET + self.static_shared_bytes, variable.alignment)
        self.static_shared_bytes = offset + variable.size - FIRST_OFFSET
        return per_team(8, lambda team: team.block.rank << RANK_SHIFT | offset)
