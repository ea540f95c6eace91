"""Ties a trace to later calls: one generated function checks its guards and fetches its operands.

The function is generated, and not interpreted from a list, because it runs on every warm call.
"""

import functools
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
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
        self._weak: dict[int, tuple[object, weakref.ref[Any]]] = {}
        self._variables: dict[str, str] = {}
        self._statements: dict[str, None] = {}

    def refer(self, value: object) -> str:
        """The name under which statements see `value`."""
        if id(value) in self._weak:
            found = self.let(f"{self.refer(self._weak[id(value)][1])}()")
            self.require(f"{found} is not None")
            return found
        name = self._names.setdefault(id(value), f"c{len(self._names)}")
        self._objects[name] = value
        return name

    def hold_weakly(self, value: object) -> None:
        """Lets `value` die, if Python allows that. The trace is stale from then on."""
        if id(value) not in self._weak and type(value).__weakrefoffset__:
            self._weak[id(value)] = value, weakref.ref(value)

    def holds_weakly(self, value: object) -> bool:
        return id(value) in self._weak

    def let(self, expression: str) -> str:
        """The name of a variable that holds `expression`, evaluated on each call."""
        name = self._variables.setdefault(expression, f"v{len(self._variables)}")
        self._statements[f"{name} = {expression}"] = None
        return name

    def require(self, condition: str) -> None:
        self._statements[f"if not ({condition}): return None"] = None

    def require_same(self, expression: str, value: object) -> None:
        """Requires the same value and type. Printing tells 0.0 from -0.0, and 1 from 1.0."""
        found, known = self.let(expression), self.refer(value)
        self.require(f"{found} is {known} or repr({found}) == {self.refer(repr(value))}")

    def finish(self, operands: Sequence[str]) -> Bind:
        body = [*self._statements, f"return [{', '.join(operands)}]"]
        namespace: dict[str, Any] = dict(self._objects)
        exec(_compiled("\n        ".join(body)), namespace)
        bind: Bind = namespace["bind"]
        return bind


@functools.lru_cache(maxsize=256)
def _compiled(body: str) -> CodeType:
    # Whatever goes wrong while reading is for the next trace to report, with the user's line.
    text = f"def bind(args, kwargs):\n    try:\n        {body}\n    except Exception: return None"
    return compile(text, "<guards>", "exec")
