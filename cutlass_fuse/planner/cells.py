"""Reductions inside an epilogue: each tile reduces cells of itself, and a pass combines them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from cutlass_fuse.gemm.tiling import ceil_div
from cutlass_fuse.ir.axes import without_axes
from cutlass_fuse.ir.index import ZERO, Digit, Index, Role, Variable
from cutlass_fuse.ir.nodes import ReductionOp
from cutlass_fuse.planner.reductions import POSITIONS
from cutlass_fuse.planner.views import Place

CELL = 64  # Rows that one group of threads holds together; every tile has whole cells.
_LEAST_BATCH_RUN = 48  # Shorter entries would waste more of their tiles than fusing saves.


@dataclass(frozen=True)
class Share:
    """What one piece of a reduction's input gives to the result.

    The reduction covers the low `runs[variable]` values of the row or column, which a tile can
    fold. It covers the digits in `rest` too, and those are left to the finishing pass.
    """

    section: int
    place: Place
    kept: Place
    runs: dict[Variable, int]
    rest: list[Digit]

    def slot(self, spans: dict[Role, int]) -> tuple[Index, int]:
        """Which of its result's partials an element goes to, and how many there are."""
        slot, count = ZERO, 1
        for variable, run in self.runs.items():
            span = spans[variable.role]
            cells = ceil_div(run, span)
            # A lone cell keeps its term, so that small problems run the same code as large ones.
            extent = max(cells, 2) if run == variable.extent else cells
            slot += Index(((Digit(variable, span, extent), count),) * (extent > 1))
            count *= cells
        for digit in self.rest:
            slot += Index(((digit, count),))
            count *= digit.extent
        return slot, count


@dataclass(frozen=True)
class Unfit:
    """Why a reduction stays out. It would fit if one of these runs were a batch entry."""

    reason: str
    batch_runs: Sequence[tuple[Role, int]] = ()


def share_out(
    expr: ReductionOp,
    pieces: Sequence[tuple[int, Place]],
    variables: Sequence[tuple[Variable, Variable, Variable]],
    starts: Sequence[int],
    is_grouped: bool,
) -> list[list[Share]] | Unfit:
    """The shares of the pieces, grouped by the part of the result that they give to.

    `variables` has the batch, row and column of each section, and `starts` its first column.
    """
    uneven = Unfit("the elements it reduces are spread unevenly over the tiles")
    groups: dict[Place, list[Share]] = {}
    for section, place in pieces:
        batch, row, column = variables[section]
        digits = [digit for index in place for digit, _ in index.terms]
        if not all(isinstance(digit.source, Variable) for digit in digits) or (
            math.prod(digit.extent for digit in digits) != batch.extent * row.extent * column.extent
        ):
            return uneven
        rest = [digit for axis in expr.axes for digit, _ in place[axis].terms]
        runs, batch_runs = {}, []
        for variable, is_aligned in ((column, starts[section] % CELL == 0), (row, not is_grouped)):
            run, low = 1, []
            for digit in sorted(rest, key=lambda each: each.divisor):
                if digit.source is variable and digit.divisor == run:
                    run *= digit.extent
                    low.append(digit)
            if run > 1 and is_aligned and (run == variable.extent or run % CELL == 0):
                runs[variable] = run
                rest = [digit for digit in rest if digit not in low]
            elif run >= _LEAST_BATCH_RUN and variable.extent % run == 0:
                batch_runs.append((variable.role, run))
        if not runs:
            return Unfit("no tile holds a whole run of the elements it reduces", batch_runs)
        if expr.kind in POSITIONS:
            counted = [place[axis] for axis in expr.axes if place[axis] != ZERO]
            if len(pieces) > 1 or counted != [Index.of(next(iter(runs)))] or len(runs) > 1:
                return Unfit("it counts positions along something other than rows or columns")
        kept = without_axes(place, expr.axes)
        groups.setdefault(kept, []).append(Share(section, place, kept, runs, rest))
    covered = sum(math.prod(d.extent for index in kept for d, _ in index.terms) for kept in groups)
    if covered != expr.output.numel or len(set(map(_outline, groups.values()))) > 1:
        return uneven
    return list(groups.values())


def _outline(shares: list[Share]) -> str:
    """Equal for groups that have equally many partials, whatever the tile."""
    return str([([*share.runs.items()], [d.extent for d in share.rest]) for share in shares])
