"""Reductions whose results are used in the very tile that computes them, as in a norm by head."""

from collections.abc import Container
from dataclasses import dataclass

from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.index import Role
from cutlass_fuse.ir.nodes import Val
from cutlass_fuse.planner.cells import CELL, Share
from cutlass_fuse.planner.graph import Graph
from cutlass_fuse.planner.reductions import POSITIONS
from cutlass_fuse.planner.views import Element, Place, broadcast_place, is_too_deep, source_place

_WIDEST_TILE = 256
_MOST_STEPS = 64  # from a fold to its use; a norm takes five or six

# The two halves of a pair are joined by one of these before they are folded.
JOINS = {"sum": ops.ADD, "amax": ops.MAXIMUM, "amin": ops.MINIMUM}
_ELEMENTWISE = (nodes.ViewOp, nodes.Pointwise, nodes.CastOp)


@dataclass(frozen=True)
class Folded:
    """One element of a reduction: that of `parts`, over a run of `columns` columns of one row."""

    kind: nodes.Reduction
    columns: int
    parts: tuple[Element, ...]


def as_folded(
    expr: nodes.ReductionOp, shares: list[Share], start: int, halves: int
) -> Folded | None:
    """The fold, if one tile can hold all of these shares. `start` is that of their section."""
    first = shares[0]
    if (
        expr.kind in POSITIONS
        or (len(shares) > 1 and expr.kind not in JOINS)
        or any(share.rest or share.runs != first.runs for share in shares)
        or [variable.role for variable in first.runs] != [Role.COLUMN]
    ):
        return None
    ((variable, run),) = first.runs.items()
    columns = max(CELL, 1 << (run - 1).bit_length())
    if columns * halves > _WIDEST_TILE or start % columns or run not in (columns, variable.extent):
        return None
    return Folded(expr.kind, columns, tuple((expr.inputs[0], share.place) for share in shares))


def folds_behind(
    value: Val, place: Place, folds: Container[Element], graph: Graph, unplanned: int
) -> set[Element] | None:
    """The folds that an element is computed from, if it needs no more of unplanned products."""
    found: set[Element] = set()
    seen = set()
    pending = [(value, place)]
    while pending:
        value, place = element = pending.pop()
        expr = value.definition
        if element in seen or not graph.products_behind(value) & unplanned:
            continue
        seen.add(element)
        if element in folds:
            found.add(element)
        elif not isinstance(expr, _ELEMENTWISE) or len(seen) > _MOST_STEPS or is_too_deep(place):
            return None
        elif isinstance(expr, nodes.ViewOp):
            pending.append((expr.inputs[0], source_place(expr, place)))
        else:
            pending.extend((operand, broadcast_place(operand, place)) for operand in expr.inputs)
    return found


def is_used_outside(reduction: Val, region: Container[Val], graph: Graph) -> bool:
    """Whether anything but the values of the region needs the reduction."""
    seen = {reduction}
    pending = [reduction]
    while pending:
        value = pending.pop()
        uses = [use for use in graph.uses(value) if use.output not in region]
        if value in graph.outputs or not all(isinstance(use, _ELEMENTWISE) for use in uses):
            return True
        pending.extend({use.output for use in uses} - seen)
        seen.update(use.output for use in uses)
    return False
