"""Turns an element of a tensor into the scalar program that computes it."""

import math
from collections import Counter
from collections.abc import Generator

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import nodes, ops, program
from cutlass_fuse.ir.axes import with_axis
from cutlass_fuse.ir.index import Index, Lookup
from cutlass_fuse.ir.nodes import Expr, Val
from cutlass_fuse.ir.simplify import SimplifyingIrBuilder
from cutlass_fuse.planner.memory import Home, Memory
from cutlass_fuse.planner.tile_folds import JOINS, Folded
from cutlass_fuse.planner.views import Element, Place, broadcast_place, is_too_deep, source_place

# A visit asks for the elements it needs, and is sent their scalars. A stack of visits stands in
# for recursion, which a long program would exhaust.
Visit = Generator[Element, Val, Val]

# What an epilogue knows of each element that derives from its product: which half of the product it
# is, the element that it is a view of, the fold that gives it, or None if it has to be computed.
Held = dict[Element, int | Element | Folded | None]

# A value is recomputed at each place it is read at. Past this many, storing it is cheaper, and
# keeps a program that doubles its reads at every step from growing exponentially.
_MOST_RECOMPUTATIONS = 8


class Lowering:
    """Follows elements back through views and pointwise ops, until it reaches memory.

    What must first be computed by another kernel is listed in `missing`, and then the program that
    was built is of no use.
    """

    def __init__(
        self,
        memory: Memory,
        builder: SimplifyingIrBuilder,
        held: Held | None = None,
    ) -> None:
        self.memory = memory
        self.builder = builder
        self.missing: dict[Val, Place] = {}
        self._held = held or {}
        self._scalars: dict[Element, Val] = {}
        self._computations: Counter[Val] = Counter()

    def scalar(self, value: Val, place: Place) -> Val:
        result = self._scalars.get((value, place))
        stack = [] if result is not None else [((value, place), self._visit(value, place))]
        while stack:
            element, visit = stack[-1]
            try:
                wanted = next(visit) if result is None else visit.send(result)
            except StopIteration as stop:
                result = self._scalars[element] = stop.value
                stop.value.label = stop.value.label or element[0].label
                stack.pop()
                continue
            result = self._scalars.get(wanted)
            if result is None:
                stack.append((wanted, self._visit(*wanted)))
        assert result is not None
        return result

    def store(self, value: Val, place: Place, home: Home, is_used: bool = False) -> program.Store:
        """If the value `is_used` by more code, storing it rounded frees the unrounded register."""
        scalar = self.scalar(value, place)
        if isinstance(scalar.definition, nodes.CastOp) and not is_used:
            # The store rounds anyway, and does it two elements at a time.
            (source,) = scalar.operands
            if scalar.dtype is home.buffer.dtype and source.dtype.compute is scalar.dtype.compute:
                scalar = source
        return program.Store(home.buffer, home.address(place), (scalar,))

    def reduction(self, expr: nodes.ReductionOp, place: Place) -> Visit:
        """An element of a reduction that is not in memory. A pass may know better."""
        yield from ()
        return self.lacking(expr.output, place)

    def lacking(self, value: Val, place: Place) -> Val:
        self.missing.setdefault(value, place)
        return self.builder.input(value.dtype)

    def _visit(self, value: Val, place: Place) -> Visit:
        memory, builder, expr = self.memory, self.builder, value.definition
        if value in memory.stored:
            home = memory.stored[value]
            address = home.address(place)
            load = program.Load(home.buffer, address, inputs=_looked_up(address))
            return builder.define(load, home.buffer.dtype)
        if value in memory.replaced:
            return (yield memory.replaced[value], place)
        if expr is None:
            return builder.define(program.Argument(memory.numbers[value]), value.dtype)
        if self._held and (value, place) in self._held:
            origin = self._held[value, place]
            if isinstance(origin, int):
                return builder.define(program.Accumulator(origin), value.dtype.compute)
            if isinstance(origin, Folded):
                return (yield from self._fold(origin, value.dtype))
            if origin is not None:
                return (yield origin)
        elif expr.inputs and not isinstance(expr, nodes.ViewOp):
            self._computations[value] += 1
            if self._computations[value] > _MOST_RECOMPUTATIONS:
                return self.lacking(value, place)
        match expr:
            case nodes.ViewOp():
                return (yield expr.inputs[0], self._named(source_place(expr, place)))
            case nodes.Constant(number, varies):
                return builder.constant(number, value.dtype, varies)
            case nodes.IotaOp():
                return self._position(place[0], value.dtype)
            case nodes.CatOp():
                return (yield from self._cat(expr, place))
            case nodes.GatherOp():
                return (yield from self._gather(expr, place))
            case nodes.ReductionOp():
                return (yield from self.reduction(expr, place))
        operands = []
        for operand in expr.inputs:
            operands.append((yield operand, broadcast_place(operand, place)))
        return self._elementwise(expr, value, operands)

    def _elementwise(self, expr: Expr, value: Val, operands: list[Val]) -> Val:
        self.builder.location = expr.location
        if isinstance(expr, nodes.Pointwise):
            return self.builder.pointwise(expr.op, *operands, dtype=value.dtype)
        if isinstance(expr, nodes.LoopOp):
            return self.builder.loop(expr.body, operands, expr.unroll)[expr.outputs.index(value)]
        assert isinstance(expr, nodes.CastOp), "products are planned before what uses them"
        return self.builder.cast(operands[0], value.dtype)

    def _fold(self, folded: Folded, dtype: DType) -> Visit:
        joined = yield folded.parts[0]
        for part in folded.parts[1:]:
            joined = self.builder.pointwise(JOINS[folded.kind], joined, (yield part))
        fold = program.TileFold(folded.kind, folded.columns, inputs=(joined,))
        return self.builder.define(fold, dtype)

    def _position(self, index: Index, dtype: DType) -> Val:
        if not index.terms:
            return self.builder.constant(index.constant, dtype, varies=index.constant > 1)
        counted = DType.i32 if index.extent < 2**31 else DType.i64
        position = self.builder.define(program.Position(index, inputs=_looked_up(index)), counted)
        return self.builder.cast(position, dtype)

    def _named(self, place: Place) -> Place:
        """Positions that have grown long become scalars, which are computed once."""
        if not is_too_deep(place):
            return place
        return tuple(
            Index.of(Lookup(self._position(at, DType.i64), at.extent)) if at.depth else at
            for at in place
        )

    def _size(self, size: int, dtype: DType) -> Val:
        return self.builder.constant(size, dtype, varies=True)

    def _clamped(self, position: Val, extent: int) -> Val:
        builder, dtype = self.builder, position.dtype
        position = builder.pointwise(ops.MAXIMUM, position, builder.constant(0, dtype))
        return builder.pointwise(ops.MINIMUM, position, self._size(extent - 1, dtype))

    def _cat(self, expr: nodes.CatOp, place: Place) -> Visit:
        """Reads every part that the position may fall in, at a place within it, and selects."""
        builder, index = self.builder, place[expr.axis]
        lengths = {part.shape[expr.axis] for part in expr.inputs}
        result, start = None, 0
        for number, part in enumerate(expr.inputs):
            length = part.shape[expr.axis]
            first, start = start, start + length
            if index.extent <= first or index.constant >= start:
                continue
            if first <= index.constant and index.extent <= start:
                return (yield part, with_axis(place, expr.axis, index + -first))
            if len(lengths) == 1:
                which, local = divmod(index, length)
                position, least = self._position(which, DType.i32), number
                threshold = builder.constant(least, DType.i32)
            else:
                position, threshold = self._position(index, DType.i64), self._size(first, DType.i64)
                inside = self._clamped(builder.pointwise(ops.SUB, position, threshold), length)
                local = Index.of(Lookup(inside, length))
            scalar = yield part, with_axis(place, expr.axis, local)
            if result is not None:
                reached = builder.pointwise(ops.GE, position, threshold)
                scalar = builder.pointwise(ops.WHERE, reached, scalar, result)
            result = scalar
        assert result is not None
        return result

    def _gather(self, expr: nodes.GatherOp, place: Place) -> Visit:
        builder = self.builder
        source, indices = expr.inputs
        extent = source.shape[expr.axis]
        position = builder.cast((yield indices, place), DType.i64)
        inside = self._clamped(position, extent)
        scalar = yield source, with_axis(place, expr.axis, Index.of(Lookup(inside, extent)))
        absent = builder.constant(math.nan if scalar.dtype.kind == "float" else 0, scalar.dtype)
        is_inside = builder.pointwise(ops.EQ, position, inside)
        return builder.pointwise(ops.WHERE, is_inside, scalar, absent)


def _looked_up(index: Index) -> tuple[Val, ...]:
    return tuple(source.value for source in index.sources() if isinstance(source, Lookup))
