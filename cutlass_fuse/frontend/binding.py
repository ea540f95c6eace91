"""Ties a trace to later calls: one generated function checks its guards and fetches its operands.

The function is generated, and not interpreted from a list, because it runs on every warm call.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType
from typing import Any

Path = tuple[Any, ...]  # a position or keyword, then keys within tuples, lists and dicts
Bind = Callable[[Sequence[Any], Mapping[str, Any]], list[Any] | None]


@dataclass(frozen=True)
class Argument:
    """A tensor among the call's arguments."""

    path: Path


@dataclass(frozen=True)
class Captured:
    """A tensor that the function reaches by itself, or creates."""

    name: str


@dataclass(frozen=True)
class Computed:
    """A Python number, worked out on the host from the call's numbers and passed by value."""


@dataclass(frozen=True)
class Seed:
    """A rank-0 i64 that the caller draws afresh for each call. Its operand is None."""


Source = Argument | Captured | Computed | Seed


class Binder:
    """Collects Python statements over `args` and `kwargs`. Objects enter by name, never as text."""

    def __init__(self) -> None:
        self._objects: dict[str, object] = {}
        self._names: dict[int, str] = {}
        self._variables: dict[str, str] = {}
        self._statements: dict[str, str | None] = {}  # to the name of what each one guards

    def refer(self, value: object) -> str:
        """The name under which statements see `value`, which the trace then keeps alive."""
        name = self._names.get(id(value))
        if name is None:
            name = self._names[id(value)] = f"c{len(self._names)}"
            self._objects[name] = value
        return name

    def refer_weakly(self, value: object) -> None:
        """Has `refer` give code that is None once `value` has died, and keep it alive no longer."""
        if id(value) not in self._names:
            self._names[id(value)] = f"{self.refer(weakref.ref(value))}()"

    def is_constant(self, code: str) -> bool:
        """Whether `code` is a name from `refer`."""
        return code in self._objects

    def let(self, expression: str) -> str:
        """The name of a variable that holds `expression`, evaluated on each call."""
        if expression.isidentifier():
            return expression
        if expression not in self._variables:
            self._variables[expression] = f"v{len(self._variables)}"
            self._statements[f"{self._variables[expression]} = {expression}"] = None
        return self._variables[expression]

    def require(self, condition: str, about: str | None = None) -> None:
        """`about` names the outside value that is guarded, for `Guards.changed`."""
        self._statements.setdefault(f"if not ({condition}): return None", about)

    def require_type(self, expression: str, kind: type, about: str | None = None) -> str:
        """As `let`, with a guard on the type in the same statement."""
        self.require(f"type({self._assigning(expression)}) is {self.refer(kind)}", about)
        return self.let(expression)

    def require_same(self, expression: str, value: object, about: str | None = None) -> None:
        """Requires the same value and type. Printing tells 0.0 from -0.0, and 1 from 1.0."""
        is_same = f"({self._assigning(expression)}) is {self.refer(value)}"
        found = self.let(expression)
        is_equal = f"repr({found}) == {self.refer(sys.intern(repr(value)))}"
        if isinstance(type(value).__repr__, FunctionType):  # A subclass may print fewer digits.
            is_equal += f" and {found} == {self.refer(value)}"
        self.require(f"{is_same} or {is_equal}", about)

    def require_raises(self, expression: str, kind: type, about: str) -> None:
        self.require(f"{self.refer(_raised_by)}(lambda: {expression}) is {self.refer(kind)}", about)

    def _assigning(self, expression: str) -> str:
        """The variable for `expression`, or the first time an assignment to it."""
        if expression.isidentifier() or expression in self._variables:
            return self.let(expression)
        self._variables[expression] = f"v{len(self._variables)}"
        return f"{self._variables[expression]} := {expression}"

    def finish(self, operands: Sequence[str]) -> "Guards":
        return Guards(self._statements, operands, self._objects)


class Guards:
    """The statements of a finished trace."""

    def __init__(
        self, statements: dict[str, str | None], operands: Sequence[str], objects: dict[str, object]
    ) -> None:
        self.statements = statements
        self._objects = objects
        self.bind: Bind = self._function([*statements, f"return [{', '.join(operands)}]"])

    def changed(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
        """The name of the outside value that fails this call, or None if it is no such value."""
        naming = [
            statement.removesuffix("None") + repr(about) if about else statement
            for statement, about in self.statements.items()
        ]
        name: str | None = self._function([*naming, "return None"])(args, kwargs)
        return name

    def _function(self, body: list[str]) -> Any:
        namespace: dict[str, Any] = dict(self._objects)
        exec(_compiled("\n        ".join(body)), namespace)
        return namespace["bind"]


def _raised_by(read: Callable[[], object]) -> type | None:
    try:
        read()
    except Exception as error:
        return type(error)
    return None


@functools.lru_cache(maxsize=256)
def _compiled(body: str) -> CodeType:
    # Whatever goes wrong while reading is for the next trace to report, with the user's line.
    text = f"def bind(args, kwargs):\n    try:\n        {body}\n    except Exception: return None"
    return compile(text, "<guards>", "exec")
