"""Turns a gather of one column a row into a reduction, which an epilogue can do."""

import math

from cutlass_fuse.dtypes import DType
from cutlass_fuse.ir import nodes, ops
from cutlass_fuse.ir.builder import IrBuilder
from cutlass_fuse.ir.nodes import Val


def gather_by_sum(builder: IrBuilder, source: Val, axis: int, index: Val) -> Val:
    """One element of each line, as the sum of the line with all others zeroed: tiles can do that.

    Ops whose other inputs are constant along the line, as in log_softmax, move after the gather.
    """
    after: list[tuple[Val, Val]] = []
    while isinstance(source.definition, nodes.Pointwise):
        if (logits := _log_softmax_input(source, axis)) is not None:
            normalizer = builder.broadcast(builder.reduce("logsumexp", logits, [axis]), [axis])
            source = builder.pointwise(ops.SUB, logits, normalizer, dtype=source.dtype)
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

    def operands(of: Val, op: ops.Op) -> tuple[Val, ...]:
        return (
            of.operands
            if isinstance(of.definition, nodes.Pointwise) and of.definition.op is op
            else ()
        )

    match operands(value, ops.SUB):
        case (shifted, normalizer) if totals := operands(normalizer, ops.LOG):
            total = totals[0]
        case _:
            return None
    match total.definition, operands(shifted, ops.SUB):
        case (
            nodes.BroadcastOp(axes, inputs=(Val(definition=nodes.ReductionOp("sum") as summed),)),
            (logits, shift),
        ) if axes == summed.axes == (axis,) and shift.shape == total.shape:
            return logits if operands(summed.inputs[0], ops.EXP) == (shifted,) else None
    return None
