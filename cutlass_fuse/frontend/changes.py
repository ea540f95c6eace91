"""Which Python objects and variables traced code may change."""

from types import CodeType, GeneratorType
from typing import Any

import numpy as np

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend.bytecode import names_in
from cutlass_fuse.frontend.tracer import Tracer
from cutlass_fuse.frontend.values import Traced

_FOR_SOME = "for only the elements that get here"
_FOR_SOME_HINT = "assign a variable under the traced condition, and store it afterwards"


class Changes:
    """Python runs once, for all calls and for all elements. So it may change only what it has made,
    and under a traced condition only what it has made under that condition."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._made: dict[int, tuple[Any, int]] = {}  # by id: it, and the scopes opened before it
        self.context: list[tuple[Any, Any]] = []  # each `ContextVar` that is set, and its value

    def note_made(self, value: Any) -> None:
        """Only the first note counts, so a function may return an older object."""
        self._made.setdefault(id(value), (value, self._tracer.serial))

    def age(self, value: Any) -> int | None:
        return self._made[id(value)][1] if id(value) in self._made else None

    def check(self, owner: Any) -> None:
        """Refuses a change that would not happen as it does in eager code."""
        outside, scopes = self._tracer.outside, self._tracer.scopes
        kind = type(outside.real(owner)).__name__
        if isinstance(owner, Traced):
            raise FusionError("cannot set an attribute of a traced tensor")
        if outside.origin(owner) or outside.is_opaque(owner):
            raise FusionError(
                f"a fused function cannot change this `{kind}`, which lives outside it",
                hint="its Python runs only while it is traced; return the value, and store it then",
            )
        if isinstance(owner, np.ndarray) and self.age(owner.base) is not None:
            owner = owner.base
        age = self.age(owner) or 0
        if age < (scopes[-1].serial if scopes else 0):
            raise FusionError(f"cannot change this `{kind}` {_FOR_SOME}", _FOR_SOME_HINT)

    def spend(self, iterator: Any) -> None:
        """Refuses any further use of an iterator that elements have left at different steps."""
        self._made[id(iterator)] = iterator, -1

    def set_in_context(self, variable: Any, value: Any) -> int:
        """`ContextVar.set`, which the function must undo. The real variable is left alone."""
        self.context.append((variable, value))
        return len(self.context) - 1

    def reset_in_context(self, variable: Any, token: int) -> None:
        if token != len(self.context) - 1:
            self.check(variable)
        self.context.pop()

    def check_context(self) -> None:
        for variable, _ in self.context:
            self.check(variable)

    def close_generators(self) -> None:
        """Their `finally` blocks have hooks, so they must run before the trace ends."""
        for value, _ in list(self._made.values()):
            if isinstance(value, GeneratorType):
                value.close()

    def enter(self, code: CodeType) -> None:
        """Checks a function that is called under traced conditions. Its `global` and `nonlocal`
        variables must be among those that the conditions merge, or be younger than they are."""
        for scope in self._tracer.scopes:
            for name in sorted(names_in(code).assigned - scope.variables):
                raise FusionError(f"cannot assign `{name}` {_FOR_SOME}", _FOR_SOME_HINT)
            scope.variables.update(code.co_cellvars)
