"""Decides what follows a product into its epilogue.

The product's columns are dealt into *pieces*: one for each section, or two if they are paired. Each
value that derives from the product is followed piece by piece, as positions in terms of the tile's
own loop variables. An op fuses when its inputs meet at the same positions, and so in one thread.
"""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cutlass_fuse.gemm.problem import Product
from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.id_model import IdModel
from cutlass_fuse.ir.index import Index, Role, Variable
from cutlass_fuse.ir.nodes import Expr, Val
from cutlass_fuse.planner.cells import Share, Unfit, share_out
from cutlass_fuse.planner.graph import Graph
from cutlass_fuse.planner.views import Element, Place, result_place, with_axis

Piece = tuple[int, Place]  # the number of a section, and positions in terms of its variables
# For each piece of a value: the element that it is a view of, the half of the product that it is,
# or None if it is computed from its operands.
Pieces = dict[Piece, Element | int | None]

MOST_SECTIONS = 8  # Each has a copy of the epilogue's code.
_MOST_PIECES = 4 * MOST_SECTIONS


@dataclass(frozen=True)
class Partition:
    """One way to deal out a product. A field left empty does nothing."""

    cuts: tuple[int, ...] = ()  # the columns at which sections start
    distance: int = 0  # pair each column with the one this far on
    partner: Val | None = None  # pair each column with the same one of this product
    batch_rows: int = 0  # make each run of this many rows a batch entry


@dataclass
class Wishes:
    """Changes to the partition that would let refused ops in."""

    cuts: set[int] = field(default_factory=set)
    distances: dict[int, None] = field(default_factory=dict)
    batch_rows: dict[int, None] = field(default_factory=dict)


