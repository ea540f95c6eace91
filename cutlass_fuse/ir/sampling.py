"""Builds the small program that computes only some elements of a value.

A sample is chosen axis by axis: rows 3 and 70 with columns 5 and 9 are four elements. Each value
on the way is then needed on such a grid too. For `(x @ w.T).sum(-1)` at rows 3 and 70, that is
two rows of `x`, all of `w`, and two rows of the product.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.axes import with_axis, without_axes
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.evaluator import Array, Disturb, evaluate
from cutlass_fuse.ir.nodes import Expr, Fusion, Shape, Val

Positions = NDArray[np.int64]
# For each axis, ascending positions; or None for all of them.
Grid = tuple[Positions | None, ...]
# Gives the elements of one of the fusion's inputs on a grid.
Source = Callable[[Val, Grid], Array]

_MOST_RESHAPED = 2**24  # elements that are followed through a reshape one by one


def shape_of(grid: Grid, shape: Shape) -> Shape:
    return tuple(n if along is None else len(along) for along, n in zip(grid, shape, strict=True))


def positions_of(grid: Grid, shape: Shape) -> list[Positions]:
    return [np.arange(n) if along is None else along for along, n in zip(grid, shape, strict=True)]


@dataclass(frozen=True)
class Sample:
    """`fusion` has one output. Each of its inputs is part of an original input, or positions."""

    fusion: Fusion
    inputs: Sequence[tuple[Val, Grid] | Positions]

    def evaluate(self, source: Source, disturb: Disturb | None = None) -> Array:
        arrays = [source(*each) if isinstance(each, tuple) else each for each in self.inputs]
        return evaluate(self.fusion, arrays, disturb)[0]


def sample(value: Val, grid: Grid) -> Sample:
    exprs = nodes.exprs_for([value])
    sampler = _Sampler()
    sampler.need(value, grid)
    for expr in reversed(exprs):
        for operand, needed in zip(expr.inputs, sampler.operand_grids(expr), strict=True):
            sampler.need(operand, needed)
    for expr in exprs:
        sampler.build(expr)
    sampler.builder.fusion.outputs = [sampler.part(value, grid)]
    return Sample(sampler.builder.fusion, sampler.inputs)


def _key(value: Val) -> Val:
    """A loop computes all of its outputs on one grid."""
    return value if value.definition is None else value.definition.output


def _broadcast(grid: Grid, operand: Val) -> Grid:
    return tuple(None if n == 1 else along for along, n in zip(grid, operand.shape, strict=False))


def _inserted(grid: Grid, axes: Sequence[int]) -> Grid:
    """With whole axes at these positions of the result."""
    kept = iter(grid)
    return tuple(None if axis in axes else next(kept) for axis in range(len(grid) + len(axes)))


def _reshaped(expr: Expr, grid: Grid) -> tuple[Positions, ...] | None:
    """Where each element of the grid lies in a reshape's input. None if there are too many."""
    shape = expr.output.shape
    if all(along is None for along in grid) or math.prod(shape_of(grid, shape)) > _MOST_RESHAPED:
        return None
    flat = np.ravel_multi_index(np.ix_(*positions_of(grid, shape)), shape)
    return np.unravel_index(flat.reshape(-1), expr.inputs[0].shape)


