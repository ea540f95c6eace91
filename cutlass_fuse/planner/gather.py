"""Turns a gather of one column a row into a reduction, which an epilogue can do."""

import math

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.axes import with_axis
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.nodes import Val
from cutlass_fuse.ir.softmax import as_log_softmax, operands_of
from cutlass_fuse.ir.terms import Term

# Those of a softmax. Joined in one logsumexp, a large maximum would round the other away.
_STATISTICS: tuple[nodes.Reduction, ...] = ("amax", "sumexp")


def gather_by_sum(builder: IrBuilder, source: Val, axis: int, index: Val) -> Val:
    """One element of each line, as the sum of the line with all others zeroed: tiles can do that.

    Ops whose other inputs are constant along the line, as in log_softmax, move after the gather.
    """
    after: list[tuple[Val, Val]] = []
    while isinstance(source.definition, nodes.Pointwise):
        if (logits := _log_softmax_input(source, axis)) is not None:
            peak, total = (
                Term(builder, builder.broadcast(builder.reduce(kind, logits, [axis]), [axis]))
                for kind in _STATISTICS
            )
            shifted = builder.pointwise(ops.SUB, logits, peak.value, dtype=source.dtype)
            source = (Term(builder, shifted) - total.log()).value
        along = {x for x in source.operands if x.shape and x.shape[axis] > 1}
        if len(along) != 1:
            break
        (inner,) = along
        if inner.shape != source.shape or inner.dtype.kind != "float":
            break
        after.append((source, inner))
        source = inner
    extent = source.shape[axis]
    index = builder.cast(index, DType.i64)
    is_inside = builder.pointwise(
        ops.LOGICAL_AND,
        builder.pointwise(ops.GE, index, builder.constant(0, DType.i64)),
        builder.pointwise(ops.LT, index, builder.constant(extent, DType.i64, varies=True)),
    )
    others = [other for other in range(source.ndim) if other != axis]
    positions = builder.broadcast(builder.iota(extent, DType.i32), others)
    is_wanted = builder.pointwise(ops.EQ, positions, builder.cast(index, DType.i32))
    masked = builder.pointwise(ops.WHERE, is_wanted, source, builder.constant(0, source.dtype))
    result = builder.broadcast(builder.reduce("sum", masked, [axis]), [axis])
    for value, inner in reversed(after):
        assert isinstance(value.definition, nodes.Pointwise)
        operands = (result if operand is inner else operand for operand in value.operands)
        result = builder.pointwise(value.definition.op, *operands, dtype=value.dtype)
    return builder.pointwise(ops.WHERE, is_inside, result, builder.constant(math.nan, result.dtype))


def _log_softmax_input(value: Val, axis: int) -> Val | None:
    """x, if `value` is `s - log(sum(exp(s)))` with `s = x - m`, where m is constant along `axis`.

    That form waits for m, the maximum, and so would need all of x in memory.
    """
    found = as_log_softmax(value)
    if found is None or found[1] != (axis,):
        return None
    match operands_of(found[0], ops.SUB):
        case (logits, shift) if shift.shape == with_axis(value.shape, axis, 1):
            return logits
    return None