class Region:
    """All that can be computed from the accumulators of one product, under one partition."""

    def __init__(self, root: Val, product: Product, partition: Partition) -> None:
        self.product = product
        self.partition = partition
        self.roots = [root] if partition.partner is None else [root, partition.partner]
        self.pieces: dict[Val, Pieces] = {value: {} for value in self.roots}
        self.reductions: dict[Val, list[list[Share]]] = {}
        self.refusals: dict[Val, tuple[Expr, str]] = {}  # by input: the first op refused, and why
        self.wishes = Wishes()

        self.batch = Variable(Role.BATCH, product.batch if product.offsets is None else 1)
        self.row = Variable(Role.ROW, product.size.m)
        self._pair_width = 2 if partition.distance else 1
        edges = [edge // self._pair_width for edge in (0, *partition.cuts, root.shape[-1])]
        self.starts = edges[:-1]
        self.columns = [
            Variable(Role.COLUMN, end - start) for start, end in itertools.pairwise(edges)
        ]
        rows = self.rows_of(Index.of(self.batch), root)
        for section, (start, variable) in enumerate(zip(self.starts, self.columns, strict=True)):
            column = Index.of(variable)
            if partition.distance:
                run, within = divmod(column, partition.distance)
                column = run * (2 * partition.distance) + within
            for half in range(len(product.b)):
                first = start * self._pair_width + half * partition.distance
                holder = self.roots[half % len(self.roots)]
                self.pieces[holder][section, (*rows, column + first)] = half

    def rows_of(self, batch: Index, root: Val) -> Place:
        """The position along all axes of the product but the last."""
        row = Index.of(self.row)
        return (batch, row) if root.ndim == 3 else (batch * self.row.extent + row,)

    def grow(self, graph: Graph, planned: int) -> None:
        """Takes in every op that fits. `planned` is the set of products that have already run."""
        waiting: dict[int, Expr] = {}
        order: list[int] = []

        def follow(value: Val) -> None:
            for use in graph.uses(value):
                if use.output.number not in waiting and not isinstance(use, nodes.MatmulOp):
                    waiting[use.output.number] = use
                    heapq.heappush(order, use.output.number)

        own = sum(graph.bit[root] for root in self.roots)
        for root in self.roots:
            follow(root)
        while order:
            expr = waiting[heapq.heappop(order)]
            derived = [value for value in expr.inputs if value in self.pieces]
            behind = 0
            for value in expr.inputs:
                behind |= 0 if value in self.pieces else graph.products_behind(value) & ~planned
            found: Pieces | str | None
            if behind & own:
                found = "it also needs a value that no tile has alone, such as a whole reduction"
            elif behind:
                found = "it also needs a later product"
            else:
                found = self._admit(expr, derived)
            if isinstance(found, str):
                for value in derived:
                    self.refusals.setdefault(value, (expr, found))
            elif found is not None:
                for value in expr.outputs:
                    self.pieces[value] = found
                    follow(value)

    def _admit(self, expr: Expr, derived: list[Val]) -> Pieces | str | None:
        """The pieces of the result, why there are none, or None for a reduction that fits."""
        source = derived[0]
        pieces = self.pieces[source]
        match expr:
            case nodes.ReductionOp():
                return self._reduction(expr, list(pieces))
            case nodes.SliceOp():
                return self._slice(expr)
            case nodes.CatOp():
                return self._cat(expr, derived)
            case nodes.GatherOp() if expr.inputs[0] in derived:
                return "it reads the product at positions that depend on data"
            case nodes.ViewOp() if not isinstance(expr, nodes.ExpandOp):
                return {(s, result_place(expr, place)): (source, place) for s, place in pieces}
        if any(value.shape != expr.output.shape for value in derived):
            return "it repeats each element of the product"
        if any(self.pieces[value].keys() != pieces.keys() for value in derived[1:]):
            if self._self_maps(expr):
                return "it self-maps: it lays one axis of the product along another"
            return "it combines elements of the product that lie in different threads"
        return dict.fromkeys(pieces)

    def _self_maps(self, expr: Expr) -> bool:
        cloner = IrCloner()
        outside = [x for value in [*self.pieces, expr.output] for x in value.operands]
        for value in [*self.roots, *(x for x in outside if x not in self.pieces)]:
            cloner.copies[value] = cloner.builder.input(value.dtype, value.shape)
        cloner.clone(expr.output)
        return IdModel(cloner.builder.fusion).has_self_mapping()

    def _reduction(self, expr: nodes.ReductionOp, pieces: Sequence[Piece]) -> str | None:
        variables = [(self.batch, self.row, column) for column in self.columns]
        found = share_out(expr, pieces, variables, self.starts, self.product.offsets is not None)
        if isinstance(found, Unfit):
            if found.batch_rows:
                self.wishes.batch_rows[found.batch_rows] = None
            return found.reason
        self.reductions[expr.output] = found
        return None

    def _cat(self, expr: nodes.CatOp, derived: list[Val]) -> Pieces | str:
        if len(derived) < len(expr.inputs):
            return "it joins the product to something else"
        result: Pieces = {}
        start = 0
        for part in expr.inputs:
            for section, place in self.pieces[part]:
                result[section, with_axis(place, expr.axis, place[expr.axis] + start)] = part, place
            start += part.shape[expr.axis]
        return result if len(result) <= _MOST_PIECES else "it joins too many parts"

    def _slice(self, expr: nodes.SliceOp) -> Pieces | str:
        """Keeps the pieces that lie wholly inside. One that lies partly inside refuses the op."""
        (source,), axis = expr.inputs, expr.axis
        length = expr.output.shape[axis]
        step = expr.step if length > 1 else 1
        first, phase = divmod(expr.start, step)
        result: Pieces = {}
        is_whole = True
        for section, place in self.pieces[source]:
            position, remainder = divmod(place[axis], step)
            is_outside = position.extent <= first or position.constant >= first + length
            if is_outside or not remainder.constant <= phase < remainder.extent:
                continue
            if remainder.terms or position.constant < first or position.extent > first + length:
                is_whole = False
                self.wishes.cuts.update(self._cuts(expr, section, place[axis]))
                self.wishes.distances.update(dict.fromkeys(self._distances(expr, place[axis])))
            else:
                result[section, with_axis(place, axis, position + -first)] = source, place
        return result if is_whole else "it takes part of each tile"

    def _cuts(self, expr: nodes.SliceOp, section: int, index: Index) -> Iterator[int]:
        """The columns at which the slice begins and ends, if it takes a range of columns."""
        digit, scale = max(index.terms, key=lambda term: term[1])
        if digit.source is self.columns[section] and not digit.wraps:
            last = expr.start + (expr.output.shape[expr.axis] - 1) * expr.step
            for edge in (expr.start, last + 1):
                count, uneven = divmod(edge - index.constant, scale)
                if 0 < count < digit.extent and not uneven:
                    yield (self.starts[section] + count * digit.divisor) * self._pair_width

    def _distances(self, expr: nodes.SliceOp, index: Index) -> Iterator[int]:
        """How far apart the columns of a pair are, if the slice takes one member of each."""
        length = expr.output.shape[expr.axis]
        if 2 * length == expr.inputs[0].shape[expr.axis] and len(index.terms) == 1:
            ((digit, _),) = index.terms
            if digit.source in self.columns:
                yield digit.divisor * (length if expr.step == 1 else 1)
