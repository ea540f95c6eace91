"""Decides what follows a product into its epilogue.

The product's columns are dealt into *pieces*: one for each section, or two if they are paired. Each
value that derives from the product is followed piece by piece, as positions in terms of the tile's
own loop variables. An op fuses when its inputs meet at the same positions, and so in one thread.
"""

import heapq
import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from cutlass_fuse.gemm.problem import Product
from cutlass_fuse.ir import nodes
from cutlass_fuse.ir.axes import with_axis
from cutlass_fuse.ir.cloner import IrCloner
from cutlass_fuse.ir.id_model import IdModel
from cutlass_fuse.ir.index import Index, Role, Variable
from cutlass_fuse.ir.nodes import Expr, Val
from cutlass_fuse.planner.cells import Share, Unfit, share_out
from cutlass_fuse.planner.graph import Graph
from cutlass_fuse.planner.reductions import field_dtypes
from cutlass_fuse.planner.tile_folds import Folded, as_folded, folds_behind, is_used_outside
from cutlass_fuse.planner.tile_needs import TileNeeds
from cutlass_fuse.planner.views import Element, Place, broadcast_place, is_too_deep, result_place

Piece = tuple[int, Place]  # the number of a section, and positions in terms of its variables
# For each piece of a value: the element that it is a view of, the half of the product that it is,
# or None if it is computed from its operands.
Pieces = dict[Piece, Element | int | None]

MOST_SECTIONS = 8  # Each has a copy of the epilogue's code.
_MOST_FIELDS = 16  # in one section; each takes registers, or shared memory
_MOST_PIECES = 4 * MOST_SECTIONS


@dataclass(frozen=True)
class Partition:
    """One way to deal out a product. A field left empty does nothing."""

    cuts: tuple[int, ...] = ()  # the columns at which sections start
    distance: int = 0  # pair each column with the one this far on
    partner: Val | None = None  # pair each column with the same one of this product
    batch_rows: int = 0  # make each run of this many rows a batch entry
    batch_columns: int = 0  # or each run of this many columns
    folds: bool = False  # use the results of reductions that fit in a tile


@dataclass
class Wishes:
    """Changes to the partition that would let refused ops in."""

    cuts: set[int] = field(default_factory=set)
    distances: dict[int, None] = field(default_factory=dict)
    batch_runs: dict[tuple[Role, int], None] = field(default_factory=dict)
    folds: bool = False


