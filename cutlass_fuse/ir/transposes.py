"""The gradients of what is linear: broadcasts, views, slices, gathers and products."""

import math
from collections import defaultdict
from collections.abc import Sequence

from cutlass_fuse.dtypes import DType
from cutlass_fuse.errors import FusionError
from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.nodes import Shape, Val
from cutlass_fuse.ir.terms import Term

# The gradient of a gather compares every index with every position along the axis. Past this many
# indices along it, that is refused unless the tensors are small.
MAX_SCATTERED = 64
MAX_SCATTER_COMPARISONS = 2**28


def sum_to(builder: IrBuilder, gradient: Val, shape: Shape) -> Val:
    """Undoes a broadcast from `shape`, which has rank 0 or the gradient's."""
    axes = [i for i, n in enumerate(gradient.shape) if n != 1 and (not shape or shape[i] == 1)]
    return builder.reshape(builder.reduce("sum", gradient, axes), shape)


def view_gradient(builder: IrBuilder, expr: nodes.ViewOp, gradient: Val) -> Val:
    """For any view but a slice."""
    shape = expr.inputs[0].shape
    match expr:
        case nodes.PermuteOp(order):
            return _permute(builder, gradient, [order.index(axis) for axis in range(len(order))])
        case nodes.ExpandOp():
            return sum_to(builder, gradient, shape)
        case nodes.BroadcastOp(axes):
            return builder.squeeze(gradient, axes)
        case nodes.SqueezeOp(axes):
            return builder.broadcast(gradient, axes)
    return builder.reshape(gradient, shape)


def _permute(builder: IrBuilder, x: Val, order: Sequence[int]) -> Val:
    if isinstance(x.definition, nodes.PermuteOp):
        return builder.permute(x.operands[0], [x.definition.order[axis] for axis in order])
    return builder.permute(x, order)


def _transposed(builder: IrBuilder, x: Val) -> Val:
    return _permute(builder, x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])


def _resized(shape: Shape, axis: int, *extents: int) -> Shape:
    return (*shape[:axis], *extents, *shape[axis + 1 :])


def join_slices(
    builder: IrBuilder, source: Val, slices: Sequence[tuple[nodes.SliceOp, Val]]
) -> list[Val]:
    """Terms of `source`'s gradient, from those of its slices. Slices that fit together make one."""
    runs: dict[int, list[tuple[int, Val]]] = defaultdict(list)
    lanes: dict[tuple[int, int, int, int], dict[int, Val]] = defaultdict(dict)
    for expr, gradient in slices:
        count = gradient.shape[expr.axis]
        if count == 1 or (count and expr.step == 1):
            runs[expr.axis].append((expr.start, gradient))
        elif count:
            lane = expr.start % expr.step
            lanes[expr.axis, expr.step, expr.start - lane, count][lane] = gradient
    for (axis, step, start, count), by_lane in lanes.items():
        some = next(iter(by_lane.values()))
        parts = [(lane, builder.broadcast(part, [axis + 1])) for lane, part in by_lane.items()]
        (stacked,) = _lay_out(builder, parts, axis + 1, step)
        woven = builder.reshape(stacked, _resized(some.shape, axis, count * step))
        stop = min(count * step, source.shape[axis] - start)
        runs[axis].append((start, builder.slice(woven, axis, 0, stop)))
    return [
        term
        for axis, parts in runs.items()
        for term in _lay_out(builder, parts, axis, source.shape[axis])
    ]


def _lay_out(
    builder: IrBuilder, parts: Sequence[tuple[int, Val]], axis: int, extent: int
) -> list[Val]:
    """Puts each part at its start along `axis`, among zeros. Overlaps go to further results."""
    some = parts[0][1]

    def zeros(count: int) -> Val:
        return builder.full(_resized(some.shape, axis, count), 0, some.dtype)

    results = []
    while parts:
        pieces, overlapping, end = [], [], 0
        for start, part in sorted(parts, key=lambda item: item[0]):
            if start < end:
                overlapping.append((start, part))
            else:
                pieces += [zeros(start - end), part]
                end = start + part.shape[axis]
        results.append(builder.cat([*pieces, zeros(extent - end)], axis))
        parts = overlapping
    return results


def scatter(builder: IrBuilder, expr: nodes.GatherOp, gradient: Val) -> Val:
    """Each element of the source gets the sum of the gradients of the places it was copied to.

    An index out of range gave NaN. If a gradient reaches it, its whole line gets NaN in turn.
    """
    (source, index), axis = expr.inputs, expr.axis
    count = index.shape[axis]
    if count > MAX_SCATTERED and count * source.numel > MAX_SCATTER_COMPARISONS:
        raise FusionError(
            f"cannot differentiate a gather of {count} indices along an axis of {source.shape}",
            hint="do this lookup with torch, outside the fused function",
            location=expr.location,
        )
    positions = builder.iota(source.shape[axis])
    positions = builder.reshape(positions, _resized((1,) * source.ndim, axis, positions.numel))
    index = builder.cast(index, positions.dtype)
    flow, wanted = Term(builder, gradient), Term(builder, index)
    extent = builder.constant(positions.numel, index.dtype, varies=True)
    is_harmless = ((wanted >= 0) & (wanted < extent)) | (flow == 0)
    elsewhere = flow.apply(ops.WHERE, is_harmless, 0, math.nan).value
    if count == 1:
        return flow.where(wanted == positions, elsewhere).value
    hits, misses, indices = (
        Term(builder, builder.broadcast(x, [axis])) for x in (gradient, elsewhere, index)
    )
    terms = hits.where(indices == builder.broadcast(positions, [axis + 1]), misses)
    return builder.reduce("sum", terms.value, [axis + 1])