class _Sampler:
    def __init__(self) -> None:
        self.builder = IrBuilder()
        self.inputs: list[tuple[Val, Grid] | Positions] = []
        self._grids: dict[Val, Grid] = {}
        self._parts: dict[Val, Val] = {}

    def need(self, value: Val, grid: Grid) -> None:
        """Widens the value's grid until it holds `grid`, and at least one element."""
        held = self._grids.get(_key(value)) or tuple(
            along if along is None or len(along) else np.zeros(1, np.int64) for along in grid
        )
        unions = (
            None if old is None or new is None else np.union1d(old, new)
            for old, new in zip(held, grid, strict=True)
        )
        self._grids[_key(value)] = tuple(
            None if along is None or len(along) == extent else along
            for along, extent in zip(unions, value.shape, strict=True)
        )

    def operand_grids(self, expr: Expr) -> list[Grid]:
        grid, shape = self._grids[expr.output], expr.output.shape
        match expr:
            case nodes.BroadcastOp(axes):
                return [without_axes(grid, axes)]
            case nodes.SqueezeOp(axes) | nodes.ReductionOp(axes=axes):
                return [_inserted(grid, axes)]
            case nodes.PermuteOp(order):
                return [tuple(grid[order.index(axis)] for axis in range(len(order)))]
            case nodes.SliceOp(axis, start, step):
                return [with_axis(grid, axis, start + step * positions_of(grid, shape)[axis])]
            case nodes.ReshapeOp():
                places = _reshaped(expr, grid)
                return [tuple(map(np.unique, places)) if places else (None,) * expr.inputs[0].ndim]
            case nodes.CatOp(axis):
                along, grids = positions_of(grid, shape)[axis], []
                for extent in (part.shape[axis] for part in expr.inputs):
                    grids.append(with_axis(grid, axis, along[(along >= 0) & (along < extent)]))
                    along = along - extent
                return grids
            case nodes.GatherOp(axis):
                return [with_axis(grid, axis, None), grid]
            case nodes.MatmulOp() if len(expr.inputs) == 3:
                return [(grid[0], None), (None, None, grid[1]), (None,)]
            case nodes.MatmulOp():
                *batch, rows, columns = grid
                grids = [(*batch, rows, None), (*batch, None, columns)]
                return list(map(_broadcast, grids, expr.inputs))
        return [_broadcast(grid, operand) for operand in expr.inputs]

    def build(self, expr: Expr) -> None:
        builder, output = self.builder, expr.output
        grid, needed = self._grids[output], self.operand_grids(expr)
        parts = list(map(self.part, expr.inputs, needed))
        shape = shape_of(grid, output.shape)
        match expr:
            case nodes.SliceOp():
                built: Sequence[Val] = parts
            case nodes.IotaOp():
                built = [self._take_grid(builder.iota(output.numel, output.dtype), grid)]
            case nodes.CatOp(axis):
                built = [builder.cat(parts, axis, output.dtype)]
            case nodes.ReshapeOp():
                built = [self._reshape(expr, parts[0], needed[0])]
            case _:
                if isinstance(expr, nodes.MatmulOp) and len(parts) == 3 and grid[0] is not None:
                    # Each group now ends after those of the sampled rows that lie before its end.
                    ends = builder.broadcast(builder.cast(parts[2], DType.i64), [1])
                    before = builder.pointwise(ops.LT, self._constant(grid[0]), ends)
                    parts[2] = builder.reduce("sum", builder.cast(before, DType.i32), [1])
                dtypes = tuple(value.dtype for value in expr.outputs)
                built = builder.insert(replace(expr, inputs=tuple(parts)), dtypes, shape).outputs
        self._parts.update(zip(expr.outputs, built, strict=True))

    def part(self, value: Val, grid: Grid) -> Val:
        """The value on a grid that was needed."""
        held = self._grids[_key(value)]
        if value not in self._parts:
            self._parts[value] = self.builder.input(value.dtype, shape_of(held, value.shape))
            self.inputs.append((value, held))
        within = tuple(
            new if old is None or new is None else np.searchsorted(old, new)
            for old, new in zip(held, grid, strict=True)
        )
        return self._take_grid(self._parts[value], within)

    def _reshape(self, expr: Expr, part: Val, part_grid: Grid) -> Val:
        builder, grid, shape = self.builder, self._grids[expr.output], expr.output.shape
        if (places := _reshaped(expr, grid)) is None:
            return self._take_grid(builder.reshape(part, shape), grid)
        held = positions_of(part_grid, expr.inputs[0].shape)
        flat = np.ravel_multi_index(tuple(map(np.searchsorted, held, places)), part.shape)
        taken = self._take(builder.reshape(part, [part.numel]), 0, np.asarray(flat))
        return builder.reshape(taken, shape_of(grid, shape))

    def _take_grid(self, value: Val, grid: Grid) -> Val:
        for axis, along in enumerate(grid):
            if along is not None and len(along) < value.shape[axis]:
                value = self._take(value, axis, along)
        return value

    def _take(self, value: Val, axis: int, positions: Positions) -> Val:
        others = [other for other in range(value.ndim) if other != axis]
        index = self.builder.broadcast(self._constant(positions), others)
        shape = with_axis(value.shape, axis, len(positions))
        return self.builder.gather(value, axis, self.builder.expand(index, shape))

    def _constant(self, positions: Positions) -> Val:
        self.inputs.append(positions)
        return self.builder.input(DType.i64, positions.shape)
