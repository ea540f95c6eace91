"""Symbolic result shapes, for a tracer that knows only concrete ones.

The function is traced at a few other sizes, and each extent is fitted as a product or a sum of
affine terms. What does not fit is specialised. The operators check every real call against it.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import torch

Size = Any  # an int or a torch.SymInt
Extents = Sequence[int]
# Gives the results' extents for the arguments' extents, or None if the function refuses those.
Measure = Callable[[list[int]], Extents | None]

_UNKNOWN_SIZE = 64  # stands in for one that depends on data


def example_of(size: Size) -> int:
    """The value in the call being compiled. Unlike `int(size)`, this adds no guard."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    return _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


def symbolic_extents(sizes: Sequence[Size], measure: Measure) -> list[Size]:
    examples = [example_of(size) for size in sizes]

    def probe(changes: dict[tuple[int, ...], int]) -> Extents | None:
        changed = {position: value for group, value in changes.items() for position in group}
        return measure([changed.get(position, n) for position, n in enumerate(examples)])

    base = probe({})
    assert base is not None
    doubled = _free_groups(sizes, lambda group: probe({group: 2 * examples[group[0]]}), len(base))
    starts = {group: examples[group[0]] for group in doubled}
    trials = [{group: value} for group, n in starts.items() for value in (2, n + 1, 3 * n, 64 * n)]
    trials.append({group: (2 + i) * n for i, (group, n) in enumerate(starts.items())})
    checks = [(starts | trial, probe(trial)) for trial in trials]
    symbols = [sizes[group[0]] for group in starts]

    extents = []
    for axis, extent in enumerate(base):
        lines = [(n, Fraction(doubled[group][axis] - extent, n)) for group, n in starts.items()]
        for formula in (_product, _sum):
            if all(
                len(found) == len(base) and formula(extent, lines, [*at.values()]) == found[axis]
                for at, found in checks
                if found is not None
            ):
                extents.append(formula(extent, lines, symbols))
                break
        else:
            _specialise(symbols)
            return list(base)
    return extents


def _specialise(sizes: Sequence[Size]) -> None:
    for size in sizes:
        int(size)  # torch now guards on the value.


def _free_groups(
    sizes: Sequence[Size], double: Callable[[tuple[int, ...]], Extents | None], count: int
) -> dict[tuple[int, ...], Extents]:
    """The positions of sizes that can change together, with the extents when they are doubled."""
    by_symbol: dict[str, tuple[int, ...]] = defaultdict(tuple)
    for position, size in enumerate(sizes):
        if isinstance(size, torch.SymInt):
            by_symbol[str(size)] += (position,)
    free = {}
    by_value: dict[int, tuple[int, ...]] = defaultdict(tuple)

    def admit(group: tuple[int, ...]) -> bool:
        found = double(group) if example_of(sizes[group[0]]) else None
        if found is not None and len(found) == count:
            free[group] = found
        return group in free

    for group in by_symbol.values():
        if not admit(group):
            by_value[example_of(sizes[group[0]])] += group
    for group in by_value.values():  # Two symbols may have to be equal, like an M and a residual's.
        if admit(group):
            for position in group:
                torch._check(sizes[position] == sizes[group[0]])  # type: ignore[no-untyped-call]
        else:
            _specialise([sizes[position] for position in group])
    return free


Lines = Sequence[tuple[int, Fraction]]  # for each size: its example, and the extent's slope in it


def _product(extent: int, lines: Lines, sizes: Sequence[Size]) -> Size:
    """Such as `batch * (length - 1)` or `width // 2`."""
    result, scale = 1, Fraction(extent)
    for (start, slope), size in zip(lines, sizes, strict=True):
        if slope and extent:
            shift = extent / slope - start
            result *= size * shift.denominator + shift.numerator
            scale /= start * shift.denominator + shift.numerator
    return result * scale.numerator // scale.denominator


def _sum(extent: int, lines: Lines, sizes: Sequence[Size]) -> Size:
    """Such as `past + length`."""
    denominator = math.lcm(*(slope.denominator for _, slope in lines))
    terms = (int(s * denominator) * (size - n) for (n, s), size in zip(lines, sizes, strict=True))
    return sum(terms, extent * denominator) // denominator