def product_gradient(
    builder: IrBuilder, expr: nodes.MatmulOp, gradient: Val, position: int, guarded: bool
) -> Val:
    """The gradient of operand 0 or 1. If `guarded`, what meets only zeros counts as zero."""
    operand, other = expr.inputs[position], expr.inputs[1 - position]
    # Gradients have too wide a range for fp8.
    dtype = DType.bf16 if operand.dtype.itemsize == 1 else operand.dtype
    gradient, other = (x if x.dtype is dtype else builder.cast(x, dtype) for x in (gradient, other))
    if guarded:
        axis = gradient.ndim - 2 + position
        weight = builder.reduce("sum", Term(builder, gradient).abs().value, [axis])
        other = (
            Term(builder, other)
            .where(Term(builder, builder.broadcast(weight, [axis])) != 0, 0)
            .value
        )

    offsets = expr.inputs[2] if len(expr.inputs) == 3 else None
    members = None
    if offsets is not None and position == 1:
        members, (other, gradient) = _deal_rows(builder, offsets, (other, gradient))
        offsets = None
    other = _transposed(builder, other)
    left, right = (gradient, other) if position == 0 else (other, gradient)
    if operand.ndim == 3 and operand.shape[0] < gradient.shape[0] and members is None:
        # The sum over the batch becomes part of the product's own.
        batch, rows, depth = left.shape
        left = builder.reshape(_permute(builder, left, (1, 0, 2)), (1, rows, batch * depth))
        right = builder.reshape(right, (1, batch * depth, right.shape[2]))

    # The gradient of `w.T` is made as that of `w`, so that it is stored along its rows.
    flip = offsets is None and _is_transposed(operand)
    if flip:
        left, right = _transposed(builder, right), _transposed(builder, left)
    result = builder.matmul(left, right, offsets, allow_tf32=expr.allow_tf32)
    if members is not None:
        result = _sum_by_group(builder, members, result)
    return _transposed(builder, result) if flip else result


def _is_transposed(matrix: Val) -> bool:
    while isinstance(matrix.definition, nodes.BroadcastOp | nodes.ExpandOp | nodes.CastOp):
        matrix = matrix.operands[0]
    expr = matrix.definition
    return isinstance(expr, nodes.PermuteOp) and expr.order[-2] == matrix.ndim - 1


def _deal_rows(builder: IrBuilder, offsets: Val, matrices: Sequence[Val]) -> tuple[Val, list[Val]]:
    """Deals the rows of G groups into 2G equal blocks, each of one group and padded with zeros.

    A sum over each group's rows is then a batched product, at twice the work however uneven the
    groups are. Gives whether each group owns each block, and the blocks of each matrix.
    """
    groups, rows = offsets.numel, matrices[0].shape[0]
    blocks, length = 2 * groups, -(-rows // groups)

    def column(value: Val) -> Term:
        return Term(builder, builder.broadcast(value, [1]))

    def total(term: Term, axis: int) -> Term:
        return column(builder.reduce("sum", term.value, [axis]))

    def count_to(extent: int) -> Val:
        return builder.iota(extent, offsets.dtype)

    size = builder.constant(length, offsets.dtype, varies=True)
    earlier = builder.slice(offsets, 0, 0, groups - 1)
    start = column(builder.cat([builder.full((1,), 0, offsets.dtype), earlier], 0))
    end = column(offsets)
    owned = (end - start + size - 1).floor_divide(size)
    first = total(owned.where(column(count_to(groups)) < count_to(groups), 0), 0)
    rank = -first + count_to(blocks)  # of each block, among those of each group
    members = (rank >= 0) & (rank < owned)
    row = total((start + rank * size).where(members, 0), 0) + count_to(length)
    is_used = builder.broadcast((row < total(end.where(members, 0), 0)).value, [2])
    index = builder.reshape(builder.cast(row.value, DType.i64), (blocks * length, 1))
    dealt = []
    for matrix in matrices:
        width = matrix.shape[1]
        found = builder.gather(matrix, 0, builder.expand(index, (blocks * length, width)))
        found = builder.reshape(found, (blocks, length, width))
        dealt.append(Term(builder, found).where(is_used, 0).value)
    return members.value, dealt


def _sum_by_group(builder: IrBuilder, members: Val, blocks: Val) -> Val:
    """The sum of each group's blocks, as a product with the matrix of 0s and 1s that `members` is.

    0 times an infinity is NaN, which would reach every group. So what is not finite is left out of
    the product, and its own group gets NaN where the rows and the columns that hold any cross.
    """
    count, rows, columns = blocks.shape
    values = Term(builder, builder.cast(blocks, blocks.dtype))
    is_finite = values.isfinite()
    finite = builder.reshape(values.where(is_finite, 0).value, (count, rows * columns))
    sums = builder.matmul(builder.cast(members, blocks.dtype), finite)

    def is_spoiled(axis: int) -> Term:
        flags = values.apply(ops.WHERE, is_finite, 0, 1).value
        lines = Term(builder, builder.broadcast(builder.reduce("amax", flags, [axis]), [0]))
        owned = builder.reduce("amax", lines.where(builder.broadcast(members, [2]), 0).value, [1])
        return Term(builder, builder.broadcast(owned, [axis])) > 0

    result = Term(builder, builder.reshape(sums, (members.shape[0], rows, columns)))
    return result.where(~(is_spoiled(1) & is_spoiled(2)), math.nan).value
