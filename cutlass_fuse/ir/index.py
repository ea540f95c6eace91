"""Positions and addresses, as sums of the digits of a kernel's loop variables.

Every view becomes arithmetic on these. They are kept in a normal form, so a split followed by a
merge gives back what went in, and `==` tells whether two values are read at the same place.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from cutlass_fuse.ir.nodes import Val


class Role(enum.IntEnum):
    """What a loop variable runs over."""

    BATCH = 0
    ROW = 1
    COLUMN = 2


@dataclass(eq=False, frozen=True, slots=True)
class Variable:
    """A loop variable, from 0 up to `extent`, which is below 2**31."""

    role: Role
    extent: int

    def __repr__(self) -> str:
        return self.role.name.lower()


@dataclass(frozen=True, slots=True)
class Lookup:
    """An integer of the scalar program, already clamped to lie from 0 up to `extent`."""

    value: Val
    extent: int


class Digit(NamedTuple):
    """`source // divisor % extent`."""

    source: Variable | Lookup | Index
    divisor: int
    extent: int

    @property
    def wraps(self) -> bool:
        """Whether the `%` is needed."""
        return self.source.extent > self.divisor * self.extent

    def __repr__(self) -> str:
        text = f"({self.source})" if isinstance(self.source, Index) else repr(self.source)
        text += f" // {self.divisor}" if self.divisor > 1 else ""
        return text + (f" % {self.extent}" if self.wraps else "")


Term = tuple[Digit, int]


@dataclass(frozen=True, slots=True)
class Index:
    """`constant + sum(digit * scale for digit, scale in terms)`, with positive scales.

    A digit of extent 1 is left out, so a variable of extent 1 appears nowhere. Terms are ordered by
    source (batch, row, column, the rest), then by divisor.
    """

    terms: tuple[Term, ...] = ()
    constant: int = 0

    @staticmethod
    def of(source: Variable | Lookup) -> Index:
        return _normalize([(Digit(source, 1, source.extent), 1)], 0)

    @property
    def extent(self) -> int:
        """One more than the largest value. The smallest is `constant`."""
        return 1 + self.constant + sum((digit.extent - 1) * scale for digit, scale in self.terms)

    @property
    def depth(self) -> int:
        """How deeply its digits are digits of other sums. `(3 * row + column) % 5` has depth 1."""
        inner = (digit.source for digit, _ in self.terms if isinstance(digit.source, Index))
        return max((source.depth + 1 for source in inner), default=0)

    def sources(self) -> list[Variable | Lookup]:
        """What it depends on, in order and without repeats."""
        found: dict[Variable | Lookup, None] = {}
        for digit, _ in self.terms:
            source = digit.source
            found.update(dict.fromkeys(source.sources() if isinstance(source, Index) else [source]))
        return list(found)

    def stride(self, variable: Variable) -> int | None:
        """`s` if this is `s * variable` plus terms without the variable; otherwise None."""
        stride = 0
        for digit, scale in self.terms:
            if digit.source is variable and digit.extent == variable.extent:
                stride = scale
            elif variable in Index(((digit, scale),)).sources():
                return None
        return stride

    def __add__(self, other: Index | int) -> Index:
        if isinstance(other, int):
            return Index(self.terms, self.constant + other)
        if not (self.terms and other.terms):
            return Index(self.terms or other.terms, self.constant + other.constant)
        return _normalize(self.terms + other.terms, self.constant + other.constant)

    def __mul__(self, factor: int) -> Index:
        terms = tuple((digit, scale * factor) for digit, scale in self.terms if factor)
        return Index(terms, self.constant * factor)

    def __divmod__(self, divisor: int) -> tuple[Index, Index]:
        high: list[Term] = []
        low: list[Term] = []
        for digit, scale in self.terms:
            factor, uneven = divmod(divisor, scale)
            if scale % divisor == 0:
                high.append((digit, scale // divisor))
            elif uneven or digit.extent <= factor or (digit.wraps and digit.extent % factor):
                low.append((digit, scale))
            else:
                low.append((Digit(digit.source, digit.divisor, factor), scale))
                rest = -(-digit.extent // factor)
                high.append((Digit(digit.source, digit.divisor * factor, rest), 1))
        remainder = _normalize(low, self.constant % divisor)
        if remainder.extent > divisor:  # It may carry, which only run time can tell.
            high.append((Digit(remainder, divisor, -(-remainder.extent // divisor)), 1))
            remainder = _normalize([(Digit(remainder, 1, divisor), 1)], 0)
        return _normalize(high, self.constant // divisor), remainder

    def __repr__(self) -> str:
        parts = [f"{digit}" if scale == 1 else f"{digit} * {scale}" for digit, scale in self.terms]
        return " + ".join(parts + [str(self.constant)] * (self.constant != 0 or not parts))


ZERO = Index()


def address_of(index: Sequence[Index], strides: Sequence[int]) -> Index:
    """The offset of an element, given its position along each axis."""
    return sum((i * stride for i, stride in zip(index, strides, strict=True)), ZERO)


def unflatten(position: Index, shape: Sequence[int]) -> tuple[Index, ...]:
    """The position along each axis of the element at a row-major `position`."""
    inner = []
    for extent in reversed(shape[1:]):
        position, remainder = divmod(position, extent)
        inner.append(remainder)
    return (position, *reversed(inner)) if shape else ()


def _order(term: Term) -> tuple[int, str, int, int]:
    source, divisor, extent = term[0]
    if isinstance(source, Variable):
        return source.role, "", divisor, extent
    return len(Role), repr(source), divisor, extent


def _normalize(terms: Iterable[Term], constant: int) -> Index:
    scales: dict[Digit, int] = {}
    for digit, scale in terms:
        if digit.extent > 1:
            scales[digit] = scales.get(digit, 0) + scale
    joined: list[Term] = []
    for digit, scale in sorted(scales.items(), key=_order):
        if joined:
            below, below_scale = joined[-1]
            if (
                below.source == digit.source
                and below.divisor * below.extent == digit.divisor
                and below_scale * below.extent == scale
            ):
                extent = min(below.extent * digit.extent, -(-below.source.extent // below.divisor))
                joined[-1] = (Digit(below.source, below.divisor, extent), below_scale)
                continue
        joined.append((digit, scale))
    for position, (digit, scale) in enumerate(joined):
        if isinstance(digit.source, Index) and digit.divisor == 1 and not digit.wraps:
            whole = digit.source * scale
            others = joined[:position] + joined[position + 1 :]
            return _normalize([*others, *whole.terms], constant + whole.constant)
    return Index(tuple(joined), constant)
