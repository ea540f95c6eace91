"""`if` and its kin. On a traced condition both sides are traced, and each element takes its own."""

from collections.abc import Callable, Sequence
from typing import Any

from cutlass_fuse.errors import FusionError
from cutlass_fuse.frontend import proxies
from cutlass_fuse.frontend.merging import (
    FLAG,
    RESULT,
    RETURNED,
    UNSET,
    leave_unset,
    mask_of,
    merge,
    read_variables,
    select,
)
from cutlass_fuse.frontend.promotion import relabelled
from cutlass_fuse.frontend.tracer import current
from cutlass_fuse.frontend.values import Traced
from cutlass_fuse.ir.nodes import Val

Written = dict[int, tuple[Traced, Val]]


def close_scope() -> Written:
    """Ends the innermost scope, undoes what it changed in place, and gives the new values."""
    changes = {}
    for key, (tensor, before) in current().scopes.pop().changed.items():
        changes[key] = tensor, tensor.restore(before)
    return changes


class _Fork:
    """The scopes of the two sides of a traced condition."""

    def __init__(self, condition: Traced, names: Sequence[str] = ()) -> None:
        self.mask = mask_of(condition)
        self._names = names
        current().open_scope(self.mask, names)

    def switch(self) -> None:
        self._first = close_scope()
        current().open_scope(~self.mask, self._names)

    def join(self) -> None:
        second = close_scope()
        for key, (tensor, _) in (self._first | second).items():
            sides = [
                Traced(side[key][1]) if key in side else tensor for side in (self._first, second)
            ]
            tensor.assign(relabelled(select(self.mask, *sides), tensor.element).value)


class Branch:
    """One `if` statement, which may assign the variables `names`."""

    def __init__(self, names: Sequence[str], condition: Any) -> None:
        self.traced = isinstance(condition, Traced)
        self.first = self.traced or proxies.truth(condition)
        self.second = self.traced or not self.first
        if self.traced:
            self._before = read_variables(names)
            self._fork = _Fork(condition, names)

    def switch(self) -> list[Any]:
        """The values with which the second side starts."""
        self._first = read_variables([*self._before])
        self._fork.switch()
        return [*self._before.values()]

    def join(self) -> list[Any]:
        """The values after the statement."""
        second = read_variables([*self._before])
        self._fork.join()
        return [self._merged(name, self._first, second) for name in second]

    def _merged(self, name: str, first: dict[str, Any], second: dict[str, Any]) -> Any:
        for side, other in ((first, second), (second, first)):
            if name == RESULT or name.startswith(FLAG):
                unused = side[name] is UNSET
            else:
                left = any(key.startswith(FLAG) and value is True for key, value in side.items())
                unused = side.get(RETURNED) is True or (left and side[name] is UNSET)
            if unused:
                return other[name]
        if first[name] is second[name]:
            return first[name]
        if first[name] is UNSET or second[name] is UNSET:
            reason = "is set on only one side of the traced condition"
            return leave_unset(name, reason, "give it a value before the `if`, or on both sides")
        try:
            return merge(self._fork.mask, first[name], second[name])
        except FusionError as error:
            if name == RESULT:
                raise
            return leave_unset(name, f"has no value: {error.message},", error.hint)


def choose(condition: Any, first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    """`first() if condition else second()`."""
    if not isinstance(condition, Traced):
        return first() if proxies.truth(condition) else second()
    fork = _Fork(condition)
    a = first()
    fork.switch()
    b = second()
    fork.join()
    if condition.element.kind == "bool":  # Lets `merge` see that `a and b` is plain logic.
        a, b = (fork.mask if x is condition else x for x in (a, b))
    return merge(fork.mask, a, b)


def both(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, second, lambda: first)


def either(first: Any, second: Callable[[], Any]) -> Any:
    return choose(first, lambda: first, second)


def negate(value: Any) -> Any:
    return ~mask_of(value) if isinstance(value, Traced) else not proxies.truth(value)
