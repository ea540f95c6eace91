"""Python numbers that kernels get as parameters, so that a new value compiles nothing."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from cutlass_fuse.frontend.binding import Path
from cutlass_fuse.frontend.tracer import Tracer, current, escaped


class Size(int):
    """An extent, or an int worked out from one."""

    __slots__ = ()


class Ratio(float):
    """A float worked out from an extent."""

    __slots__ = ()


class HostNumber:
    """A number among the arguments, or one worked out from those.

    Its arithmetic is Python's, and is repeated on the host for each call. A comparison pins only
    its outcome. Whatever needs the value itself specialises the trace to that value.
    """

    __slots__ = ("arguments", "code", "example", "kind", "label", "tracer")

    def __init__(
        self,
        example: int | float,
        code: str,
        arguments: dict[Path, object],
        kind: type | None = None,
    ) -> None:
        self.tracer: Tracer = current()
        self.example = example
        self.kind = kind or type(example)  # An argument may be one of NumPy's scalars.
        self.code = code
        self.arguments = arguments  # those that it depends on
        self.label: str | None = None

    def specialise(self) -> Any:
        self.tracer.binder.require_same(_code(self), self.example)
        self.tracer.specialised.update(self.arguments)
        return self.example

    def __bool__(self) -> bool:
        return bool(derive(bool, self))

    def __index__(self) -> int:
        return operator.index(self.specialise())

    def __int__(self) -> int:
        return int(self.specialise())

    def __float__(self) -> float:
        return float(self.specialise())

    def __hash__(self) -> int:
        return hash(self.specialise())

    def __format__(self, specification: str) -> str:
        return format(self.specialise(), specification)

    def __repr__(self) -> str:
        return repr(self.specialise())

    def __getattr__(self, name: str) -> Any:
        getattr(self.example, name)  # A name that numbers lack specialises nothing.
        return getattr(self.specialise(), name)


def is_number(value: object) -> bool:
    return isinstance(value, int | float | HostNumber | np.bool_ | np.integer | np.floating)


def example_of(number: Any) -> Any:
    """The value in this call, as a plain Python number. Nothing is specialised."""
    if isinstance(number, HostNumber):
        return number.example
    if isinstance(number, Size | Ratio):
        return number.real
    return number.item() if isinstance(number, np.generic) else number


def concrete(value: Any) -> Any:
    return value.specialise() if isinstance(value, HostNumber) else value


def derive(function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)` for a pure function of numbers, keeping track of what may vary."""
    result = example_of(function(*map(example_of, operands)))
    varying = [operand for operand in operands if isinstance(operand, HostNumber)]
    if not varying:
        if type(result) in (int, float) and any(isinstance(x, Size | Ratio) for x in operands):
            return Size(result) if isinstance(result, int) else Ratio(result)
        return result
    binder = current().binder
    code = binder.let(f"{binder.refer(function)}({', '.join(map(_code, operands))})")
    if type(result) not in (int, float):
        binder.require_same(code, result)
        return result
    binder.require(f"type({code}) is {type(result).__name__}")  # 2 ** n is a float for n < 0
    arguments = {path: x for operand in varying for path, x in operand.arguments.items()}
    return HostNumber(result, code, arguments)


def _code(number: Any) -> str:
    tracer = current()
    if not isinstance(number, HostNumber):
        return tracer.binder.refer(example_of(number))
    if number.tracer is not tracer:
        raise escaped()
    return number.code


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Any, *others: Any) -> Any:
        if not all(map(is_number, others)):
            return NotImplemented
        return derive(function, *others, self) if reflected else derive(function, self, *others)

    return method


def _install_arithmetic() -> None:
    binary = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
    bitwise = ["and", "or", "xor", "lshift", "rshift"]
    unary: list[Any] = [operator.neg, operator.pos, abs, round, math.floor, math.ceil, math.trunc]
    for number_type in (Size, Ratio, HostNumber):
        for name in binary + bitwise:
            function = getattr(operator, f"__{name}__")
            setattr(number_type, f"__{name}__", _method(function))
            setattr(number_type, f"__r{name}__", _method(function, reflected=True))
        for function in unary:
            setattr(number_type, f"__{function.__name__}__", _method(function))
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "invert"):
        setattr(HostNumber, f"__{name}__", _method(getattr(operator, name)))


_install_arithmetic()