class Region:
    """All that can be computed from the accumulators of one product, under one partition.

    `planned` is the set of products that run before it.
    """

    def __init__(
        self, root: Val, product: Product, partition: Partition, graph: Graph, planned: int
    ) -> None:
        self.product = product
        self.partition = partition
        self.roots = [root] if partition.partner is None else [root, partition.partner]
        self.pieces: dict[Val, Pieces] = {value: {} for value in self.roots}
        self.reductions: dict[Val, list[list[Share]]] = {}  # those that leave partial results
        self.folds: dict[Element, tuple[int, Folded]] = {}  # with the number of the section
        self.uses_folds: set[Val] = set()
        self.refusals: dict[Val, tuple[Expr, str]] = {}  # by input: the first op refused, and why
        self.wishes = Wishes()
        self._graph = graph
        self._planned = planned
        self._reads_tiles: set[Val] = set()
        self._fold_columns = 0
        self._fields: Counter[int] = Counter()  # of partial results, by section

        self.halves = 2 if partition.distance or partition.partner else 1
        self.batch = Variable(Role.BATCH, product.batch if product.offsets is None else 1)
        self.row = Variable(Role.ROW, product.size.m)
        self._pair_width = 2 if partition.distance else 1
        edges = [
            *(cut // self._pair_width for cut in (0, *partition.cuts)),
            product.size.n // self.halves,
        ]
        self.starts = edges[:-1]
        self.columns = [
            Variable(Role.COLUMN, end - start) for start, end in itertools.pairwise(edges)
        ]
        for section, half, (value, place) in self.accumulators(Index.of(self.batch)):
            self.pieces[value][section, place] = half
        self._grow()

    @property
    def needs(self) -> TileNeeds:
        is_adjacent = self.halves > len(self.product.b)
        return TileNeeds(self.halves, is_adjacent, self._fold_columns, tuple(self.starts))

    def accumulators(self, batch: Index) -> Iterator[tuple[int, int, Element]]:
        """For each section and half, the element of the product that a thread holds."""
        partition, row = self.partition, Index.of(self.row)
        for section, (start, variable) in enumerate(zip(self.starts, self.columns, strict=True)):
            column = Index.of(variable)
            if partition.distance:
                run, within = divmod(column, partition.distance)
                column = run * (2 * partition.distance) + within
            if self.roots[0].ndim == 3:
                rows: Place = (batch, row)
            elif partition.batch_columns:
                rows, column = (row,), batch * partition.batch_columns + column
            else:
                rows = (batch * self.row.extent + row,)
            for half in range(self.halves):
                first = start * self._pair_width + half * partition.distance
                yield section, half, (self.roots[half % len(self.roots)], (*rows, column + first))

    def _grow(self) -> None:
        """Takes in every op that fits, in running order."""
        graph = self._graph
        waiting: dict[int, Expr] = {}
        order: list[int] = []

        def follow(value: Val) -> None:
            for use in graph.uses(value):
                if use.output.number not in waiting and not isinstance(use, nodes.MatmulOp):
                    waiting[use.output.number] = use
                    heapq.heappush(order, use.output.number)

        for root in self.roots:
            follow(root)
        while order:
            expr = waiting[heapq.heappop(order)]
            derived = [value for value in expr.inputs if value in self.pieces]
            found = self._admit(expr, derived)
            found = self._check_others(expr, found) or found
            if isinstance(found, str):
                for value in derived:
                    self.refusals.setdefault(value, (expr, found))
            elif found is not None:
                if self._reads_tiles.intersection(derived) or self._reads_a_tile(expr, found):
                    self._reads_tiles.update(expr.outputs)
                for value in expr.outputs:
                    self.pieces[value] = found
                    follow(value)
        for value in {value for value, _ in self.folds}:
            if not is_used_outside(value, self.pieces, graph):
                del self.reductions[value]

    def _check_others(self, expr: Expr, pieces: Pieces | str | None) -> str | None:
        """Why the inputs that are not in the region cannot be had when this product runs."""
        graph, unplanned = self._graph, ~self._planned
        late = [
            x for x in expr.inputs if x not in self.pieces and graph.products_behind(x) & unplanned
        ]
        own = sum(graph.bit[root] for root in self.roots)
        if any(graph.products_behind(value) & unplanned & ~own for value in late):
            return "it also needs a later product"
        if not late:
            return None
        refusal = "it also needs a value that no tile has alone, such as a whole reduction"
        if not isinstance(pieces, dict) or not isinstance(expr, nodes.Pointwise):
            return refusal
        self.wishes.folds = True
        columns = 0
        for (section, place), value in itertools.product(pieces, late):
            used = folds_behind(value, broadcast_place(value, place), self.folds, graph, unplanned)
            if used is None or any(self.folds[element][0] != section for element in used):
                return refusal
            columns = max(columns, *(self.folds[element][1].columns for element in used))
        self._fold_columns = max(self._fold_columns, columns)
        self.uses_folds.add(expr.output)
        return None

    def _reads_a_tile(self, expr: Expr, pieces: Pieces) -> bool:
        """Whether an input from outside the region may differ in every row and column."""
        if not self.partition.folds or isinstance(expr, nodes.GatherOp):
            return self.partition.folds
        others = [x for x in expr.inputs if x not in self.pieces and x.shape]
        return any(
            {self.row, self.columns[section]}
            <= {source for index in broadcast_place(value, place) for source in index.sources()}
            for value in others
            if not self._graph.products_behind(value) & ~self._planned
            for section, place in pieces
        )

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
                moved: Pieces = {(s, result_place(expr, at)): (source, at) for s, at in pieces}
                is_long = any(is_too_deep(place) for _, place in moved)
                return "it follows too many reshapes across axes" if is_long else moved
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
            self.wishes.batch_runs.update(dict.fromkeys(found.batch_runs))
            return found.reason
        counts = self._fields + Counter(
            share.section
            for shares in found
            for share in shares
            for _ in field_dtypes(expr.kind, expr.output.dtype)
        )
        if max(counts.values()) > _MOST_FIELDS:
            return "the epilogue has no room for more reductions"
        self._fields = counts
        self.reductions[expr.output] = found
        if self.partition.folds and expr.inputs[0] not in self._reads_tiles:
            for shares in found:
                section = shares[0].section
                if folded := as_folded(expr, shares, self.starts[section], self.halves):
                    self.folds[expr.output, shares[0].kept] = section, folded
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
